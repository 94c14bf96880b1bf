// Text to paste somewhere else.

import { h } from "./dom.js";
import { button } from "./parts.js";

const CONFIRMED_MS = 2000;

export function copyable(label, text) {
  async function copy({ currentTarget: control }) {
    getSelection().selectAllChildren(control.previousSibling);
    // A page on plain HTTP has no clipboard, but the text is selected.
    const isCopied = await navigator.clipboard?.writeText(text).then(
      () => true,
      () => false,
    );
    control.textContent = isCopied ? "Copied" : "Press Ctrl-C";
    setTimeout(() => control.replaceChildren("Copy"), CONFIRMED_MS);
  }
  return h(
    "div",
    { class: "copyable", role: "group", "aria-label": label },
    h("p", null, label),
    h("div", null, h("code", null, text), button("Copy", copy, { kind: "small" })),
  );
}
