// Shows a long list a page at a time, by the API's cursors.

import { get } from "../api.js";
import { count } from "../format.js";
import { h } from "./dom.js";
import { button, empty } from "./parts.js";
import { table } from "./table.js";

const ROWS = 25;
const SCAN_ROWS = 1000;
const MAX_SCANS = 20;

export class Pager {
  #page;
  #path;
  #idOf;
  #cursors = [];
  #filter;

  constructor(page, path, idOf = (row) => row.id) {
    this.#page = page;
    this.#path = path;
    this.#idOf = idOf;
  }

  /**
   * `match` picks rows by what the API cannot filter on; it looks through a bounded number of
   * them for each page. A change of the page's choices starts again from the first page.
   */
  async load(query = {}, match = null) {
    const filter = JSON.stringify([query, match && String(this.#page.query)]);
    if (filter !== this.#filter) [this.#filter, this.#cursors] = [filter, []];
    const before = [...this.#cursors];
    const rows = [];
    let next = before.at(-1);
    let reply;
    for (let scan = 0; scan < MAX_SCANS; scan++) {
      const limit = match ? SCAN_ROWS : ROWS;
      reply = await get(this.#path, { ...query, limit, starting_after: next });
      rows.push(...(match ? reply.data.filter(match) : reply.data));
      next = reply.has_more ? this.#idOf(reply.data.at(-1)) : null;
      if (next === null || rows.length >= ROWS) break;
    }
    if (rows.length > ROWS) next = this.#idOf(rows[ROWS - 1]);
    return { rows: rows.slice(0, ROWS), before, next, reply };
  }

  render(label, columns, { rows, before, next }, whenEmpty) {
    const content = table(label, columns, rows, this.#idOf);
    if (!before.length && next === null) {
      return rows.length ? [content] : [whenEmpty];
    }
    // Not `disabled`, which would drop the keyboard's focus at the last page.
    const turn = (text, cursors) =>
      button(text, () => cursors && this.#turn(cursors), { "aria-disabled": String(!cursors) });
    return [
      rows.length ? content : empty("Nothing on this page"),
      h(
        "nav",
        { class: "pager", "aria-label": `Pages of ${label}` },
        h("span", null, `Page ${count(before.length + 1)}`),
        turn("Previous", before.length > 0 && before.slice(0, -1)),
        turn("Next", next !== null && [...before, next]),
      ),
    ];
  }

  #turn(cursors) {
    this.#cursors = cursors;
    this.#page.reload();
  }
}

/** Whether any of the texts holds what was searched for. */
export const mentions = (search, ...texts) =>
  texts.some((text) => text?.toLowerCase().includes(search.toLowerCase()));
