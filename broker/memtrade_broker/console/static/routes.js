// Which view an address shows, and to whom. The broker still checks the role on every call.

import { account } from "./views/account.js";
import { accounts } from "./views/accounts.js";
import { activity } from "./views/activity.js";
import { audit } from "./views/audit.js";
import { fleet } from "./views/fleet.js";
import { lease } from "./views/lease.js";
import { leases } from "./views/leases.js";
import { market } from "./views/market.js";
import { newLease } from "./views/new-lease.js";
import { notFound } from "./views/not-found.js";
import { producer } from "./views/producer.js";
import { statements } from "./views/statements.js";

const section = (path, label, symbol, view, detail) => ({ path, label, symbol, view, detail });

const MARKET = section("market", "Market", "chart", market);
const FLEET = section("fleet", "Fleet", "machines", fleet, () => producer);
const LEASES = section("leases", "Leases", "memory", leases, (id) =>
  id === "new" ? newLease : lease,
);
const ACTIVITY = section("activity", "Activity", "pulse", activity);
const SECTIONS = {
  consumer: [MARKET, LEASES, section("account", "Billing", "receipt", account), ACTIVITY],
  producer: [MARKET, FLEET, section("account", "Earnings", "receipt", account), ACTIVITY],
  operator: [
    MARKET,
    FLEET,
    LEASES,
    section("accounts", "Accounts", "people", accounts, () => account),
    section("statements", "Statements", "receipt", statements),
    ACTIVITY,
    section("audit", "Audit log", "shield", audit),
  ],
};

export const sectionsFor = (role) => SECTIONS[role] ?? [];

/** An id goes into API paths, so the pattern admits nothing else. */
export function resolve(role, hash) {
  const [, path, id] = /^#\/([a-z]+)(?:\/(\w{1,32}))?(?:\?.*)?$/.exec(hash) ?? [];
  const found = /^#?\/?(\?|$)/.test(hash)
    ? MARKET
    : sectionsFor(role).find((each) => each.path === path);
  const view = id ? found?.detail?.(id) : found?.view;
  return { view: view ?? notFound, id, section: found?.path };
}
