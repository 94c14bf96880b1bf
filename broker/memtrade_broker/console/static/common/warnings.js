// Accounts that are low on money.

import { deposit } from "../actions/money.js";
import { datedMinute, usd } from "../format.js";
import { button, name, notice } from "../ui/parts.js";

export function warningText(warning) {
  const left = `${usd(warning.balance_nanousd)} left`;
  if (warning.reason === "below_threshold") {
    return `${left}, below the threshold of ${usd(warning.low_balance_nanousd)}`;
  }
  const when = warning.runs_out_at ? ` on ${datedMinute(new Date(warning.runs_out_at))}` : "";
  return `${left}, which runs out${when} at ${usd(warning.spend_nanousd_per_hour)} an hour`;
}

export function warningNotice(page, warning) {
  const text = warningText(warning);
  if (!page.isOperator) return notice("warn", `You have ${text}. Ask the operator for a deposit.`);
  const account = { id: warning.account_id, name: warning.account_name };
  const action = button("Deposit", () => deposit(page, account), { kind: "small" });
  return notice("warn", [name(account.name), ` has ${text}.`], action);
}
