"""`memtrade account`."""

from collections.abc import Callable
from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from memtrade_cli import output
from memtrade_cli.connection import connect
from memtrade_cli.output import ConfigOption, JsonOption, TokenOption, UrlOption
from memtrade_protocol import models
from memtrade_protocol.client import BrokerClient
from memtrade_protocol.errors import InvalidInput
from memtrade_protocol.units import format_usd, parse_usd

OPERATOR_PANEL = "For the operator"
MONEY_COLUMNS = ("Balance", "Held", "Spent", "Earned")

app = typer.Typer()

AccountArgument = Annotated[str, typer.Argument(metavar="ACCOUNT", help="Its id or its name.")]
AmountArgument = Annotated[str, typer.Argument(metavar="USD", help="Such as 25 or 12.50.")]
MemoOption = Annotated[str | None, typer.Option(help="A note for the ledger.")]
LeaseOption = Annotated[str | None, typer.Option("--lease", metavar="ID", help="Only this lease.")]


class Role(StrEnum):
    enrolment = "enrolment"
    consumer = "consumer"
    producer = "producer"
    operator = "operator"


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
        account_id = _find_account(broker, account) if account else None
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
    as_json: JsonOption = False,
    url: UrlOption = None,
    token: TokenOption = None,
    config: ConfigOption = None,
) -> None:
    """List what has happened to your leases and producers."""
    with connect(url, token, config) as broker:
        found = list(broker.events(lease_id=lease_id, starting_after=after))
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
                event.lease_id or event.producer_id,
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


@app.command("token", rich_help_panel=OPERATOR_PANEL)
def issue_token(
    account: AccountArgument,
    role: Annotated[Role, typer.Option(help="What the token may do.")] = Role.consumer,
    name: Annotated[str | None, typer.Option(help="A label, such as where it is used.")] = None,
    as_json: JsonOption = False,
    url: UrlOption = None,
    token: TokenOption = None,
    config: ConfigOption = None,
) -> None:
    """Issue a token for an account. Its secret is shown only once."""
    request = models.TokenCreate(role=role.value, name=name)
    with connect(url, token, config) as broker:
        issued = broker.create_token(_find_account(broker, account), request)
    if as_json:
        output.print_json(issued)
        return
    output.print_report({"Token": issued.id, "Account": issued.account_id, "Role": issued.role})
    print("\nThe broker keeps only a hash, so copy this now:")
    output.print_line(f"export MEMTRADE_TOKEN={issued.secret}", "bold")


@app.command(rich_help_panel=OPERATOR_PANEL)
def tokens(
    account: AccountArgument,
    as_json: JsonOption = False,
    url: UrlOption = None,
    token: TokenOption = None,
    config: ConfigOption = None,
) -> None:
    """List an account's tokens, without their secrets."""
    with connect(url, token, config) as broker:
        found = list(broker.tokens(_find_account(broker, account)))
    if as_json:
        output.print_json(found)
        return
    rows = [(each.id, each.role, each.name, each.created_at, each.revoked_at) for each in found]
    output.print_table(["Id", "Role", "Name", "Issued", "Revoked"], rows, empty="No tokens.")


@app.command(rich_help_panel=OPERATOR_PANEL)
def revoke(
    token_id: Annotated[str, typer.Argument(metavar="TOKEN_ID", help="As `tokens` lists it.")],
    as_json: JsonOption = False,
    url: UrlOption = None,
    token: TokenOption = None,
    config: ConfigOption = None,
) -> None:
    """Make a token useless from now on."""
    with connect(url, token, config) as broker:
        revoked = broker.revoke_token(token_id)
    if as_json:
        output.print_json(revoked)
    else:
        output.print_line(f"Revoked {revoked.role} token {revoked.id} of {revoked.account_id}.")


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
            _print_account(record(broker, _find_account(broker, account), request), as_json)


_add_transfer_command("deposit", "Record money that an account paid in.", BrokerClient.deposit)
_add_transfer_command("payout", "Record money paid out to an account.", BrokerClient.pay_out)


def _find_account(broker: BrokerClient, id_or_name: str) -> str:
    named = []
    for account in broker.accounts():
        if account.id == id_or_name:
            return account.id
        if account.name == id_or_name:
            named.append(account.id)
    if len(named) > 1:
        raise InvalidInput(f"several accounts are named {id_or_name!r}; use {' or '.join(named)}")
    if not named:
        raise InvalidInput(f"there is no account {id_or_name!r}; see `memtrade account list`")
    return named[0]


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
        output.print_report({"Account": account.id, "Name": account.name, **_money(account)})
