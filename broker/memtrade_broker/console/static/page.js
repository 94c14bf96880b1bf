// Keeps one view on screen: loads it, loads it again every few seconds, and says when it cannot.

import { second } from "./format.js";
import { h, patch } from "./ui/dom.js";
import { button, empty, heading, notice } from "./ui/parts.js";

const REFRESH_MS = 5000;
const MAX_REFRESH_MS = 60_000;
// A view that is slow to load waits longer, so that open tabs do not keep a broker busy.
const REST_PER_WORK = 5;

/**
 * A view is a function of its page, and returns `{ title, load, render }`. `load` fetches all that
 * it shows, and `render` describes that.
 */
export class Page {
  #view;
  #root;
  #data = null;
  #error = null;
  #loadedAt;
  #timer;
  #round = 0;
  #closed = new AbortController();

  constructor(root, me, view, id) {
    this.me = me;
    this.id = id;
    this.isOperator = me.role === "operator";
    this.query = new URLSearchParams(location.hash.split("?")[1]);
    this.#root = root;
    this.#view = view(this);
    document.title = `${this.#view.title} · Memtrade`;
    document.addEventListener("visibilitychange", () => document.hidden || this.refresh(), {
      signal: this.#closed.signal,
    });
    patch(root);
    this.draw();
    this.refresh();
  }

  close() {
    this.#closed.abort();
    this.#round += 1;
    clearTimeout(this.#timer);
  }

  /** A choice goes in the address, so that a reload or a copied link keeps it. */
  choose(name, value) {
    if (value) this.query.set(name, value);
    else this.query.delete(name);
    const query = String(this.query);
    history.replaceState(null, "", `${location.hash.split("?")[0] || "#/"}${query && "?"}${query}`);
    this.reload();
  }

  /** A refresh that the user is waiting for, so the page shows that it is under way. */
  reload() {
    this.#root.setAttribute("aria-busy", true);
    this.refresh();
  }

  refresh = async () => {
    if (this.#closed.signal.aborted) return;
    clearTimeout(this.#timer);
    const round = ++this.#round;
    const started = performance.now();
    const [outcome] = await Promise.allSettled([this.#view.load()]);
    if (round !== this.#round) return;
    this.#error = outcome.reason ?? null;
    if (!this.#error) [this.#data, this.#loadedAt] = [outcome.value, new Date()];
    const restMs = Math.max(REFRESH_MS, REST_PER_WORK * (performance.now() - started));
    const again = () => document.hidden || this.refresh();
    this.#timer = setTimeout(again, Math.min(restMs, MAX_REFRESH_MS));
    this.draw();
  };

  draw() {
    if (this.#closed.signal.aborted) return;
    const [data, error] = [this.#data, this.#error];
    this.#root.setAttribute("aria-busy", !data && !error);
    patch(
      this.#root,
      data && error && this.#staleNotice(),
      data ? this.#view.render(data) : [heading(this.#view.title), this.#placeholder()],
    );
  }

  #staleNotice() {
    const text = `${this.#error.message} This is how things stood at ${second(this.#loadedAt)}.`;
    return h("div", { class: "stale" }, notice("bad", text, button("Try now", this.refresh)));
  }

  #placeholder() {
    if (!this.#error) {
      const blocks = [1, 2, 3, 4, 5].map(() => h("div"));
      return h("div", { class: "skeleton", role: "status", "aria-label": "Loading" }, blocks);
    }
    const title = this.#error.status === 404 ? "Not found" : "This page could not be loaded";
    const content = empty(title, this.#error.message, button("Try again", this.refresh));
    return h("section", { class: "card", role: "alert" }, content);
  }
}
