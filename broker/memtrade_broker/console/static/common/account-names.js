// The API names accounts by id. Their names never change, so each is fetched once.

import { get } from "../api.js";
import { link } from "../ui/parts.js";

const FEW = 3;
const names = new Map();
let listedThrough = null;

/** Only an operator may read other accounts, and only its views name them. */
export async function learnAccountNames(page, ids) {
  const unknown = () => [...new Set(ids)].filter((id) => id && !names.has(id));
  if (!page.isOperator) return;
  if (unknown().length > FEW) {
    const { data } = await get("/accounts", { limit: 1000, starting_after: listedThrough });
    for (const account of data) names.set(account.id, account.name);
    listedThrough = data.at(-1)?.id ?? listedThrough;
  }
  for (const id of unknown()) names.set(id, (await get(`/accounts/${id}`)).name);
}

export const accountName = (id) => names.get(id) ?? id;
export const accountLink = (id, text = accountName(id)) => link(text, `#/accounts/${id}`);
