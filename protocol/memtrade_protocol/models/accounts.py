"""Accounts, their tokens and their money."""

from datetime import datetime
from typing import Literal

from pydantic import Field

from memtrade_protocol.models.common import MAX_AMOUNT_NANOUSD, Name, Reply, Request

IssuedRole = Literal["operator", "producer", "consumer", "enrolment"]
Role = Literal[IssuedRole, "machine"]


class AccountCreate(Request):
    name: Name


class Account(Reply):
    id: str
    name: str
    balance_nanousd: int = Field(description="Free to spend or pay out; excludes what is held.")
    held_nanousd: int = Field(description="Set aside for the rest of running leases.")
    spent_nanousd: int
    earned_nanousd: int
    producers_paused: bool = False
    created_at: datetime


class TokenCreate(Request):
    role: IssuedRole = Field(description="An enrolment token can only get machines their own.")
    name: Name | None = None


class Enrolment(Request):
    name: Name = Field(description="The machine's, such as its host name.")


class Token(Reply):
    id: str
    account_id: str
    role: Role
    name: str | None
    producer_id: str | None = Field(None, description="The only one that a machine token serves.")
    created_at: datetime
    revoked_at: datetime | None


class IssuedToken(Token):
    secret: str = Field(repr=False, description="Shown once; the broker keeps only its hash.")


class TransferCreate(Request):
    """A deposit or a payout that the operator records."""

    amount_nanousd: int = Field(gt=0, le=MAX_AMOUNT_NANOUSD)
    memo: Name | None = None


class LedgerEntry(Reply):
    """One side of a transfer. The entries of a transfer sum to zero."""

    id: int
    transfer_id: str
    kind: Literal["deposit", "allowance", "payout", "hold", "release", "delivery"]
    account_id: str | None = Field(description="None for the market's own books.")
    book: Literal["balance", "held", "commission", "outside"]
    amount_nanousd: int
    lease_id: str | None
    producer_id: str | None
    memo: str | None
    created_at: datetime
