// What surrounds every page: the sections, and who is signed in.

import { words } from "./format.js";
import { sectionsFor } from "./routes.js";
import { h } from "./ui/dom.js";
import { icon } from "./ui/icons.js";
import { brand } from "./ui/parts.js";
import { switchTheme } from "./ui/theme.js";

export function shell(me, current, signOut) {
  const link = ({ path, label, symbol }) =>
    h("a", { href: `#/${path}`, "aria-current": path === current && "page" }, icon(symbol), label);
  const skip = () => document.getElementById("main").focus();
  return h(
    "div",
    { class: "shell" },
    h("button", { class: "button skip", type: "button", onclick: skip }, "Skip to the page"),
    h(
      "header",
      { class: "sidebar" },
      brand(),
      h("nav", { "aria-label": "Sections" }, sectionsFor(me.role).map(link)),
      h(
        "div",
        { class: "identity" },
        h("p", null, h("bdi", null, me.accountName), h("small", null, words(me.role))),
        iconButton("contrast", "Switch between light and dark", switchTheme),
        iconButton("exit", "Sign out", () => signOut()),
      ),
    ),
    // The page draws its own content.
    h("main", { id: "main", tabindex: -1 }, h("div", { id: "page" })),
  );
}

function iconButton(symbol, label, onclick) {
  const props = { class: "button bare", type: "button", title: label, "aria-label": label };
  return h("button", { ...props, onclick }, icon(symbol));
}
