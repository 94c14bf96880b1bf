// Price against spot, supply, demand and utilisation.

import { get } from "../api.js";
import { rangePicker, rangeSeconds } from "../common/range.js";
import { count, counted, monthly, percent, size } from "../format.js";
import { chart } from "../ui/chart.js";
import * as ui from "../ui/parts.js";
import { BYTES, DOLLARS, SHARE } from "../ui/scales.js";
import { column, numberColumn, table } from "../ui/table.js";

const priceOf = (state) => state.price_nanousd_per_gib_hour;
const spotOf = (state) => state.spot_nanousd_per_gib_hour;

export function market(page) {
  async function load() {
    const zone = page.query.get("zone") ?? "any";
    const [history, zones, price] = await Promise.all([
      get("/market/history", { zone, last_seconds: rangeSeconds(page) }),
      get("/zones"),
      get("/price", { zone }),
    ]);
    return { zone, points: history.points, zones: zones.data, price };
  }

  function render({ zone, points, zones, price }) {
    const now = points.at(-1);
    const hasSeveral = zones.length > 1;
    const options = [["any", "All zones"], ...zones.map((each) => [each.zone, each.zone])];
    const scope = hasSeveral && zone === "any" ? ", in the dearest zone" : "";
    return [
      ui.heading("Market", {
        about: "What idle memory costs, and how much is leased.",
        actions: [
          hasSeveral && ui.menu("Zone", options, zone, (chosen) => page.choose("zone", chosen)),
          rangePicker(page),
        ],
      }),
      price.spot_error && ui.notice("warn", `The spot price is an old one: ${price.spot_error}`),
      !now.producers && ui.notice("info", "No machine is lending here, so nothing is for sale."),
      headline(now, price),
      ui.card("Price against spot", { about: `Dollars per GiB-hour${scope}` }, priceChart(points)),
      ui.columns(supplyCard(points), utilisationCard(points)),
      hasSeveral && ui.card("Zones", {}, zoneTable(zones)),
    ];
  }

  return { title: "Market", load, render };
}

function headline(now, price) {
  const queued = now.demand_bytes - now.leased_bytes;
  const spot = price.spot_is_anchor ? "The operator's fixed spot price is " : "Spot costs ";
  return ui.figures(
    ["Price per GiB-hour", ui.money(priceOf(now)), monthly(priceOf(now))],
    ["Saving against spot", percent(1 - priceOf(now) / spotOf(now)), [spot, ui.money(spotOf(now))]],
    ["Supply", size(now.supply_bytes), `From ${counted(now.producers, "machine")}`],
    [
      "Leased",
      size(now.leased_bytes),
      `${percent(now.utilisation)} of supply${queued ? `, ${size(queued)} waiting` : ""}`,
    ],
  );
}

function priceChart(points) {
  const series = [
    { label: "Memtrade", color: "teal", fill: true, value: priceOf },
    { label: "Spot", color: "slate", dashed: true, value: spotOf },
  ];
  return chart({ label: "Price against spot", points, series, unit: DOLLARS });
}

function supplyCard(points) {
  const label = "Supply and demand";
  const series = [
    { label: "Supply", color: "blue", value: (point) => point.supply_bytes },
    { label: "Demand", color: "amber", dashed: true, value: (point) => point.demand_bytes },
    { label: "Leased", color: "teal", fill: true, value: (point) => point.leased_bytes },
  ];
  const about = "Demand is what is leased, and what waits in the queue";
  return ui.card(label, { about }, chart({ label, points, series, unit: BYTES, height: 190 }));
}

function utilisationCard(points) {
  const label = "Utilisation";
  const series = [{ label, color: "violet", fill: true, value: (point) => point.utilisation }];
  const about = "The share of supply that is leased";
  return ui.card(label, { about }, chart({ label, points, series, unit: SHARE, height: 190 }));
}

function zoneTable(zones) {
  const columns = [
    column("Zone", ({ zone }) => ui.link(zone, `#/market?${new URLSearchParams({ zone })}`)),
    numberColumn("Price", (zone) => ui.money(priceOf(zone))),
    numberColumn("Spot", (zone) => ui.money(spotOf(zone))),
    numberColumn("Machines", (zone) => count(zone.producers)),
    numberColumn("Supply", (zone) => size(zone.supply_bytes)),
    numberColumn("Demand", (zone) => size(zone.demand_bytes)),
    numberColumn("Utilisation", (zone) => ui.meter(zone.utilisation)),
  ];
  return table("Zones", columns, zones, (zone) => zone.zone);
}
