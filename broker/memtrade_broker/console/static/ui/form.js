// Fields, each `{ name, label }` with any of `value`, `hint`, `parse`, `optional`, `options` and
// `type`. The inputs keep what was typed; `value` is only where they start.

import { h } from "./dom.js";
import { optionList } from "./parts.js";

export function field({ name, label, value, hint, optional, options, type, placeholder }, error) {
  const id = `field-${name}`;
  if (type === "checkbox") {
    const box = h("input", { type, name, checked: value });
    return h("label", { key: name, class: "check" }, box, label);
  }
  const props = { id, name, "aria-describedby": `${id}-note`, "aria-invalid": error && "true" };
  const typed = { type, value, placeholder, maxlength: 200, autocomplete: "off" };
  return h(
    "div",
    { key: name, class: "field" },
    h("label", { for: id }, label, optional && h("small", null, " optional")),
    options
      ? h("select", props, optionList(options, value))
      : h("input", { ...props, ...typed, spellcheck: "false" }),
    h("p", { id: `${id}-note`, class: error ? "error" : "hint" }, error ?? hint),
  );
}

/** The parsed values, and what is wrong with the rest. An optional field left empty is null. */
export function readForm(form, fields) {
  const values = {};
  const errors = {};
  for (const { name, type, optional, parse = (text) => text } of fields) {
    const input = form.elements.namedItem(name);
    const text = input.value.trim();
    try {
      if (type === "checkbox") values[name] = input.checked;
      else if (text) values[name] = parse(text);
      else if (optional) values[name] = null;
      else errors[name] = "Fill this in.";
    } catch (error) {
      errors[name] = error.message;
    }
  }
  const [firstWrong] = Object.keys(errors);
  return { values, errors, wrongInput: firstWrong && form.elements.namedItem(firstWrong) };
}

/** What to say when a change fails. Each form keeps one Idempotency-Key until it succeeds. */
export function explain(error) {
  if (error.status === 0) return `${error.message} It is safe to try again: it will happen once.`;
  if (error.code === "idempotency_key_reused") {
    return "Your earlier try did go through, with the values that it had then.";
  }
  return error.message;
}
