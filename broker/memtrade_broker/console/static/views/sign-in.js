import { h, patch } from "../ui/dom.js";
import { field } from "../ui/form.js";
import { brand, button, code, notice } from "../ui/parts.js";

const PLAIN_HTTP = "This page came over plain HTTP, so others on the network could read the token.";

export function showSignIn(root, signIn, { message, token }) {
  async function onsubmit(event) {
    event.preventDefault();
    const { token, allow } = event.target.elements;
    if (allow && !allow.checked) return draw("Use an https:// address, or tick the box.");
    try {
      await signIn(token.value.trim());
    } catch (error) {
      draw(error.message);
    }
  }

  function draw(failure) {
    const form = h(
      "form",
      { class: "card", onsubmit },
      h("h1", null, "Sign in"),
      h("p", null, "Use an operator, producer or consumer token. It is kept in this tab only."),
      field({ name: "token", label: "Token", type: "password", value: token, placeholder: "mt_…" }),
      !window.isSecureContext && notice("warn", PLAIN_HTTP),
      !window.isSecureContext &&
        field({ name: "allow", type: "checkbox", label: "Send it anyway" }),
      failure && notice("bad", failure),
      button("Sign in", null, { type: "submit", kind: "primary" }),
    );
    const help = h("p", null, "On a local market, ", code("memtrade up"), " prints a link.");
    patch(root, h("main", { class: "sign-in" }, brand(), form, help));
  }

  document.title = "Sign in · Memtrade";
  patch(root);
  draw(message);
  root.querySelector("input").focus();
}
