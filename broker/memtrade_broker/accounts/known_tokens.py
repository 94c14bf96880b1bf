"""Remembers whose each token is, so that a heartbeat need not ask the database.

A token's role and owner never change, so only revocations can make this stale. It is trusted for
a second after they were last read, and whichever request comes along reads them again.
"""

import random
from collections import OrderedDict
from time import monotonic
from typing import NamedTuple

from sqlalchemy import Index, bindparam, select

from memtrade_broker.api.runner import Runner
from memtrade_broker.clock import SECOND_US
from memtrade_broker.market import Transaction
from memtrade_broker.tables import TokenRow
from memtrade_protocol.models import Role

MAX_TOKENS = 200_000
REVOCATION_SECONDS = 1.0
# Longer than a transaction can take from telling the time to its commit.
REVOCATION_OVERLAP_US = 60 * SECOND_US
# Catches what no revocation tells of, such as a restored backup.
MAX_KEPT_SECONDS = 600

Index("ix_tokens_revoked_us", TokenRow.revoked_us)

_BY_HASH = select(
    TokenRow.id, TokenRow.account_id, TokenRow.role, TokenRow.producer_id, TokenRow.revoked_us
).where(TokenRow.secret_hash == bindparam("secret_hash"))
_REVOKED = select(TokenRow.secret_hash).where(TokenRow.revoked_us >= bindparam("since_us"))


class KnownToken(NamedTuple):
    id: str
    account_id: str
    role: Role
    producer_id: str | None
    is_revoked: bool
    kept_until: float


class KnownTokens:
    """Holds hashes and no secret. Used from the event loop alone."""

    def __init__(self) -> None:
        self._by_hash: OrderedDict[str, KnownToken] = OrderedDict()
        self._checked_at = self._distrusted_at = -float("inf")
        self._checked_us: int | None = None
        self._is_checking = False

    def __contains__(self, secret_hash: str) -> bool:
        return secret_hash in self._by_hash

    def distrust(self) -> None:
        """This process has revoked a token, which must stop here at once."""
        self._distrusted_at = monotonic()

    async def find(self, runner: Runner, secret_hash: str) -> KnownToken | None:
        now = monotonic()
        is_distrusted = self._checked_at <= self._distrusted_at
        age_seconds = float("inf") if is_distrusted else now - self._checked_at
        # Early, so that the other requests can go on meanwhile.
        if age_seconds > REVOCATION_SECONDS / 2 and not self._is_checking:
            return await self._check_and_look_up(runner, secret_hash)
        token = self._by_hash.get(secret_hash)
        if token and now < token.kept_until and age_seconds < REVOCATION_SECONDS:
            return token
        token = await runner.run("read", lambda tx: _look_up(tx, secret_hash))
        return self._keep(secret_hash, token, read_at=now)

    async def _check_and_look_up(self, runner: Runner, secret_hash: str) -> KnownToken | None:
        started_at, checked_us = monotonic(), self._checked_us

        def read(tx: Transaction) -> tuple[int, list[str], KnownToken | None]:
            since = {"since_us": min(checked_us or tx.now_us, tx.now_us) - REVOCATION_OVERLAP_US}
            revoked = list(tx.connection.scalars(_REVOKED, since))
            return tx.now_us, revoked, _look_up(tx, secret_hash)

        self._is_checking = True
        try:
            self._checked_us, revoked, token = await runner.run("read", read)
        finally:
            self._is_checking = False
        for revoked_hash in revoked:
            if known := self._by_hash.get(revoked_hash):
                self._by_hash[revoked_hash] = known._replace(is_revoked=True)
        self._checked_at = started_at
        return self._keep(secret_hash, token, read_at=started_at)

    def _keep(
        self, secret_hash: str, token: KnownToken | None, *, read_at: float
    ) -> KnownToken | None:
        if token is None:
            self._by_hash.pop(secret_hash, None)
        # A read from before the last check may have missed a revocation which that one saw.
        elif read_at >= self._checked_at:
            self._by_hash[secret_hash] = token
            self._by_hash.move_to_end(secret_hash)
            if len(self._by_hash) > MAX_TOKENS:
                self._by_hash.popitem(last=False)
        return token


def _look_up(tx: Transaction, secret_hash: str) -> KnownToken | None:
    row = tx.connection.execute(_BY_HASH, {"secret_hash": secret_hash}).first()
    if row is None:
        return None
    # Spread out, or a fleet that connected together would come back to the database together.
    kept_until = monotonic() + MAX_KEPT_SECONDS * random.uniform(0.5, 1)
    is_revoked = row.revoked_us is not None
    return KnownToken(row.id, row.account_id, row.role, row.producer_id, is_revoked, kept_until)
