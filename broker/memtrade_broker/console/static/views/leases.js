// A consumer's leases, or for the operator everyone's.

import { leaseName } from "../actions/leases.js";
import { get } from "../api.js";
import { accountLink, learnAccountNames } from "../common/account-names.js";
import { leaseBadge } from "../common/states.js";
import { warningNotice } from "../common/warnings.js";
import { amount, count, duration, NOTHING, percent, slabs } from "../format.js";
import { mentions, Pager } from "../ui/pager.js";
import * as ui from "../ui/parts.js";
import { column, numberColumn } from "../ui/table.js";

const STATES = [
  ["active", "Active"],
  ["pending", "Queued"],
  ["ended", "Ended"],
];
const WHEN_EMPTY = {
  active: ["No active leases", "A lease is memory on other machines, for as long as you choose."],
  pending: ["Nothing is queued", "A lease waits here if supply or price is in its way."],
  ended: ["No lease has ended yet"],
};

export function leases(page) {
  const pager = new Pager(page, "/leases");
  const search = () => page.query.get("search") ?? "";

  async function load() {
    const [state] = STATES.find(([each]) => each === page.query.get("state")) ?? STATES[0];
    const text = search();
    const match = text && ((lease) => mentions(text, lease.name, lease.id, lease.zone));
    // The queue reads in the order of arrival.
    const order = state === "pending" ? "asc" : "desc";
    const [list, statements, account, warnings] = await Promise.all([
      pager.load({ state, order }, match),
      get("/statements", { limit: 1 }),
      !page.isOperator && get("/account"),
      page.isOperator ? { data: [] } : get("/warnings"),
    ]);
    await learnAccountNames(
      page,
      list.rows.map((lease) => lease.account_id),
    );
    return { state, list, month: statements.total, account, warnings: warnings.data };
  }

  function render({ state, list, month, account, warnings }) {
    const actions = [
      ui.searchBox("Search leases", search(), (text) => page.choose("search", text)),
      ui.segments("State", STATES, state, (chosen) => page.choose("state", chosen)),
    ];
    const whenEmpty = search() ? ui.empty("No lease matches") : ui.empty(...WHEN_EMPTY[state]);
    return [
      ui.heading("Leases", {
        about: page.isOperator ? "Every account's leased memory." : "Your leased memory.",
        actions: ui.linkButton("New lease", "#/leases/new", "plus"),
      }),
      warnings[0] && warningNotice(page, warnings[0]),
      headline(month, account),
      ui.card("Leases", { actions }, pager.render("Leases", columns(page, state), list, whenEmpty)),
    ];
  }

  return { title: "Leases", load, render };
}

function headline(month, account) {
  const { savings_nanousd: saved, spot_cost_nanousd: atSpot } = month;
  return ui.figures(
    account && [
      "Balance",
      ui.money(account.balance_nanousd),
      [ui.money(account.held_nanousd), " more is held for leases"],
    ],
    [
      "Spent this month",
      ui.money(month.spent_nanousd),
      `On ${amount(month.leased_gib_hours)} GiB-hours`,
    ],
    [
      "Saved this month",
      ui.money(saved),
      atSpot ? `${percent(saved / atSpot)} below spot` : "Against spot instances",
    ],
    [
      "Revocations this month",
      count(month.revocations),
      ui.link("See what was taken back", "#/activity?show=revocations"),
    ],
  );
}

function timeLeft(lease) {
  if (lease.expires_in_seconds === null) return NOTHING;
  return ui.stacked(duration(lease.expires_in_seconds), lease.auto_renew && "Renews itself");
}

const columns = (page, state) => [
  column("Lease", (lease) =>
    ui.stacked(ui.link(leaseName(lease), `#/leases/${lease.id}`), `${lease.kind} · ${lease.zone}`),
  ),
  page.isOperator && column("Account", (lease) => accountLink(lease.account_id)),
  column("State", leaseBadge),
  numberColumn("Size", (lease) => slabs(lease.slabs)),
  state === "ended"
    ? numberColumn("Ended", (lease) => ui.time(lease.ended_at))
    : numberColumn("Time left", timeLeft),
  numberColumn("Per GiB-hour", (lease) => ui.money(lease.price_nanousd_per_gib_hour)),
  numberColumn("Spent", (lease) => ui.money(lease.spent_nanousd)),
];
