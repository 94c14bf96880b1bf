// Amounts as people read them. The API counts in bytes, slabs, seconds and billionths of a dollar.

export const MIB = 2 ** 20;
export const GIB = 2 ** 30;
export const SLAB_BYTES = 64 * MIB;
export const NANOUSD_PER_USD = 1e9;
export const HOURS_PER_MONTH = 730;
export const NOTHING = "–";

const SIZE_UNITS = ["B", "KiB", "MiB", "GiB", "TiB", "PiB", "EiB"];
const TIME_UNITS = [
  ["d", 86_400],
  ["h", 3600],
  ["min", 60],
  ["s", 1],
];

const numbers = (options) => new Intl.NumberFormat("en-US", options).format;
const dollars = (options) => numbers({ style: "currency", currency: "USD", ...options });
const toCents = dollars({});
const toThreeDigits = dollars({ maximumSignificantDigits: 3 });
const toEveryDigit = dollars({ maximumFractionDigits: 9 });
const dates = (options) =>
  new Intl.DateTimeFormat("en-US", { hourCycle: "h23", ...options }).format;

export const count = numbers({ maximumFractionDigits: 0 });
export const amount = numbers({
  maximumSignificantDigits: 3,
  maximumFractionDigits: 0,
  roundingPriority: "morePrecision",
});
export const percent = numbers({ style: "percent", maximumFractionDigits: 1 });
export const counted = (number, noun) => `${count(number)} ${noun}${number === 1 ? "" : "s"}`;
export const exactUsd = (nanousd) => toEveryDigit(nanousd / NANOUSD_PER_USD);

/** To the cent, or to three digits under a dollar: a short lease costs far less than a cent. */
export function usd(nanousd) {
  const value = nanousd / NANOUSD_PER_USD;
  const precise = toThreeDigits(value);
  return Math.abs(value) < 1 && /\.\d{3}/.test(precise) ? precise : toCents(value);
}

export const monthly = (nanousdPerGibHour) =>
  `${usd(nanousdPerGibHour * HOURS_PER_MONTH)} per GiB-month`;

export function size(bytes) {
  const power = Math.floor(Math.log2(Math.max(bytes, 1)) / 10);
  return bytes ? `${amount(bytes / 1024 ** power)} ${SIZE_UNITS[power]}` : "0";
}

export const slabs = (number) => size(number * SLAB_BYTES);

/** The two largest units, as in `1 h 30 min`. */
export function duration(seconds) {
  const whole = Math.max(Math.round(seconds), 0);
  const first = TIME_UNITS.findIndex(([, length]) => whole >= length);
  if (first < 0) return "0 s";
  const [[unit, length], [nextUnit, nextLength] = []] = TIME_UNITS.slice(first);
  const rest = nextLength && Math.floor((whole % length) / nextLength);
  return `${Math.floor(whole / length)} ${unit}${rest ? ` ${rest} ${nextUnit}` : ""}`;
}

const DAY = { month: "short", day: "numeric" };
const MINUTE = { hour: "2-digit", minute: "2-digit" };
export const day = dates(DAY);
export const minute = dates(MINUTE);
export const second = dates({ ...MINUTE, second: "2-digit" });
export const moment = dates({ ...DAY, ...MINUTE, second: "2-digit" });
export const datedMinute = dates({ ...DAY, ...MINUTE, year: "numeric" });

/** Statements go by UTC months, named like `2027-01`. */
export function monthName(month) {
  return dates({ month: "long", year: "numeric", timeZone: "UTC" })(new Date(`${month}-01`));
}

/** `queue_timeout` becomes `Queue timeout`. */
export const words = (code) => code.charAt(0).toUpperCase() + code.slice(1).replace(/[_.]/g, " ");
