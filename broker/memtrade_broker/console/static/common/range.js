// How far back a page's charts go.

import { segments } from "../ui/parts.js";

const SECONDS = new Map([
  ["1h", 3600],
  ["6h", 6 * 3600],
  ["24h", 86_400],
  ["7d", 7 * 86_400],
  ["30d", 30 * 86_400],
]);

const chosen = (page) => (SECONDS.has(page.query.get("range")) ? page.query.get("range") : "24h");

export const rangeSeconds = (page) => SECONDS.get(chosen(page));

export function rangePicker(page) {
  const options = [...SECONDS.keys()].map((range) => [range, range]);
  return segments("Time range", options, chosen(page), (range) => page.choose("range", range));
}
