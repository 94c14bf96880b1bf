// The chargeback: what each account spent and earned in a month.

import { accountLink } from "../common/account-names.js";
import { monthActions } from "../common/months.js";
import { amount, count } from "../format.js";
import { Pager } from "../ui/pager.js";
import * as ui from "../ui/parts.js";
import { column, numberColumn } from "../ui/table.js";

const COLUMNS = [
  column("Account", (row) => accountLink(row.account_id, row.account_name)),
  numberColumn("GiB-hours", (row) => amount(row.leased_gib_hours)),
  numberColumn("Spent", (row) => ui.money(row.spent_nanousd)),
  numberColumn("Saved", (row) => ui.money(row.savings_nanousd)),
  numberColumn("Earned", (row) => ui.money(row.earned_nanousd)),
  numberColumn("Paid in", (row) => ui.money(row.deposits_nanousd + row.allowance_nanousd)),
  numberColumn("Paid out", (row) => ui.money(row.payouts_nanousd)),
  numberColumn("Closing", (row) => ui.money(row.closing_nanousd)),
];

export function statements(page) {
  const pager = new Pager(page, "/statements", (row) => row.account_id);

  function render(list) {
    const { total } = list.reply;
    return [
      ui.heading("Statements", {
        about: "What to charge and credit each account. Months are in UTC.",
        actions: monthActions(page, list.reply, "/statements.csv", "memtrade"),
      }),
      ui.figures(
        ["Spent", ui.money(total.spent_nanousd), `On ${amount(total.leased_gib_hours)} GiB-hours`],
        ["Saved", ui.money(total.savings_nanousd), "Against spot instances"],
        [
          "Earned",
          ui.money(total.earned_nanousd),
          ["After ", ui.money(total.commission_nanousd), " of commission"],
        ],
        ["Revocations", count(total.revocations), "Times a lease lost memory early"],
      ),
      ui.card(
        "Chargeback by account",
        {},
        pager.render("Chargeback", COLUMNS, list, ui.empty("No money moved in this month")),
      ),
    ];
  }

  const load = () => pager.load({ month: page.query.get("month") });
  return { title: "Statements", load, render };
}
