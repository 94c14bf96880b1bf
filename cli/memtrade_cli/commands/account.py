"""`memtrade account`."""

from collections.abc import Callable
from pathlib import Path
from typing import Annotated

import typer

from memtrade_cli import output
from memtrade_cli.commands import account_budget, account_pause, account_statement, account_tokens
from memtrade_cli.commands.account_arguments import (
    AccountArgument,
    find_account,
)
from memtrade_cli.connection import connect
from memtrade_cli.flags import ConfigOption, JsonOption, TokenOption, UrlOption
from memtrade_protocol import models
from memtrade_protocol.client import BrokerClient
from memtrade_protocol.units import format_usd, parse_usd

OPERATOR_PANEL = "For the operator"
MONEY_COLUMNS = ("Balance", "Held", "Spent", "Earned")

app = typer.Typer()

AmountArgument = Annotated[str, typer.Argument(metavar="USD", help="Such as 25 or 12.50.")]
MemoOption = Annotated[str | None, typer.Option(help="A note for the ledger.")]
LeaseOption = Annotated[str | None, typer.Option("--lease", metavar="ID", help="Only this lease.")]


@app.callback(invoke_without_command=True)
def own_account(
    context: typer.Context,
    as_json: JsonOption = False,
    url: UrlOption = None,
    token: TokenOption = None,
    config: ConfigOption = None,
) -> None:
    if context.invoked_subcommand:
        # Flags that came before the subcommand count as its own.
        given = {"as_json": as_json, "url": url, "token": token, "config": config}
        context.default_map = {
            context.invoked_subcommand: {
                name: str(value) if isinstance(value, Path) else value
                for name, value in given.items()
                if value is not None
            }
        }
        return
    with connect(url, token, config) as broker:
        _print_account(broker.account(), as_json)


@app.command()
def ledger(
    lease_id: LeaseOption = None,
    account: Annotated[
        str | None, typer.Option(metavar="ACCOUNT", help="For the operator: only this account.")
    ] = None,
    as_json: JsonOption = False,
    url: UrlOption = None,
    token: TokenOption = None,
    config: ConfigOption = None,
) -> None:
    """List every movement of money."""
    with connect(url, token, config) as broker:
        account_id = find_account(broker, account) if account else None
        entries = list(broker.ledger(account_id=account_id, lease_id=lease_id))
    if as_json:
        output.print_json(entries)
        return
    # A tenant sees only its own entries, and needs no column to say so.
    shared = len({entry.account_id for entry in entries}) > 1
    output.print_table(
        ["When", *(["Account"] if shared else []), "Kind", "Book", "Amount", "For"],
        [
            (
                entry.created_at,
                *([entry.account_id] if shared else []),
                entry.kind,
                entry.book,
                format_usd(entry.amount_nanousd),
                entry.memo or entry.lease_id,
            )
            for entry in entries
        ],
        right={"Amount"},
        empty="No money has moved.",
    )


@app.command()
def events(
    lease_id: LeaseOption = None,
    after: Annotated[int | None, typer.Option(metavar="ID", help="Only later events.")] = None,
    types: Annotated[
        list[str] | None,
        typer.Option("--type", metavar="TYPE", help="Such as grant.revoked. Repeat it for more."),
    ] = None,
    as_json: JsonOption = False,
    url: UrlOption = None,
    token: TokenOption = None,
    config: ConfigOption = None,
) -> None:
    """List what has happened to your leases, producers and balance."""
    with connect(url, token, config) as broker:
        found = list(broker.events(lease_id=lease_id, types=types, starting_after=after))
    if as_json:
        output.print_json(found)
        return
    output.print_table(
        ["Id", "When", "Event", "About", "Details"],
        [
            (
                str(event.id),
                event.created_at,
                event.type,
                event.lease_id or event.producer_id or event.data.pop("account_id", None),
                " ".join(f"{name}={value}" for name, value in event.data.items()),
            )
            for event in found
        ],
        empty="No events.",
    )


@app.command(rich_help_panel=OPERATOR_PANEL)
def create(
    name: Annotated[str, typer.Argument(help="Of the team or customer.")],
    as_json: JsonOption = False,
    url: UrlOption = None,
    token: TokenOption = None,
    config: ConfigOption = None,
) -> None:
    """Open an account. It then needs a token and, to lease, a deposit."""
    with connect(url, token, config) as broker:
        _print_account(broker.create_account(models.AccountCreate(name=name)), as_json)


@app.command("list", rich_help_panel=OPERATOR_PANEL)
def list_accounts(
    as_json: JsonOption = False,
    url: UrlOption = None,
    token: TokenOption = None,
    config: ConfigOption = None,
) -> None:
    """List all accounts."""
    with connect(url, token, config) as broker:
        accounts = list(broker.accounts())
    if as_json:
        output.print_json(accounts)
        return
    rows = [(account.id, account.name, *_money(account).values()) for account in accounts]
    output.print_table(["Id", "Name", *MONEY_COLUMNS], rows, right=MONEY_COLUMNS)


def _add_transfer_command(
    name: str,
    summary: str,
    record: Callable[[BrokerClient, str, models.TransferCreate], models.Account],
) -> None:
    @app.command(name, help=summary, rich_help_panel=OPERATOR_PANEL)
    def transfer(
        account: AccountArgument,
        amount: AmountArgument,
        memo: MemoOption = None,
        as_json: JsonOption = False,
        url: UrlOption = None,
        token: TokenOption = None,
        config: ConfigOption = None,
    ) -> None:
        request = models.TransferCreate(amount_nanousd=parse_usd(amount), memo=memo)
        with connect(url, token, config) as broker:
            _print_account(record(broker, find_account(broker, account), request), as_json)


_add_transfer_command("deposit", "Record money that an account paid in.", BrokerClient.deposit)
_add_transfer_command("payout", "Record money paid out to an account.", BrokerClient.pay_out)

app.command()(account_statement.statement)
app.command()(account_budget.budget)
app.command()(account_budget.warnings)
app.command("token", rich_help_panel=OPERATOR_PANEL)(account_tokens.issue_token)
app.command(rich_help_panel=OPERATOR_PANEL)(account_tokens.tokens)
app.command(rich_help_panel=OPERATOR_PANEL)(account_tokens.revoke)
app.command(rich_help_panel=OPERATOR_PANEL)(account_pause.pause)
app.command(rich_help_panel=OPERATOR_PANEL)(account_pause.resume)


def _money(account: models.Account) -> dict[str, str]:
    amounts_nanousd = (
        account.balance_nanousd,
        account.held_nanousd,
        account.spent_nanousd,
        account.earned_nanousd,
    )
    return dict(zip(MONEY_COLUMNS, map(format_usd, amounts_nanousd), strict=True))


def _print_account(account: models.Account, as_json: bool) -> None:
    if as_json:
        output.print_json(account)
    else:
        paused = {"Producers": "paused"} if account.producers_paused else {}
        fields = {"Account": account.id, "Name": account.name, **_money(account), **paused}
        output.print_report(fields)
