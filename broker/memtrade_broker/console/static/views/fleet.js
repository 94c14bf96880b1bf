// A producer's machines, or for the operator everyone's.

import { pauseButton } from "../actions/machines.js";
import { get } from "../api.js";
import { accountLink, learnAccountNames } from "../common/account-names.js";
import { bandBar } from "../common/memory-bands.js";
import { producerBadge, producerState } from "../common/states.js";
import { count, size, slabs, words } from "../format.js";
import { mentions, Pager } from "../ui/pager.js";
import * as ui from "../ui/parts.js";
import { column, numberColumn } from "../ui/table.js";

const UNUSUAL_STATES = ["observing", "paused", "draining", "lost"];
const STATE_OPTIONS = [
  ["", "Any state"],
  ...["active", ...UNUSUAL_STATES, "left"].map((state) => [state, words(state)]),
];

export function fleet(page) {
  const pager = new Pager(page, "/producers");
  const chosen = (name) => page.query.get(name) ?? "";

  async function load() {
    const [search, state, accountId] = ["search", "state", "account"].map(chosen);
    const isFiltered = Boolean(search || state || accountId);
    const match = (each) =>
      mentions(search, each.name, each.zone, each.address, each.id) &&
      (!state || producerState(each) === state) &&
      (!accountId || each.account_id === accountId);
    const [totals, machines, account] = await Promise.all([
      get("/fleet"),
      pager.load({}, isFiltered && match),
      /^\w+$/.test(accountId) && get(`/accounts/${accountId}`),
    ]);
    await learnAccountNames(
      page,
      machines.rows.map((each) => each.account_id),
    );
    return { totals, machines, account, isFiltered };
  }

  function render({ totals, machines, account, isFiltered }) {
    const actions = [
      ui.searchBox("Search machines", chosen("search"), (text) => page.choose("search", text)),
      ui.menu("State", STATE_OPTIONS, chosen("state"), (state) => page.choose("state", state)),
      page.isOperator && account && pauseButton(page, account),
    ];
    const about = account && ["Of ", ui.name(account.name), ". ", ui.link("Show all", "#/fleet")];
    const whenEmpty = isFiltered ? ui.empty("No machine matches") : firstSteps(page);
    return [
      ui.heading("Fleet", { about: "The machines that lend their idle memory." }),
      headline(totals),
      totals.capacity_bytes > 0 &&
        ui.card("Memory now", { about: `${size(totals.capacity_bytes)} in all` }, bandBar(totals)),
      ui.card(
        "Machines",
        { about, actions },
        pager.render("Machines", columns(page), machines, whenEmpty),
      ),
    ];
  }

  return { title: "Fleet", load, render };
}

function headline(totals) {
  const unusual = UNUSUAL_STATES.filter((state) => totals[state]).map(
    (state) => `${count(totals[state])} ${state}`,
  );
  const usual = totals.producers ? "All active" : "None has joined";
  return ui.figures(
    ["Machines", count(totals.producers), unusual.join(", ") || usual],
    ["Lendable", size(totals.lendable_bytes), "What they could lend now"],
    ["Leased", size(totals.leased_bytes), `${size(totals.for_sale_bytes)} more for sale`],
    ["Earned", ui.money(totals.earned_nanousd), "In all, after commission"],
  );
}

const columns = (page) => [
  column("Machine", (each) => ui.stacked(ui.link(each.name, `#/fleet/${each.id}`), each.zone)),
  page.isOperator && column("Account", (each) => accountLink(each.account_id)),
  column("State", producerBadge),
  numberColumn("Lendable", (each) => slabs(each.lendable_slabs)),
  numberColumn("Leased", (each) =>
    ui.meter(each.leased_slabs / (each.lendable_slabs || 1), slabs(each.leased_slabs)),
  ),
  numberColumn("Reputation", (each) => each.reputation.toFixed(2)),
  numberColumn("Earned", (each) => ui.money(each.earned_nanousd)),
];

function firstSteps(page) {
  const first = page.isOperator ? "Issue an account" : "Ask the operator for";
  const command = ui.code("sudo memtrade producer join URL TOKEN");
  return ui.empty(
    "No machines yet",
    [`${first} an enrolment token, then run `, command, " on each machine."],
    page.isOperator && ui.linkButton("Go to accounts", "#/accounts"),
  );
}
