"""One process's hold on a shared lease: finding it, staying attached, and following its map."""

import contextlib
import logging
import math
import random
import threading
import time
import uuid
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

from memtrade._access import Access
from memtrade._shared.deadline import Deadline
from memtrade._shared.store import Store
from memtrade_protocol import models
from memtrade_protocol.client import BrokerClient
from memtrade_protocol.errors import (
    BrokerUnavailable,
    Conflict,
    MemtradeError,
    NotFound,
    RateLimited,
)

# A worker that crashes counts as attached for this long, or for a term if that is shorter.
MAX_ATTACHMENT_SECONDS = 60.0
MIN_ATTACHMENT_SECONDS = 6.0
MAX_POLL_SECONDS = 20.0
FIRST_RETRY_SECONDS = 0.25
LAST_RETRY_SECONDS = 5.0
# However many calls are refused by a store, the broker is asked no more often than this.
REFRESH_PAUSE_SECONDS = 0.2
MAX_RETRY_AFTER_SECONDS = 60.0
DETACH_TIMEOUT_SECONDS = 2.0
# Enough for a healthy market on a busy machine to bring a store up, or to move a partition.
PATIENCE_SECONDS = 5.0

logger = logging.getLogger("memtrade")


class Route(NamedTuple):
    store: Store
    prefix: bytes
    lease_id: bytes


@dataclass(frozen=True)
class Map:
    """Where each partition is served. It is replaced when that changes, never edited."""

    routes: list[Route | None] = field(default_factory=lambda: [None] * models.PARTITIONS)
    stores: dict[str, Store] = field(default_factory=dict)
    made_at: float = field(default_factory=time.monotonic)


NO_MAP = Map(made_at=-math.inf)


class Attachment:
    def __init__(self, access: Access, request: models.LeaseCreate) -> None:
        self.connect, self.request = access.connect, request
        self.lease: models.Lease | None = None
        self.error: MemtradeError | None = None
        self.closed = False
        self._map = NO_MAP
        self._valid_until = -math.inf
        self.forget_parent()

    def forget_parent(self) -> None:
        """A child keeps the map, but has its own sockets, threads and attachment."""
        self._id = uuid.uuid4().hex
        self._changed = threading.Condition()
        self._attaching = threading.RLock()
        self._stopping = threading.Event()
        self._attach_at = -math.inf
        self._started_at: float | None = None
        self._is_refreshing = False
        self._refreshed_at = -math.inf
        self._refreshes = 0
        for store in self._map.stores.values():
            store.forget_parent()

    @property
    def map(self) -> Map:
        # Past the expiry that this process knows of, the broker may have moved partitions away
        # from a store that it could not fence.
        return self._map if time.monotonic() < self._valid_until else NO_MAP

    def suspects(self) -> list[Store]:
        return [store for store in self._map.stores.values() if store.is_suspect]

    @property
    def is_released(self) -> bool:
        return self.lease is not None and self.lease.end_reason == "released"

    @property
    def state(self) -> str:
        if self.is_released:
            return "released"
        if self.lease is None or self.lease.state == "pending":
            return "pending"
        return "expired" if self.map is NO_MAP else "active"

    def open(self, timeout_seconds: float) -> None:
        """Attach now and wait for the stores, or raise what stands in the way."""
        with self.connect() as broker:
            self._find(broker)
            self._attach(broker)
        self.start()
        self._wait(lambda: any(self.map.routes) or self.state == "released", timeout_seconds)
        if not any(self.map.routes):
            raise self.error or BrokerUnavailable(
                f"no store of the shared cache {self.request.name!r} came up in time; try again"
            )
        # The rest may lie with a dead producer, which is no reason to keep a worker from starting.
        self._wait(lambda: all(self.map.routes), PATIENCE_SECONDS)

    def start(self) -> bool:
        with self._changed:
            if self._started_at is None and start_thread(self._follow):
                self._started_at = time.monotonic()
            return self._started_at is not None

    def await_first_map(self, limit_seconds: float) -> bool:
        """For a process that has only just begun to attach. Says whether it had to wait."""
        if self._started_at is None or self.map is not NO_MAP:
            return False
        seconds = min(limit_seconds, self._started_at + PATIENCE_SECONDS - time.monotonic())
        self._wait(lambda: all(self.map.routes) or bool(self.error) or self.is_released, seconds)
        return True

    def await_handover(self, seen: Map, deadline: Deadline) -> bool:
        """Wait for a newer map if this one is recent, since its gaps are then about to close."""
        if self.error is None:
            patience_seconds = seen.made_at + PATIENCE_SECONDS - time.monotonic()
            self._wait(lambda: self.map is not seen, min(deadline.seconds_left, patience_seconds))
        return self.map is not seen

    def await_refresh(self, seen: Map, deadline: Deadline) -> bool:
        """Ask the broker, on another thread, whether this map is stale."""
        with self._changed:
            refreshes = self._refreshes
            if self.map is seen and self.error is None and not self._is_refreshing:
                self._is_refreshing = start_thread(self._refresh_soon)
            self._wait(
                lambda: self.map is not seen or self._refreshes > refreshes or bool(self.error),
                deadline.seconds_left,
            )
        return self.map is not seen

    def _wait(self, condition: Callable[[], bool], seconds: float) -> None:
        with self._changed:
            self._changed.wait_for(lambda: self.closed or condition(), max(seconds, 0))

    def _refresh_soon(self) -> None:
        time.sleep(max(self._refreshed_at + REFRESH_PAUSE_SECONDS - time.monotonic(), 0))
        try:
            with contextlib.suppress(MemtradeError):
                self.refresh()
        finally:
            with self._changed:
                self._is_refreshing, self._refreshed_at = False, time.monotonic()
                self._refreshes += 1
                self._changed.notify_all()

    def refresh(self) -> models.Lease:
        return self.change(lambda broker, lease_id: broker.lease(lease_id))

    def change(self, call: Callable[[BrokerClient, str], models.Lease]) -> models.Lease:
        """Make a call about the lease on this thread, and follow its answer."""
        lease_id = self.known_lease().id
        with self.connect() as broker:
            return self._ask(lambda: call(broker, lease_id))

    def known_lease(self) -> models.Lease:
        if self.lease is None:
            late = BrokerUnavailable("the shared cache is still attaching; try again")
            raise (self.error or late).with_traceback(None)
        return self.lease

    def _follow(self) -> None:
        pause_seconds = FIRST_RETRY_SECONDS
        broker: BrokerClient | None = None
        with contextlib.ExitStack() as opened:
            while not (self.closed or self.is_released):
                try:
                    # This too can fail for a while: the `ca_file` may be being replaced.
                    broker = broker or opened.enter_context(self.connect())
                    self._step(broker)
                    pause_seconds = FIRST_RETRY_SECONDS
                except MemtradeError as error:
                    self._fail(error)
                    # Uneven, so that the workers do not all return to the broker at once.
                    backoff_seconds = pause_seconds * random.SystemRandom().uniform(0.5, 1)
                    self._stopping.wait(max(backoff_seconds, self._asked_pause_seconds(error)))
                    pause_seconds = min(2 * pause_seconds, LAST_RETRY_SECONDS)

    def _asked_pause_seconds(self, error: MemtradeError) -> float:
        """Asking early costs one more refusal; waiting until the map lapses costs every read."""
        if not isinstance(error, RateLimited):
            return 0.0
        left_seconds = self._valid_until - time.monotonic()
        limit_seconds = left_seconds / 2 if left_seconds > 0 else math.inf
        return min(error.retry_after_seconds, MAX_RETRY_AFTER_SECONDS, limit_seconds)

    def _step(self, broker: BrokerClient) -> None:
        lease = self.lease
        if lease is None or lease.state == "ended":
            self._find(broker)
            return
        try:
            if self.error or time.monotonic() >= self._attach_at:
                self._attach(broker)
                return
            # Short against the term, since only the next reply shows how late this one came.
            wait = min(self._attach_at - time.monotonic(), lease.duration_seconds / 6)
            wait = min(max(wait, 0.01), MAX_POLL_SECONDS)
            self._ask(
                lambda: broker.lease(lease.id, after_version=lease.version, wait_seconds=wait)
            )
        except NotFound:  # The market has started anew.
            self._adopt(lease.model_copy(update={"state": "ended"}), time.monotonic())

    def _find(self, broker: BrokerClient) -> None:
        self._ask(lambda: broker.create_lease(self.request), may_be_another=True)
        self._attach_at = -math.inf

    def _attach(self, broker: BrokerClient) -> None:
        lease = self.known_lease()
        seconds = min(max(lease.duration_seconds, MIN_ATTACHMENT_SECONDS), MAX_ATTACHMENT_SECONDS)
        with self._attaching:
            if self.closed:
                return
            self._attach_at = time.monotonic() + seconds / 3
            try:
                self._ask(lambda: broker.attach(lease.id, self._id, seconds))
            except Conflict:
                if self._ask(lambda: broker.lease(lease.id)).state != "ended":
                    raise

    def _fail(self, error: MemtradeError) -> None:
        if self.error is None and not self.closed:
            logger.warning("shared cache %r cannot follow its lease: %s", self.request.name, error)
        with self._changed:
            self.error = error
            self._changed.notify_all()

    def _ask(
        self, call: Callable[[], models.Lease], *, may_be_another: bool = False
    ) -> models.Lease:
        sent_at = time.monotonic()
        lease = call()
        with self._changed:
            known = self.lease
            if known is not None and known.id == lease.id:
                if lease.version >= known.version:  # Replies can overtake each other.
                    self._adopt(lease, sent_at)
            elif may_be_another:
                self._valid_until = -math.inf
                self._adopt(lease, sent_at)
            self.error = None
        return lease

    def _adopt(self, lease: models.Lease, sent_at: float) -> None:
        with self._changed:
            old, self.lease = self._map, lease
            if lease.state == "active" and not self.closed:
                self._map = _mapped(lease, old)
                seconds = lease.expires_in_seconds or 0
                # The broker answered at some time between `sent_at` and now.
                earliest = max(self._valid_until, sent_at + seconds)
                self._valid_until = min(earliest, time.monotonic() + seconds)
                self.request = _with_size(self.request, lease.slabs)
            else:
                self._map = NO_MAP
            for store in set(old.stores.values()) - set(self._map.stores.values()):
                store.retire()
            self._changed.notify_all()

    def close(self) -> None:
        with self._changed:
            was_attached = self._attach_at > -math.inf and not self.closed
            old, self._map, self.closed = self._map, NO_MAP, True
            self._changed.notify_all()
        self._stopping.set()
        for store in old.stores.values():
            store.retire()
        if was_attached and self.lease and self.lease.state != "ended":
            self._detach(self.lease.id)

    def _detach(self, lease_id: str) -> None:
        """If this fails, the attachment runs out by itself."""
        if self._attaching.acquire(timeout=DETACH_TIMEOUT_SECONDS):
            self._attaching.release()
            with contextlib.suppress(MemtradeError), self.connect(DETACH_TIMEOUT_SECONDS) as broker:
                broker.detach(lease_id, self._id)


def start_thread(work: Callable[[], None]) -> bool:
    try:
        threading.Thread(target=work, name="memtrade-shared", daemon=True).start()
    except RuntimeError:  # Out of threads, or the interpreter is exiting.
        return False
    return True


def _mapped(lease: models.Lease, old: Map) -> Map:
    stores = {}
    serving = {partition.grant_id for partition in lease.partitions}
    for grant in lease.grants:
        if grant.id in serving:
            kept = old.stores.get(grant.id)
            stores[grant.id] = kept if kept and kept.is_reached_like(grant) else Store(grant)
            stores[grant.id].grant = grant
    routes: list[Route | None] = [None] * models.PARTITIONS
    for number, partition in enumerate(lease.partitions):
        if store := stores.get(partition.grant_id or ""):
            prefix = models.partition_prefix(number, partition.generation)
            routes[number] = Route(store, prefix.encode(), lease.id.encode())
    return old if routes == old.routes else Map(routes, stores)


def _with_size(request: models.LeaseCreate, slabs: int) -> models.LeaseCreate:
    """After a lapse, ask for the size that the cache had, whoever set it."""
    smaller = {
        "slabs": slabs,
        "min_slabs": request.min_slabs and min(request.min_slabs, slabs),
        "spread": min(request.spread, slabs),
    }
    return request.model_copy(update=smaller)
