// One account's money and tokens: a tenant's own, or any for the operator, who can change them.

import { issueToken, revokeToken } from "../actions/access.js";
import { pauseButton } from "../actions/machines.js";
import { deposit, editBudget, payOut } from "../actions/money.js";
import { get } from "../api.js";
import { shortId } from "../common/events.js";
import { monthActions } from "../common/months.js";
import { warningNotice } from "../common/warnings.js";
import { amount, count, duration, moment, words } from "../format.js";
import { Pager } from "../ui/pager.js";
import * as ui from "../ui/parts.js";
import { actionColumn, column, numberColumn } from "../ui/table.js";

const TITLES = { consumer: "Billing", producer: "Earnings", operator: "Account" };
const ENTRY_KINDS = { hold: "Held for a lease", release: "Hold returned" };

export function account(page) {
  const id = page.id ?? page.me.account_id;
  const path = `/accounts/${id}`;
  const title = TITLES[page.me.role];
  const tokenPager = new Pager(page, `${path}/tokens`);
  const ledgerPager = new Pager(page, "/ledger");

  async function load() {
    const [found, budget, statements, warnings, tokens, ledger] = await Promise.all([
      get(path),
      get(`${path}/budget`),
      get("/statements", { account_id: id, month: page.query.get("month") }),
      get("/warnings"),
      tokenPager.load(),
      ledgerPager.load({ account_id: id, order: "desc" }),
    ]);
    const warning = warnings.data.find((each) => each.account_id === id);
    return { found, budget, statements, warning, tokens, ledger };
  }

  function render({ found, budget, statements, warning, tokens, ledger }) {
    const csv = monthActions(page, statements, `${path}/statement.csv`, `memtrade-${id}`);
    const issue = ui.button("New token", () => issueToken(page, found), { symbol: "plus" });
    const noTokens = ui.empty("No tokens yet", "Issue one to let a person or a machine in.");
    const noEntries = ui.empty("No money has moved yet");
    return [
      page.isOperator ? operatorHeading(page, found) : ui.heading(title),
      warning && warningNotice(page, warning),
      ui.figures(
        ["Balance", ui.money(found.balance_nanousd), "Free to spend or pay out"],
        ["Held", ui.money(found.held_nanousd), "For the rest of running leases"],
        ["Spent", ui.money(found.spent_nanousd), "In all"],
        ["Earned", ui.money(found.earned_nanousd), "In all, after commission"],
      ),
      ui.card(
        "Statement",
        { about: "The CSV has a row for each lease", actions: csv },
        statement(statements.total),
      ),
      budgetCard(page, found, budget),
      ui.card(
        "Tokens",
        { actions: page.isOperator && issue },
        tokenPager.render("Tokens", tokenColumns(page), tokens, noTokens),
      ),
      ui.card("Ledger", {}, ledgerPager.render("Ledger", entryColumns(page), ledger, noEntries)),
    ];
  }

  return { title, load, render };
}

const operatorHeading = (page, account) =>
  ui.heading(ui.name(account.name), {
    back: { label: "Accounts", href: "#/accounts" },
    badges: account.producers_paused && ui.badge("Machines paused", "warn"),
    about: [ui.code(account.id), " · ", ui.link("Its machines", `#/fleet?account=${account.id}`)],
    actions: [
      pauseButton(page, account),
      ui.button("Pay out", () => payOut(page, account)),
      ui.button("Deposit", () => deposit(page, account), { kind: "primary" }),
    ],
  });

const statement = (month) =>
  ui.sums(
    ui.facts(
      ["Opening balance", ui.money(month.opening_nanousd)],
      ["Deposits", ui.money(month.deposits_nanousd)],
      ["Allowance", ui.money(month.allowance_nanousd)],
      ["Earned", ui.money(month.earned_nanousd)],
      ["Spent", ui.money(-month.spent_nanousd || 0)],
      ["Payouts", ui.money(-month.payouts_nanousd || 0)],
      ["Closing balance, with holds", ui.money(month.closing_nanousd)],
    ),
    ui.facts(
      ["Leased", `${amount(month.leased_gib_hours)} GiB-hours`],
      ["The same at spot prices", ui.money(month.spot_cost_nanousd)],
      ["Saved", ui.money(month.savings_nanousd)],
      ["Revocations suffered", count(month.revocations)],
      ["Lent", `${amount(month.lent_gib_hours)} GiB-hours`],
      ["Commission on that", ui.money(month.commission_nanousd)],
      ["Revocations caused", count(month.revocations_caused)],
    ),
  );

function budgetCard(page, account, budget) {
  const orNone = (nanousd) => (nanousd ? ui.money(nanousd) : "None");
  const edit = ui.button("Edit budget", () => editBudget(page, account, budget));
  const content = ui.facts(
    ["Monthly allowance", orNone(budget.monthly_allowance_nanousd)],
    ["Next top-up", ui.time(budget.next_allowance_at)],
    ["Warn below", orNone(budget.low_balance_nanousd)],
    ["Warn if it lasts under", budget.runway_seconds ? duration(budget.runway_seconds) : "Never"],
  );
  return ui.card("Budget", { actions: page.isOperator && edit }, content);
}

function tokenColumns(page) {
  const state = (token) => {
    if (token.revoked_at) return ui.badge("Revoked");
    return token.id === page.me.id ? ui.badge("Signed in", "info") : ui.badge("Valid", "good");
  };
  const revoke = (token) =>
    !token.revoked_at &&
    (page.isOperator || token.id === page.me.id) &&
    ui.button("Revoke", () => revokeToken(page, token), { kind: "small danger" });
  return [
    column("Token", (token) => ui.name(token.name ?? shortId(token.id))),
    column("Role", (token) => words(token.role)),
    column("State", state),
    column("Issued", (token) => ui.time(token.created_at)),
    actionColumn(revoke),
  ];
}

function entryColumns(page) {
  const about = ({ memo, lease_id: id }) => {
    if (!id) return memo && ui.name(memo);
    return page.me.role === "producer" ? shortId(id) : ui.link(shortId(id), `#/leases/${id}`);
  };
  const kind = ({ kind, amount_nanousd }) => {
    if (kind === "delivery") return amount_nanousd > 0 ? "Earned" : "Spent";
    return ENTRY_KINDS[kind] ?? words(kind);
  };
  return [
    column("Entry", kind),
    column("About", about),
    column("Book", (entry) => words(entry.book)),
    column("When", (entry) => ui.time(entry.created_at, moment)),
    numberColumn("Amount", (entry) => ui.money(entry.amount_nanousd)),
  ];
}
