"""`memtrade account budget` and `warnings`."""

from typing import Annotated

import typer

from memtrade_cli import output
from memtrade_cli.commands.account_arguments import OwnAccountArgument, find_account
from memtrade_cli.connection import connect
from memtrade_cli.flags import ConfigOption, JsonOption, TokenOption, UrlOption
from memtrade_protocol import models
from memtrade_protocol.units import (
    format_duration,
    format_rounded_usd,
    format_usd,
    parse_duration,
    parse_usd,
)

OFF = ("none", "off")
REASONS = {"below_threshold": "below its threshold", "running_out": "running out"}


def budget(
    account: OwnAccountArgument = None,
    allowance: Annotated[
        str | None,
        typer.Option(metavar="USD", help="Top the account up to this once a month, or `none`."),
    ] = None,
    warn_below: Annotated[
        str | None, typer.Option(metavar="USD", help="Warn below this balance, or `none`.")
    ] = None,
    runway: Annotated[
        str | None,
        typer.Option(metavar="DURATION", help="Warn if the money would not last this, or `none`."),
    ] = None,
    as_json: JsonOption = False,
    url: UrlOption = None,
    token: TokenOption = None,
    config: ConfigOption = None,
) -> None:
    """Show an account's monthly allowance and warning levels. The operator can change them."""
    changes: dict[str, int | None] = {}
    for name, text in [
        ("monthly_allowance_nanousd", allowance),
        ("low_balance_nanousd", warn_below),
    ]:
        if text is not None:
            changes[name] = None if _is_off(text) else parse_usd(text) or None
    if runway is not None:
        changes["runway_seconds"] = 0 if _is_off(runway) else round(parse_duration(runway))
    with connect(url, token, config) as broker:
        found = broker.budget(find_account(broker, account))
        if changes:
            kept = found.model_dump(include=set(models.BudgetUpdate.model_fields))
            found = broker.set_budget(found.account_id, models.BudgetUpdate(**kept | changes))
        balance_nanousd = broker.account(found.account_id).balance_nanousd
    if as_json:
        output.print_json(found)
        return
    output.print_report(
        {
            "Account": found.account_id,
            "Balance": format_usd(balance_nanousd),
            "Monthly allowance": _usd(found.monthly_allowance_nanousd),
            "Next top-up": found.next_allowance_at,
            "Warn below": _usd(found.low_balance_nanousd),
            "Runway": format_duration(found.runway_seconds) if found.runway_seconds else None,
        }
    )


def warnings(
    as_json: JsonOption = False,
    url: UrlOption = None,
    token: TokenOption = None,
    config: ConfigOption = None,
) -> None:
    """List the accounts that are low on money: your own or, for the operator, all."""
    with connect(url, token, config) as broker:
        found = broker.warnings()
    if as_json:
        output.print_json(found)
        return
    output.print_table(
        ["Id", "Name", "Why", "Balance", "Per hour", "Runs out"],
        [
            (
                each.account_id,
                each.account_name,
                REASONS[each.reason],
                format_usd(each.balance_nanousd),
                format_rounded_usd(each.spend_nanousd_per_hour),
                each.runs_out_at,
            )
            for each in found
        ],
        right={"Balance", "Per hour"},
        empty="No balance is low.",
    )


def _is_off(text: str) -> bool:
    return text.strip().lower() in OFF


def _usd(amount_nanousd: int | None) -> str | None:
    return None if amount_nanousd is None else format_usd(amount_nanousd)
