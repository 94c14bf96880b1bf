// Line drawings on a grid of 20.

import { h } from "./dom.js";

const PATHS = {
  chart: "M3 3v14h14M6.5 12.5l3-4 3 2.5 4-6",
  machines: "M3 3.5h14v5H3zM3 11.5h14v5H3zM6 6h.01M6 14h.01",
  memory: "M2.5 5.5h15v8h-15zM6.5 8.5v2M10 8.5v2M13.5 8.5v2M5 13.5v2.5M10 13.5v2.5M15 13.5v2.5",
  people:
    "M10.5 6.5a3 3 0 1 1-6 0 3 3 0 0 1 6 0M2 16.5a5.5 4.5 0 0 1 11 0M13.5 3.7a3 3 0 0 1 0 5.6M15 12.5c1.8.7 3 2 3 4",
  receipt: "M4.5 2.5h11v15l-2.75-1.5L10 17.5 7.25 16 4.5 17.5zM7.5 7h5M7.5 11h5",
  shield: "M10 2.5l6.5 2.5v5c0 3.5-2.5 6-6.5 7.5C6 16 3.5 13.5 3.5 10V5zM7.5 10l2 2 3-4",
  pulse: "M2 10h3.5L8 4l4 12 2.5-6H18",
  contrast: "M17 10a7 7 0 1 1-14 0 7 7 0 0 1 14 0M10 3v14M10 8.5l4-4M10 13l6.5-6",
  exit: "M8 3.5H4v13h4M13 6.5l3.5 3.5-3.5 3.5M8 10h8",
  plus: "M10 4.5v11M4.5 10h11",
  download: "M10 3v10M6 9l4 4 4-4M4 16.5h12",
  back: "M12 5l-5 5 5 5",
  alert: "M17.5 10a7.5 7.5 0 1 1-15 0 7.5 7.5 0 0 1 15 0M10 6.5v4M10 13.5h.01",
};

export function icon(name) {
  const props = { class: "icon", viewBox: "0 0 20 20", "aria-hidden": "true" };
  return h("svg", props, h("path", { d: PATHS[name] }));
}
