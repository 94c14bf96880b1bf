"""The work that no request starts. Any number of brokers may do it on one database."""

import logging
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from sqlalchemy import delete, select
from sqlalchemy.exc import OperationalError

from memtrade_broker.clock import SECOND_US, to_us
from memtrade_broker.database import WAIT_SECONDS, first_line
from memtrade_broker.errors import Unavailable
from memtrade_broker.forecast import service as forecasts
from memtrade_broker.leases import filling, lifecycle
from memtrade_broker.market import Market, Transaction
from memtrade_broker.producers import service as producers
from memtrade_broker.tables import EventRow, LatencyRow, LeaseRow, MarketRow, ProducerRow, ReplyRow

TICK_SECONDS = 0.1
# Bounds how long one round holds the market's lock.
BATCH_SIZE = 50
CHORES_INTERVAL_US = 60 * SECOND_US
REPLY_RETENTION_US = 86_400 * SECOND_US

log = logging.getLogger(__name__)


class Upkeep:
    def __init__(self, market: Market) -> None:
        self._market = market
        settings = market.settings
        slack_us = to_us(settings.heartbeat_timeout - settings.heartbeat_interval)
        # A pause this long may have cost a healthy producer its heartbeats.
        self._outage_us = max(slack_us // 2, to_us(4 * TICK_SECONDS))
        self._round_interval_us = min(self._outage_us // 4, SECOND_US)
        self._was_down = True
        self._revision: int | None = None
        self._last_round_us = self._last_chores_us = 0

    def tick(self) -> None:
        with self._market.transaction("read") as tx:
            self._announce_changes(tx)
            lease_is_due = select(LeaseRow.id).where(LeaseRow.due_us <= tx.now_us).limit(1)
            has_work = (
                self._market.queue_has_work
                or abs(tx.now_us - self._last_round_us) >= self._round_interval_us
                or tx.session.scalar(lease_is_due) is not None
            )
        if has_work:
            self.round()

    def round(self) -> None:
        self._market.queue_has_work = False
        with self._market.transaction() as tx:
            if self._was_down or abs(tx.now_us - tx.state.up_until_us) > self._outage_us:
                tx.state.up_since_us = tx.now_us
            tx.state.up_until_us = tx.now_us
            if abs(tx.now_us - self._last_chores_us) >= CHORES_INTERVAL_US:
                _do_chores(tx)
                self._last_chores_us = tx.now_us
            producers.lose_silent(tx, BATCH_SIZE)
            due = select(LeaseRow).where(LeaseRow.due_us <= tx.now_us).order_by(LeaseRow.due_us)
            for lease in tx.session.scalars(due.limit(BATCH_SIZE)).all():
                lifecycle.catch_up(tx, lease)
            filling.serve_queue(tx)
        self._was_down = False
        self._last_round_us = tx.now_us

    @contextmanager
    def running(self) -> Iterator[None]:
        """Do a first round now, and keep going on a thread until the block ends."""
        self.tick()
        stop = threading.Event()
        thread = threading.Thread(target=self._run, args=(stop,), name="upkeep", daemon=True)
        thread.start()
        try:
            yield
        finally:
            stop.set()
            thread.join(WAIT_SECONDS)

    def _run(self, stop: threading.Event) -> None:
        while not stop.wait(1 if self._was_down else TICK_SECONDS):
            try:
                self.tick()
            except (OperationalError, Unavailable) as error:
                self._was_down = True
                log.warning("upkeep cannot use the database: %s", first_line(error))
            except Exception:
                self._was_down = True
                log.exception("upkeep failed")

    def _announce_changes(self, tx: Transaction) -> None:
        """Wake long polls for what other processes changed. Revisions commit in order."""
        revision = tx.session.execute(select(MarketRow.revision)).scalar_one()
        if self._revision is not None and revision != self._revision:
            for table in (LeaseRow, ProducerRow):
                changed = select(table.id, table.version).where(table.revision > self._revision)
                rows = tx.session.execute(changed)
                self._market.watchers.announce({row.id: row.version for row in rows})
        self._revision = revision


def _do_chores(tx: Transaction) -> None:
    forecasts.forget_departed(tx, BATCH_SIZE)
    events_from_us = tx.now_us - to_us(tx.settings.event_retention)
    tx.session.execute(delete(EventRow).where(EventRow.created_us < events_from_us))
    latencies_from_us = tx.now_us - to_us(tx.settings.latency_retention)
    tx.session.execute(delete(LatencyRow).where(LatencyRow.measured_us < latencies_from_us))
    tx.session.execute(delete(ReplyRow).where(ReplyRow.created_us < tx.now_us - REPLY_RETENTION_US))
