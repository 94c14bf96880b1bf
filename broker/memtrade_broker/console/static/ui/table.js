// A table that becomes a list of cards at phone width.

import { h } from "./dom.js";

export const column = (label, show) => ({ label, show });
export const numberColumn = (label, show) => ({ label, show, kind: "number" });
export const actionColumn = (show) => ({ label: "Actions", show, kind: "row-actions" });

export function table(label, someColumns, rows, idOf = (row) => row.id) {
  const columns = someColumns.filter(Boolean);
  const head = ({ label, kind }) => h("th", { scope: "col", class: kind }, h("span", null, label));
  const cells = (row) =>
    columns.map(({ label, kind, show }) =>
      h("td", { class: kind, "data-label": label }, h("div", null, show(row))),
    );
  return h(
    "div",
    { class: "table" },
    h(
      "table",
      { "aria-label": label },
      h("thead", null, h("tr", null, columns.map(head))),
      h(
        "tbody",
        null,
        rows.map((row) => h("tr", { key: idOf(row) }, cells(row))),
      ),
    ),
  );
}
