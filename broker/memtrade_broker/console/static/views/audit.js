// Who changed what, newest first.

import { accountLink, learnAccountNames } from "../common/account-names.js";
import { shortId } from "../common/events.js";
import { duration, exactUsd, moment, slabs, words } from "../format.js";
import { Pager } from "../ui/pager.js";
import * as ui from "../ui/parts.js";
import { column } from "../ui/table.js";

const OUTCOMES = [
  ["", "Everything"],
  ["done", "Done"],
  ["refused", "Refused"],
];

export function audit(page) {
  const pager = new Pager(page, "/audit");
  const outcome = () => page.query.get("outcome");

  async function load() {
    const list = await pager.load({ outcome: outcome() });
    await learnAccountNames(page, list.rows.map(accountActedOn));
    return list;
  }

  function render(list) {
    const choose = (chosen) => page.choose("outcome", chosen);
    const actions = ui.segments("Outcome", OUTCOMES, outcome() ?? "", choose);
    return [
      ui.heading("Audit log", { about: "Who changed what, when and from where." }),
      ui.card("Entries", { actions }, pager.render("Audit log", COLUMNS, list, ui.empty("None"))),
    ];
  }

  return { title: "Audit log", load, render };
}

// A refused call may name an account that never existed.
const accountActedOn = ({ outcome, subject_id: id }) =>
  outcome === "done" && id?.startsWith("acct_") ? id : null;

function subject(entry) {
  const id = entry.subject_id;
  if (accountActedOn(entry)) return accountLink(id);
  const section = { lease: "leases", prod: "fleet" }[id?.split("_")[0]];
  return id && (section ? ui.link(shortId(id), `#/${section}/${id}`) : shortId(id));
}

function detail([key, value]) {
  const [, label, unit] = /^(.*?)(?:_(nanousd|seconds).*)?$/.exec(key);
  const write = { nanousd: exactUsd, seconds: duration }[unit];
  if (key === "slabs") return `size ${slabs(value)}`;
  const text = write?.(value) ?? (typeof value === "object" ? JSON.stringify(value) : value);
  return `${label.replaceAll("_", " ")} ${text}`;
}

function action({ action, refusal, details }) {
  const given = Object.entries(details).filter(([, value]) => value !== null);
  return ui.stacked(
    [words(action), " ", refusal && ui.badge(words(refusal), "bad")],
    ui.name(given.map(detail).join(" · ")),
  );
}

function actor({ account_name, role, token_name, address }) {
  if (!role) return "A command on the database";
  const how = [role, token_name, address].filter(Boolean).join(" · ");
  return ui.stacked(ui.name(account_name), ui.name(how));
}

const COLUMNS = [
  column("Action", action),
  column("On", subject),
  column("By", actor),
  column("When", (entry) => ui.time(entry.created_at, moment)),
];
