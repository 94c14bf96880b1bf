// What has happened lately to leases, machines and money.

import { learnAccountNames } from "../common/account-names.js";
import { eventColumns } from "../common/events.js";
import { Pager } from "../ui/pager.js";
import * as ui from "../ui/parts.js";

const REVOCATIONS = ["grant.revoking", "grant.revoked"];
const OPTIONS = [
  ["", "Everything"],
  ["revocations", "Revocations"],
];

export function activity(page) {
  const pager = new Pager(page, "/events");
  const shown = () => (page.query.get("show") === "revocations" ? "revocations" : "");

  async function load() {
    const list = await pager.load({ order: "desc", type: shown() ? REVOCATIONS : null });
    await learnAccountNames(
      page,
      list.rows.map((event) => event.data.account_id),
    );
    return list;
  }

  function render(list) {
    const actions = ui.segments("Show", OPTIONS, shown(), (show) => page.choose("show", show));
    const whenEmpty = ui.empty(shown() ? "No memory has been taken back" : "Nothing has happened");
    const columns = eventColumns(page, { withSubject: true });
    return [
      ui.heading("Activity", { about: "What has happened to leases, machines and balances." }),
      ui.card("Events", { actions }, pager.render("Events", columns, list, whenEmpty)),
    ];
  }

  return { title: "Activity", load, render };
}
