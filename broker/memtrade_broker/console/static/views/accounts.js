// Every account, and those that are low on money.

import { createAccount } from "../actions/access.js";
import { deposit } from "../actions/money.js";
import { get } from "../api.js";
import { accountLink } from "../common/account-names.js";
import { warningText } from "../common/warnings.js";
import { counted } from "../format.js";
import { mentions, Pager } from "../ui/pager.js";
import * as ui from "../ui/parts.js";
import { actionColumn, column, numberColumn, table } from "../ui/table.js";

// So that a bad day does not bury the rest of the page.
const FIRST_WARNINGS = 5;

export function accounts(page) {
  const pager = new Pager(page, "/accounts");
  const search = () => page.query.get("search") ?? "";

  async function load() {
    const text = search();
    const [list, warnings] = await Promise.all([
      pager.load({}, text && ((account) => mentions(text, account.name, account.id))),
      get("/warnings"),
    ]);
    return { list, warnings: warnings.data };
  }

  function render({ list, warnings }) {
    const create = () => createAccount(page);
    const box = ui.searchBox("Search accounts", search(), (text) => page.choose("search", text));
    return [
      ui.heading("Accounts", {
        about: "Who lends and leases here, and their money.",
        actions: ui.button("New account", create, { kind: "primary", symbol: "plus" }),
      }),
      warnings.length > 0 && warningCard(page, warnings),
      ui.card(
        "All accounts",
        { actions: box },
        pager.render("Accounts", columns(warnings), list, ui.empty("No account matches")),
      ),
    ];
  }

  return { title: "Accounts", load, render };
}

function warningCard(page, warnings) {
  const showsAll = page.query.has("warnings");
  const rows = (showsAll ? warnings : warnings.slice(0, FIRST_WARNINGS)).map((warning) => {
    return { ...warning, id: warning.account_id, name: warning.account_name };
  });
  const columns = [
    column("Account", (row) => accountLink(row.id, row.name)),
    column("Warning", warningText),
    actionColumn((row) => ui.button("Deposit", () => deposit(page, row), { kind: "small" })),
  ];
  const toggle = () => page.choose("warnings", !showsAll && "all");
  const actions =
    warnings.length > FIRST_WARNINGS && ui.button(showsAll ? "Show fewer" : "Show all", toggle);
  const about = `${counted(warnings.length, "account")} may soon be unable to renew`;
  return ui.card("Low balances", { about, actions }, table("Low balances", columns, rows));
}

function columns(warnings) {
  const low = new Set(warnings.map((warning) => warning.account_id));
  return [
    column("Account", (account) => [
      accountLink(account.id, account.name),
      low.has(account.id) && ui.badge("Low balance", "warn"),
      account.producers_paused && ui.badge("Machines paused", "warn"),
    ]),
    numberColumn("Balance", (account) => ui.money(account.balance_nanousd)),
    numberColumn("Held", (account) => ui.money(account.held_nanousd)),
    numberColumn("Spent", (account) => ui.money(account.spent_nanousd)),
    numberColumn("Earned", (account) => ui.money(account.earned_nanousd)),
  ];
}
