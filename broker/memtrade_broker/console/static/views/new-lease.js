// Asking for memory, with a quote that follows the form.

import { get, newIdempotencyKey, quote, send } from "../api.js";
import { counted, duration, percent, slabs, usd } from "../format.js";
import * as parse from "../parse.js";
import { h } from "../ui/dom.js";
import { explain, field, readForm } from "../ui/form.js";
import * as ui from "../ui/parts.js";
import { toast } from "../ui/toast.js";

const TYPING_PAUSE_MS = 250;
const FIRST_REQUEST = { slabs: 4, duration_seconds: 3600 };
const KINDS = [
  ["slabs", "Slabs"],
  ["redis", "Redis stores, each with a URL"],
];
const CONSTRAINTS = {
  capacity: "Not that much is for sale for this term. Ask for less, or wait in the queue.",
  zone: "This zone does not have that much for sale. Try another.",
  kind: "Too few machines serve this kind of lease.",
  spread: "Too few machines have room. Spread it over fewer.",
  price: "The price is above your highest, or below what the machines ask.",
  funds: "The balance does not cover it. Ask the operator for a deposit.",
};

const firstZone = (zones) => (zones.find((each) => each.producers) ?? zones[0])?.zone;

function fieldsFor(zones) {
  const zoneOptions = [...zones.map(({ zone }) => [zone, zone]), ["any", "Any zone"]];
  const optional = (name, label, parse, hint) => ({ name, label, parse, hint, optional: true });
  return [
    {
      name: "slabs",
      label: "Size",
      value: slabs(FIRST_REQUEST.slabs),
      parse: parse.slabs,
      hint: "Rounded up to slabs of 64 MiB.",
    },
    {
      name: "duration_seconds",
      label: "Term",
      value: duration(FIRST_REQUEST.duration_seconds),
      parse: parse.term,
      hint: "Such as 10 min, 6 h or 2 d.",
    },
    { name: "zone", label: "Zone", options: zoneOptions, value: firstZone(zones) },
    {
      name: "kind",
      label: "Kind",
      options: KINDS,
      hint: "The SDK and the gateway take their own leases.",
    },
    optional("name", "Name"),
    optional("spread", "Fewest machines", parse.wholeNumber, "So that losing one costs less."),
    optional(
      "max_price_nanousd_per_gib_hour",
      "Highest price",
      parse.nanousd,
      "In dollars per GiB-hour.",
    ),
    optional(
      "queue_seconds",
      "Wait in the queue",
      parse.seconds,
      "Such as 10 min, if supply is short.",
    ),
    { name: "auto_renew", label: "Renew by itself until released", type: "checkbox" },
  ];
}

export function newLease(page) {
  const key = newIdempotencyKey();
  let fields;
  let errors = {};
  let failure = null;
  let isBusy = false;
  let typing;

  function read(form) {
    const result = readForm(form, fields);
    const given = Object.entries(result.values).filter(([, value]) => value !== null);
    return { ...result, request: !result.wrongInput && Object.fromEntries(given) };
  }

  async function load() {
    const [zones, account] = await Promise.all([get("/zones"), get("/account")]);
    fields = fieldsFor(zones.data);
    const form = document.forms.lease;
    const request = form ? read(form).request : { ...FIRST_REQUEST, zone: firstZone(zones.data) };
    try {
      return { account, offer: request && (await quote(request)) };
    } catch (error) {
      if (error.status !== 422 && error.status !== 400) throw error;
      return { account, refusal: error.message };
    }
  }

  function oninput({ target }) {
    delete errors[target.name];
    failure = null;
    clearTimeout(typing);
    typing = setTimeout(page.refresh, TYPING_PAUSE_MS);
  }

  // Not while typing, when a half-written value is no mistake.
  function onchange({ currentTarget }) {
    ({ errors } = read(currentTarget));
    page.draw();
  }

  async function onsubmit(event) {
    event.preventDefault();
    if (isBusy) return;
    const result = read(event.target);
    [errors, isBusy] = [result.errors, !result.wrongInput];
    page.draw();
    if (result.wrongInput) return result.wrongInput.focus();
    try {
      const lease = await send("POST", "/leases", result.request, key);
      location.hash = `#/leases/${lease.id}`;
      toast(lease.state === "pending" ? "The lease is queued." : "The lease has started.");
    } catch (error) {
      [failure, isBusy] = [explain(error), false];
      page.draw();
    }
  }

  function render(data) {
    const inputs = fields.map((each) => field(each, errors[each.name]));
    const submit = { type: "submit", kind: "primary", "aria-disabled": String(isBusy) };
    return [
      ui.heading("New lease", { back: { label: "Leases", href: "#/leases" } }),
      h(
        "form",
        { name: "lease", class: "order", oninput, onchange, onsubmit },
        ui.card("What you need", {}, h("div", { class: "fields" }, inputs)),
        ui.card(
          "Quote",
          { about: "It reserves nothing. Only delivered time is billed." },
          h("div", { class: "quote" }, describeQuote(data, failure)),
          ui.button("Create lease", null, submit),
        ),
      ),
    ];
  }

  return { title: "New lease", load, render };
}

function describeQuote({ offer, refusal, account }, failure) {
  const failed = (failure ?? refusal) && ui.notice("bad", failure ?? refusal);
  if (!offer) return failed || ui.empty("Complete the form for a quote");
  const { constraint, transfer_nanousd_per_gb: fee } = offer;
  const obstacle = CONSTRAINTS[constraint] ?? `It cannot be placed, because of ${constraint}.`;
  return [
    h("p", { class: "total" }, ui.money(offer.total_nanousd)),
    h("p", null, `for ${slabs(offer.slabs)} over ${duration(offer.duration_seconds)}`),
    ui.facts(
      ["Price per GiB-hour", ui.money(offer.price_nanousd_per_gib_hour)],
      ["Saving against spot", percent(offer.saving)],
      ["Available", `${slabs(offer.available_slabs)} on ${counted(offer.producers, "machine")}`],
      ["Risk of revocation", offer.unforecast_slabs ? "No forecast yet" : percent(offer.risk)],
      fee > 0 && ["Cloud's fee between zones", `${usd(fee)} per GB`],
      ["Your balance", ui.money(account.balance_nanousd)],
    ),
    failed || (constraint && ui.notice("warn", obstacle)),
  ];
}
