// What a machine's memory is made of, from the bottom of a stack up.

import { percent, size } from "../format.js";
import { h } from "../ui/dom.js";

export const BANDS = [
  { label: "In use", color: "in-use", value: (memory) => memory.in_use_bytes },
  { label: "Silo", color: "amber", value: (memory) => memory.silo_bytes },
  { label: "Harvested", color: "violet", value: (memory) => memory.harvested_bytes },
  { label: "Leased", color: "teal", value: (memory) => memory.leased_bytes },
  { label: "Free", color: "free", value: (memory) => memory.free_bytes },
];

export function bandBar(memory) {
  const bands = BANDS.map(({ label, color, value }) => {
    return { label, bytes: value(memory), style: { color: `var(--${color})` } };
  });
  const share = (bytes) => bytes / memory.capacity_bytes;
  const part = ({ label, bytes, style }) =>
    bytes > 0 &&
    h("span", {
      title: `${label}: ${percent(share(bytes))}`,
      style: { ...style, "flex-grow": share(bytes) * 100 },
    });
  const entry = ({ label, bytes, style }) =>
    h("li", null, h("span", { class: "swatch", style }), label, h("b", null, size(bytes)));
  return [
    h("div", { class: "band-bar", "aria-hidden": "true" }, bands.map(part)),
    h("ul", { class: "legend" }, bands.map(entry)),
  ];
}
