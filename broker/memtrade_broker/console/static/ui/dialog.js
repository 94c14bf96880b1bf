// Modal dialogs. They live outside the page, so its refreshes leave them alone.

import { newIdempotencyKey } from "../api.js";
import { h, patch } from "./dom.js";
import { explain, field, readForm } from "./form.js";
import { button, notice } from "./parts.js";
import { toast } from "./toast.js";

export function closeDialogs() {
  for (const dialog of document.querySelectorAll("dialog")) dialog.close();
}

function open(title) {
  const dialog = document.createElement("dialog");
  dialog.setAttribute("aria-label", title);
  dialog.addEventListener("close", () => dialog.remove());
  document.body.append(dialog);
  return dialog;
}

export function tell(title, ...content) {
  const dialog = open(title);
  const done = button("Done", () => dialog.close(), { kind: "primary" });
  patch(dialog, h("div", null, h("h2", null, title), content, h("footer", null, done)));
  dialog.showModal();
}

/**
 * Asks before a change. `act(values, key)` makes it; if that fails, the dialog stays, with its
 * values and its key. `done(reply)` then runs, and any text that it returns is shown.
 */
export function ask(page, { title, text, fields = [], confirm, danger, act, done }) {
  const dialog = open(title);
  const key = newIdempotencyKey();
  let isBusy = false;

  async function onsubmit(event) {
    event.preventDefault();
    if (isBusy) return;
    const { values, errors, wrongInput } = readForm(event.target, fields);
    isBusy = !wrongInput;
    draw(errors);
    if (wrongInput) return wrongInput.focus();
    try {
      const reply = await act(values, key);
      dialog.close();
      page.refresh();
      const message = done(reply, values);
      if (message) toast(message);
    } catch (error) {
      isBusy = false;
      if (dialog.open) draw({}, explain(error));
      else toast(error.message, "bad");
    }
  }

  function draw(errors, failure) {
    const submit = { type: "submit", "aria-disabled": String(isBusy) };
    const form = h(
      "form",
      { onsubmit },
      h("h2", null, title),
      text && h("p", null, text),
      fields.map((each) => field(each, errors[each.name])),
      failure && notice("bad", failure),
      h(
        "footer",
        null,
        button("Cancel", () => dialog.close()),
        button(confirm, null, { ...submit, kind: danger ? "destructive" : "primary" }),
      ),
    );
    patch(dialog, form);
  }

  draw({});
  dialog.showModal();
}
