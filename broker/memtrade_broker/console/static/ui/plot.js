// A chart's geometry: from points in time to shapes in pixels.

import { h } from "./dom.js";
import { timeTicks, valueTicks } from "./scales.js";

const MARGIN = { top: 10, right: 6, bottom: 26 };
const CHARACTER_WIDTH = 6.8;
const TIME_LABEL_WIDTH = 84;
// A step this much longer than those beside it is a silence, drawn as a gap. Only those count,
// since the broker keeps old history in longer steps than new.
const GAP_STEPS = 4.5;

export function layOut({ points, series, unit, stacked }, width, height) {
  const times = points.map((point) => Date.parse(point.at));
  let floors = points.map(() => 0);
  const layers = series.map((each) => {
    const values = points.map(each.value);
    const lows = floors;
    const highs = values.map((value, at) => (value == null ? null : lows[at] + value));
    if (stacked) floors = highs.map((high, at) => high ?? lows[at]);
    return { ...each, values, lows, highs };
  });
  const highest = layers.flatMap((layer) => layer.highs).reduce((a, b) => Math.max(a, b), 0);
  const ticks = valueTicks(unit, highest);
  const left = 12 + CHARACTER_WIDTH * Math.max(...ticks.map((tick) => unit.format(tick).length));
  const [right, bottom] = [width - MARGIN.right, height - MARGIN.bottom];
  const [from, to] = [times[0], times.at(-1)];
  const x = (ms) => left + ((ms - from) / (to - from || 1)) * (right - left);
  const y = (value) => bottom - (value / ticks.at(-1)) * (bottom - MARGIN.top);
  return { times, layers, ticks, unit, stacked, left, right, top: MARGIN.top, bottom, x, y };
}

export function axes({ times, ticks, unit, left, right, bottom, x, y }) {
  const level = (tick) => [
    h("line", { class: tick ? "grid" : "base", x1: left, x2: right, y1: y(tick), y2: y(tick) }),
    h("text", { x: left - 10, y: y(tick) + 4, "text-anchor": "end" }, unit.format(tick)),
  ];
  const moments = timeTicks(times[0], times.at(-1), (right - left) / TIME_LABEL_WIDTH)
    .filter(({ at, label }) => x(at) + (label.length * CHARACTER_WIDTH) / 2 < right + MARGIN.right)
    .map(({ at, label }) =>
      h("text", { x: x(at), y: bottom + 19, "text-anchor": "middle" }, label),
    );
  return h("g", null, ticks.map(level), moments);
}

export function shapes({ times, layers, stacked, x, y }) {
  const shape = ({ color, fill, dashed, lows, highs }) => {
    const trace = (run, values) =>
      run.map((at) => `${x(times[at]).toFixed(1)},${y(values[at]).toFixed(1)}`).join("L");
    const runs = unbrokenRuns(times, highs);
    // The closing `h0` makes a lone point show as a dot.
    const line = runs.map((run) => `M${trace(run, highs)}h0`).join("");
    const area = runs.map((run) => `M${trace(run, highs)}L${trace(run.toReversed(), lows)}Z`);
    return h(
      "g",
      { style: { color: `var(--${color})` } },
      (fill || stacked) && h("path", { class: stacked ? "band" : "area", d: area.join("") }),
      !stacked && h("path", { class: dashed ? "line dashed" : "line", d: line }),
    );
  };
  return h("g", null, layers.map(shape));
}

/** The indices that have a value, split at each silence. */
function unbrokenRuns(times, values) {
  const known = [...values.keys()].filter((at) => values[at] != null);
  const steps = known.slice(1).map((at, place) => times[at] - times[known[place]]);
  const isGap = (place) =>
    steps[place] > GAP_STEPS * Math.max(steps[place - 1] ?? Infinity, steps[place + 1] ?? Infinity);
  const runs = [];
  known.forEach((at, place) => {
    if (place === 0 || isGap(place - 1)) runs.push([]);
    runs.at(-1).push(at);
  });
  return runs;
}
