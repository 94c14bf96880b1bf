// What people type, in the API's units. Each function throws an error that gives the remedy.

import { GIB, MIB, SLAB_BYTES } from "./format.js";

const NUMBER = String.raw`(\d+(?:\.\d*)?|\.\d+)`;
const MAX_SLABS = 16_384;
const BYTES = { m: MIB, g: GIB, t: 1024 * GIB, mb: 1e6, gb: 1e9, tb: 1e12 };
const SECONDS = { s: 1, m: 60, h: 3600, d: 86_400 };
const TIME_PART = new RegExp(
  String.raw`${NUMBER}\s*(s(?:ec(?:ond)?s?)?|m(?:in(?:ute)?s?)?|h(?:(?:ou)?rs?)?|d(?:ays?)?)\s*`,
  "g",
);

/** Digit by digit, since a float would not keep every billionth. */
export function nanousd(text) {
  const match = /^\$?(\d{1,3}(?:,\d{3})+|\d*)(?:\.(\d{0,9}))?$/.exec(text);
  if (!match || !/\d/.test(text) || /^\$?0,/.test(text)) {
    throw new Error("Write dollars like 25 or 0.0004, to at most nine decimals.");
  }
  const amount = Number(match[1].replaceAll(",", "") + (match[2] ?? "").padEnd(9, "0"));
  if (!Number.isSafeInteger(amount)) throw new Error("Enter at most $9,000,000.");
  return amount;
}

export function positiveNanousd(text) {
  const amount = nanousd(text);
  if (!amount) throw new Error("Enter more than zero.");
  return amount;
}

/** Rounded up to whole slabs. As on the command line, only MB, GB and TB count in thousands. */
export function slabs(text) {
  const match = new RegExp(String.raw`^${NUMBER}\s*([mgt]b?|[mgt]ib?)$`).exec(text.toLowerCase());
  if (!match) throw new Error("Write a size like 512 MiB or 2 GiB.");
  const number = Math.ceil((match[1] * (BYTES[match[2]] ?? BYTES[match[2][0]])) / SLAB_BYTES);
  if (number < 1 || number > MAX_SLABS) throw new Error("A lease holds from 64 MiB to 1 TiB.");
  return number;
}

export function seconds(text) {
  const lower = text.toLowerCase();
  if (lower.replace(TIME_PART, ""))
    throw new Error("Write a time like 90 s, 10 min or 1 h 30 min.");
  const parts = [...lower.matchAll(TIME_PART)];
  return parts.reduce((sum, [, number, unit]) => sum + number * SECONDS[unit[0]], 0);
}

export function term(text) {
  const length = seconds(text);
  if (length < 1 || length > 30 * SECONDS.d) throw new Error("A term lasts from 1 s to 30 days.");
  return length;
}

export function wholeNumber(text) {
  if (!/^[1-9]\d{0,8}$/.test(text)) throw new Error("Write a whole number, 1 or more.");
  return Number(text);
}
