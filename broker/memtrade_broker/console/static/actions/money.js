// The operator's changes to an account's money.

import { send } from "../api.js";
import { exactUsd } from "../format.js";
import * as parse from "../parse.js";
import { ask } from "../ui/dialog.js";

const DAY_SECONDS = 86_400;
const AMOUNT = { name: "amount_nanousd", label: "Amount in dollars", parse: parse.positiveNanousd };
const MEMO = { name: "memo", label: "Memo", optional: true, hint: "It shows in the ledger." };

export const deposit = (page, account) =>
  ask(page, {
    title: `Deposit to ${account.name}`,
    text: "This records money that has reached you. The account can spend it at once.",
    fields: [{ ...AMOUNT, placeholder: "25.00" }, MEMO],
    confirm: "Record deposit",
    act: (body, key) => send("POST", `/accounts/${account.id}/deposits`, body, key),
    done: (_, body) => `Deposited ${exactUsd(body.amount_nanousd)}.`,
  });

export const payOut = (page, account) =>
  ask(page, {
    title: `Pay out to ${account.name}`,
    text: "This records money that you have paid, and takes it off the balance. It sends none.",
    fields: [{ ...AMOUNT, hint: `Up to ${exactUsd(account.balance_nanousd)}.` }, MEMO],
    confirm: "Record payout",
    danger: true,
    act: (body, key) => send("POST", `/accounts/${account.id}/payouts`, body, key),
    done: (_, body) => `Paid out ${exactUsd(body.amount_nanousd)}.`,
  });

export function editBudget(page, account, budget) {
  const dollars = (name, label, hint) => {
    const value = budget[name] && exactUsd(budget[name]).slice(1);
    return { name, label, hint, value, optional: true, parse: parse.positiveNanousd };
  };
  const { runway_seconds: runway } = budget;
  ask(page, {
    title: `Budget of ${account.name}`,
    fields: [
      dollars(
        "monthly_allowance_nanousd",
        "Monthly allowance in dollars",
        "Tops the account up to this now, unless it has had this month's, and then each month.",
      ),
      dollars("low_balance_nanousd", "Warn below this balance"),
      {
        name: "runway_seconds",
        label: "Warn if the balance would last less than",
        value: runway % DAY_SECONDS ? `${runway} s` : `${runway / DAY_SECONDS} d`,
        hint: "At the cost of its running leases. 0 d never warns.",
        parse: (text) => Math.round(parse.seconds(text)),
      },
    ],
    confirm: "Save budget",
    act: (body, key) => send("PUT", `/accounts/${account.id}/budget`, body, key),
    done: () => "Budget saved.",
  });
}
