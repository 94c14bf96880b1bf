// One badge for how a machine or a lease stands.

import { words } from "../format.js";
import { badge } from "../ui/parts.js";

const PRODUCER_TONES = {
  active: "good",
  observing: "info",
  paused: "warn",
  draining: "warn",
  lost: "bad",
  left: "quiet",
};

export function producerState({ state, paused, observing }) {
  if (state === "active" && paused) return "paused";
  return state === "active" && observing ? "observing" : state;
}

export function producerBadge(producer) {
  const state = producerState(producer);
  return badge(words(state), PRODUCER_TONES[state]);
}

export function leaseBadge(lease) {
  if (lease.state === "ended") return badge(words(lease.end_reason ?? "ended"));
  if (lease.state === "pending") return badge("Queued", "info");
  if (lease.grants.some((grant) => grant.revocations.length)) return badge("Under notice", "warn");
  return lease.granted_slabs < lease.slabs ? badge("Short", "warn") : badge("Active", "good");
}
