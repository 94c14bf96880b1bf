// New accounts, and their tokens.

import { send } from "../api.js";
import { brokerUrl } from "../session.js";
import { copyable } from "../ui/copyable.js";
import { ask, tell } from "../ui/dialog.js";
import { notice } from "../ui/parts.js";

const ROLES = [
  ["consumer", "Consumer: leases memory"],
  ["enrolment", "Enrolment: lets machines join"],
  ["producer", "Producer: manages the account's machines"],
  ["operator", "Operator: controls the whole market"],
];

export const createAccount = (page) =>
  ask(page, {
    title: "New account",
    text: "An account holds money and tokens. It can both lend and lease.",
    fields: [{ name: "name", label: "Name", placeholder: "A team or a service" }],
    confirm: "Create account",
    act: (body, key) => send("POST", "/accounts", body, key),
    done: (account) => {
      location.hash = `#/accounts/${account.id}`;
      return "Account created.";
    },
  });

export const issueToken = (page, account) =>
  ask(page, {
    title: `New token for ${account.name}`,
    fields: [
      { name: "role", label: "Role", options: ROLES },
      { name: "name", label: "Name", optional: true, hint: "To tell it from the others later." },
    ],
    confirm: "Issue token",
    act: (body, key) => send("POST", `/accounts/${account.id}/tokens`, body, key),
    done: showSecret,
  });

function showSecret({ role, secret }) {
  const url = brokerUrl();
  const word = /^[\w:/.-]+$/.test(url) ? url : `'${url.replaceAll("'", "%27")}'`;
  const flag = window.isSecureContext ? "" : " --allow-http";
  tell(
    "Token issued",
    notice("warn", "Copy it now. The broker keeps only its hash, and cannot show it again."),
    copyable("Token", secret),
    role === "enrolment"
      ? copyable("Run on each machine", `sudo memtrade producer join ${word} ${secret}${flag}`)
      : copyable("Sign-in link", `${url}/#token=${secret}`),
  );
}

export function revokeToken(page, token) {
  let effect = "Whatever uses it stops working at once.";
  if (token.role === "enrolment") effect = "No more machines can join with it. The others go on.";
  if (token.id === page.me.id) effect = "You signed in with it, so you will be signed out.";
  ask(page, {
    title: `Revoke ${token.name ?? `this ${token.role} token`}?`,
    text: `${effect} This cannot be undone.`,
    confirm: "Revoke token",
    danger: true,
    act: (_, key) => send("DELETE", `/tokens/${token.id}`, null, key),
    done: () => "Token revoked.",
  });
}
