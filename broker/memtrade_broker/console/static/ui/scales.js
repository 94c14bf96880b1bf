// Round values for a chart's axes.

import { day, GIB, MIB, minute, percent, second, size, usd } from "../format.js";

const STEPS = 4;
const DAY_SECONDS = 86_400;
const TIME_STEPS_SECONDS = [
  ...[5, 15, 30],
  ...[1, 2, 5, 10, 15, 30].map((minutes) => minutes * 60),
  ...[1, 2, 3, 6, 12].map((hours) => hours * 3600),
  ...[1, 2, 5, 7, 14, 30].map((days) => days * DAY_SECONDS),
];

function decimalStep(least) {
  const power = 10 ** Math.floor(Math.log10(least));
  return [1, 2, 2.5, 5, 10].find((factor) => factor * power >= least) * power;
}

const binaryStep = (least) => 2 ** Math.ceil(Math.log2(Math.max(least, MIB)));

/** How to write a value, how to round a step, and how far an axis of zeros goes. */
export const BYTES = { format: size, step: binaryStep, whenZero: GIB };
export const DOLLARS = { format: usd, step: decimalStep, whenZero: 1e6 };
export const SHARE = { format: percent, step: decimalStep, whenZero: 1 };

/** From zero to the first round value at or above the highest. */
export function valueTicks(unit, highest) {
  const top = highest || unit.whenZero;
  const step = unit.step(top / (STEPS + 1));
  return Array.from({ length: Math.ceil(top / step) + 1 }, (_, index) => index * step);
}

/** At most `most` round moments in local time, each `{ at, label }`. */
export function timeTicks(fromMs, toMs, most) {
  const least = (toMs - fromMs) / 1000 / most;
  const seconds = TIME_STEPS_SECONDS.find((step) => step >= least) ?? TIME_STEPS_SECONDS.at(-1);
  const stepMs = seconds * 1000;
  const offsetMs = new Date(toMs).getTimezoneOffset() * 60_000;
  const ticks = [];
  for (let local = Math.ceil((fromMs - offsetMs) / stepMs) * stepMs; ; local += stepMs) {
    const at = local + offsetMs;
    if (at > toMs) return ticks;
    const isMidnight = local % (DAY_SECONDS * 1000) === 0;
    ticks.push({ at, label: (isMidnight ? day : seconds < 60 ? second : minute)(at) });
  }
}
