"""The market and its transactions.

Whatever changes grants or money holds the market's lock, so no slab or nano-dollar is handed out
twice, by any number of processes. Reads and routine heartbeats do not take it. Its holder may go on
to lock producers' rows, never the other way round, so there is no deadlock.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Literal

from sqlalchemy import select
from sqlalchemy.orm import Session

from memtrade_broker.clock import to_us
from memtrade_broker.database import Database
from memtrade_broker.forecast.supply import Forecaster, RecentMinimum
from memtrade_broker.pricing.policy import FixedPrice, PricePolicy
from memtrade_broker.settings import BrokerSettings
from memtrade_broker.tables import LeaseRow, MarketRow, ProducerRow
from memtrade_broker.watch import Watchers

Access = Literal["read", "producer", "market"]


class Market:
    def __init__(
        self,
        settings: BrokerSettings,
        *,
        clock_us: Callable[[], int] | None = None,
        forecaster: Forecaster | None = None,
        price_policy: PricePolicy | None = None,
    ) -> None:
        """Time comes from the database unless a clock is given."""
        self.settings = settings
        self.database = Database(settings.database, settings.pool_size)
        self.clock_us = clock_us
        self.price_policy = price_policy or FixedPrice(settings.price)
        self.forecaster = forecaster or RecentMinimum(
            settings.new_producer_share, to_us(settings.new_producer_period)
        )
        self.watchers = Watchers()
        self.queue_has_work = False
        """Tells upkeep to look at the queue early."""

    def close(self) -> None:
        self.database.close()

    @contextmanager
    def transaction(self, access: Access = "market") -> Iterator["Transaction"]:
        """With `producer` access it may write to one producer's row and nothing else."""
        with (
            self.database.begin(writes=access != "read") as connection,
            Session(connection) as session,
        ):
            tx = Transaction(self, session, locks_market=access == "market")
            yield tx
            session.flush()
            versions = {row_id: row.version for row_id, row in tx.changed.items()}
        self.watchers.announce(versions)


class Transaction:
    def __init__(self, market: Market, session: Session, *, locks_market: bool) -> None:
        self.market = market
        self.settings = market.settings
        self.session = session
        self.changed: dict[str, LeaseRow | ProducerRow] = {}
        self._producers: dict[str, ProducerRow] = {}
        self._state = session.scalar(select(MarketRow).with_for_update()) if locks_market else None
        # Read after the lock, so that time never runs backward from one holder to the next.
        self.now_us = (
            market.clock_us() if market.clock_us else market.database.now_us(session.connection())
        )

    @property
    def state(self) -> MarketRow:
        assert self._state is not None, "this needs the market's lock"
        return self._state

    def producer(self, producer_id: str) -> ProducerRow:
        """A producer's row, fresh and locked against its heartbeats."""
        if producer_id not in self._producers:
            self._producers[producer_id] = self.session.get_one(
                ProducerRow,
                producer_id,
                with_for_update={"key_share": True},
                populate_existing=True,
            )
        return self._producers[producer_id]

    def touch(self, row: LeaseRow | ProducerRow) -> None:
        """Raise its version, once per transaction, and wake its long polls after the commit."""
        if not self.changed:
            self.state.revision += 1
        if row.id not in self.changed:
            self.changed[row.id] = row
            row.version += 1
            row.revision = self.state.revision
