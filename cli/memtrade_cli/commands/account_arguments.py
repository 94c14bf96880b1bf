"""How the subcommands of `memtrade account` name an account."""

from typing import Annotated

import typer

from memtrade_protocol.client import BrokerClient
from memtrade_protocol.errors import InvalidInput

AccountArgument = Annotated[str, typer.Argument(metavar="ACCOUNT", help="Its id or its name.")]
OwnAccountArgument = Annotated[
    str | None, typer.Argument(metavar="[ACCOUNT]", help="For the operator: its id or its name.")
]


def find_account(broker: BrokerClient, id_or_name: str | None) -> str:
    """The id of the account so named or, with None, of the token's own."""
    own = broker.account()
    if id_or_name in (None, own.id):
        return own.id
    if id_or_name == own.name and broker.own_token().role != "operator":
        return own.id  # A tenant may not list accounts.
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
