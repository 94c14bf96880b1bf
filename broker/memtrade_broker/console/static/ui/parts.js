// The small pieces that views are made of.

import { datedMinute, exactUsd, NOTHING, percent, usd } from "../format.js";
import { h } from "./dom.js";
import { icon } from "./icons.js";

export const brand = () =>
  h("p", { class: "brand" }, h("img", { src: "console/icon.svg", alt: "" }), "Memtrade");

export function heading(title, { about, back, badges, actions } = {}) {
  return h(
    "header",
    { class: "heading" },
    h(
      "div",
      null,
      back && h("a", { class: "back", href: back.href }, icon("back"), back.label),
      h("div", { class: "title" }, h("h1", null, title), badges),
      about && h("p", null, about),
    ),
    h("div", { class: "actions" }, actions),
  );
}

export function card(title, { about, actions }, ...content) {
  const words = h("div", null, h("h2", null, title), about && h("p", null, about));
  const header = h("header", null, words, actions && h("div", { class: "actions" }, actions));
  return h("section", { class: "card", "aria-label": title }, header, content);
}

export const columns = (...cards) => h("div", { class: "columns" }, cards);

/** Headline figures, each `[label, value, note]`. */
export function figures(...items) {
  const figure = ([label, value, note]) =>
    h(
      "div",
      { role: "group", "aria-label": label },
      h("p", { class: "label" }, label),
      h("p", { class: "value" }, value),
      h("p", { class: "note" }, note),
    );
  return h("div", { class: "figures" }, items.filter(Boolean).map(figure));
}

/** Details, each `[label, value]`. */
export function facts(...items) {
  const fact = ([label, value]) => h("div", null, h("dt", null, label), h("dd", null, value));
  return h("dl", { class: "facts" }, items.filter(Boolean).map(fact));
}

/** Lists of facts side by side, set as on a bill. */
export const sums = (...lists) => h("div", { class: "sums" }, lists);

export function button(label, onclick, { kind = "", symbol, ...props } = {}) {
  const all = { class: `button ${kind}`, type: "button", onclick, ...props };
  return h("button", all, symbol && icon(symbol), label);
}

export const linkButton = (label, href, symbol) =>
  h("a", { class: "button primary", href }, symbol && icon(symbol), label);

/** One of a few options, each `[value, label]`. */
export function segments(label, options, chosen, choose) {
  const segment = ([value, text]) => {
    const props = { type: "button", "aria-pressed": String(value === chosen) };
    return h("button", { ...props, onclick: () => choose(value) }, text);
  };
  return h("div", { class: "segments", role: "group", "aria-label": label }, options.map(segment));
}

export const optionList = (options, chosen) =>
  options.map(([value, text]) =>
    h("option", { key: value, value, selected: value === chosen }, text),
  );

export function menu(label, options, chosen, choose) {
  const props = { "aria-label": label, onchange: (event) => choose(event.target.value) };
  return h("select", props, optionList(options, chosen));
}

export function searchBox(label, text, search) {
  const onsubmit = (event) => {
    event.preventDefault();
    search(event.target.elements.text.value.trim());
  };
  const oninput = (event) => event.target.value || search("");
  const props = { type: "search", name: "text", value: text, placeholder: label, oninput };
  return h("form", { role: "search", onsubmit }, h("input", { ...props, "aria-label": label }));
}

/** Tones are `good`, `warn`, `bad`, `info` and `quiet`. */
export const badge = (text, tone = "quiet") => h("span", { class: `badge ${tone}` }, text);

export function notice(tone, text, action) {
  const props = { class: `notice ${tone}`, role: tone === "bad" ? "alert" : "status" };
  return h("div", props, icon("alert"), h("p", null, text), action);
}

export const empty = (title, text, action) =>
  h("div", { class: "empty" }, h("h3", null, title), text && h("p", null, text), action);

/** Leading zeros are faint. Three digits follow them, or 43 would look less than 417. */
export function money(nanousd) {
  if (nanousd == null) return NOTHING;
  const [, zeros, digits] = /^(-?\$0\.00+)?(.*)$/.exec(usd(nanousd));
  const width = zeros && nanousd ? Math.min(String(Math.abs(nanousd)).length, 3) : 0;
  const props = { class: "money", title: exactUsd(nanousd) };
  return h("span", props, zeros && h("span", null, zeros), digits.padEnd(width, "0"));
}

export function meter(share, text = percent(share)) {
  const bar = h("span", { style: { width: `${Math.min(share, 1) * 100}%` } });
  return h("span", { class: "meter" }, text, h("span", { "aria-hidden": "true" }, bar));
}

export const time = (iso, format = datedMinute) =>
  iso ? h("time", { datetime: iso, title: iso }, format(new Date(iso))) : NOTHING;

export const code = (text) => h("code", null, text);

/** Isolated, so that a name written right to left cannot reorder what is around it. */
export const name = (text) => h("bdi", null, text);

export const link = (text, href) => h("a", { href }, name(text));

/** A table cell of two lines. */
export const stacked = (main, detail) =>
  h("div", { class: "stacked" }, h("div", null, main), h("small", null, detail));
