import { h } from "../ui/dom.js";
import { empty, heading, linkButton } from "../ui/parts.js";

export function notFound(page) {
  const text = `The address is mistyped, or is not one for the ${page.me.role} role.`;
  const content = empty("There is no such page", text, linkButton("Go to the market", "#/market"));
  return {
    title: "Not found",
    load: async () => ({}),
    render: () => [heading("Not found"), h("section", { class: "card" }, content)],
  };
}
