"""Takes a cache's calls from coroutines to threads, within their deadlines and in order."""

import contextlib
import itertools
import os
import threading
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import TypeVar

from memtrade import _core
from memtrade._handle import Handle, seconds_until
from memtrade._workers import Workers, outcome, settle
from memtrade_protocol.errors import MemtradeError

ASYNC_READERS = 8
ASYNC_WAITERS = 4
# As in the core, which cannot add this allowance to a deadline that it is given.
BYTES_PER_EXTRA_SECOND = 32 << 20

Key = str | bytes
Result = TypeVar("Result")


@dataclass(eq=False)
class _Write:
    serial: int
    keys: set[bytes]
    # Keys that a later write has unset, and that this one must not bring back.
    overtaken: set[bytes] = field(default_factory=set)


class _Order:
    """The unfinished writes of one process, so that a later one can unset a key ahead of them."""

    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.serials = itertools.count()
        self.running: _Write | None = None
        self.writes_by_key: dict[bytes, dict[_Write, None]] = {}

    def add(self, write: _Write) -> None:
        for key in write.keys:
            self.writes_by_key.setdefault(key, {})[write] = None

    def remove(self, write: _Write, keys: Iterable[bytes]) -> None:
        with self.lock:
            for key in keys:
                writes = self.writes_by_key.get(key, {})
                writes.pop(write, None)
                if not writes:
                    self.writes_by_key.pop(key, None)

    def overtake(self, serial: int, keys: Iterable[bytes]) -> None:
        for key in list(keys):
            writes = self.writes_by_key.get(key, {})
            for write in list(itertools.takewhile(lambda it: it.serial < serial, writes)):
                write.overtaken.add(key)
                self.remove(write, [key])


class Dispatcher:
    def __init__(self, handle: Handle) -> None:
        self._handle = handle
        self._readers = Workers(ASYNC_READERS)
        # A single writer keeps writes in the order in which they were made, so a cancelled one
        # that is still running cannot land on top of a later one.
        self.writer = Workers(1)
        # Long waits hold up no read or write, and none of those holds up a look at the index.
        self.waiters = Workers(ASYNC_WAITERS)
        self.index = Workers(1)
        self._orders: dict[int, _Order] = {}

    def _order(self) -> _Order:
        pid = os.getpid()
        return self._orders.get(pid) or self._orders.setdefault(pid, _Order())

    def hidden_keys(self) -> frozenset[bytes]:
        """Unset keys that the running write may put back for a moment. Ask before reading."""
        order = self._order()
        with order.lock:
            return frozenset(order.running.overtaken if order.running else ())

    async def fetch(self, keys: list[Key], timeout_seconds: float | None) -> list[bytes | None]:
        misses: list[bytes | None] = [None] * len(keys)
        deadline = self._handle.deadline(timeout_seconds)
        return await _run_by(
            deadline, timeout_seconds, self._readers, lambda left: self._get(keys, left), misses
        )

    async def fetch_one(
        self, key: Key, load: Callable[[bytes | None], Result], miss: Result
    ) -> Result:
        """`load` runs on the reader's thread, since it may take long."""
        deadline = self._handle.deadline(None)
        return await _run_by(
            deadline, None, self._readers, lambda left: load(self._get([key], left)[0]), miss
        )

    def _get(self, keys: list[Key], timeout_seconds: float | None) -> list[bytes | None]:
        hidden = self.hidden_keys()
        values: list[bytes | None] = self._handle.call_within(
            timeout_seconds,
            lambda core, left: core.get_many(keys, left),
            lambda: [None] * len(keys),
        )
        if not hidden:
            return values
        found = zip(keys, values, strict=True)
        return [None if key_bytes(key) in hidden else value for key, value in found]

    async def sync(
        self, call: Callable[[float | None], bool], timeout_seconds: float | None
    ) -> bool:
        deadline = self._handle.deadline(timeout_seconds)
        if not await _run_by(deadline, timeout_seconds, self.writer, lambda _: True, False):
            return False
        return await _run_by(deadline, timeout_seconds, self.waiters, call, False)

    async def store(
        self,
        pairs: Sequence[tuple[Key, bytes]],
        ttl_seconds: float | None,
        timeout_seconds: float | None,
    ) -> int:
        keys = [key_bytes(key) for key, _ in pairs]
        deadline = self._handle.deadline(timeout_seconds)
        if timeout_seconds is None:
            deadline += sum(len(key) + len(value) for key, value in pairs) / BYTES_PER_EXTRA_SECOND

        def put(overtaken: frozenset[bytes]) -> int:
            kept = [pair for key, pair in zip(keys, pairs, strict=True) if key not in overtaken]
            return self._handle.call_within(
                seconds_until(deadline), lambda core, s: core.set_many(kept, ttl_seconds, s), int
            )

        def expire(serial: int) -> int:
            self._unset(serial, keys)
            return 0

        return await self._write(deadline, keys, put, expire)

    async def delete(self, keys: Iterable[Key]) -> int:
        asked = [key_bytes(key) for key in keys]
        deadline = self._handle.deadline(None)
        return await self._write(
            deadline, [], lambda _: self._delete(asked), lambda serial: self._unset(serial, asked)
        )

    async def clear(self) -> None:
        def clear(_: object) -> None:
            self._handle.call_if_open(_core.Cache.clear, None)

        def expire(serial: int) -> None:
            order = self._order()
            order.overtake(serial, order.writes_by_key)
            clear(None)

        await self._write(self._handle.deadline(None), [], clear, expire)

    def _delete(self, keys: Iterable[bytes]) -> int:
        return self._handle.call_if_open(lambda core: sum(map(core.delete, keys)), 0)

    def _unset(self, serial: int, keys: list[bytes]) -> int:
        self._order().overtake(serial, keys)
        return self._delete(keys)

    async def _write(
        self,
        deadline: float,
        stored_keys: list[bytes],
        call: Callable[[frozenset[bytes]], Result],
        expire: Callable[[int], Result],
    ) -> Result:
        """Make `call` in its turn or, if that comes too late, `expire`, which must not wait."""
        order = self._order()
        with order.lock:
            write = _Write(next(order.serials), set(stored_keys))
            if self.writer.is_full:
                return expire(write.serial)
            future = self.writer.submit(self._take_turn, order, write, call)
            order.add(write)
        future.add_done_callback(lambda _: order.remove(write, write.keys))
        await settle(future, deadline)
        with order.lock:  # No later write may start between these two steps.
            if future.cancel():
                return expire(write.serial)
        return await outcome(future)

    def _take_turn(
        self, order: _Order, write: _Write, call: Callable[[frozenset[bytes]], Result]
    ) -> Result:
        with order.lock:
            order.running, skipped = write, frozenset(write.overtaken)
        try:
            return call(skipped)
        finally:
            with order.lock:
                for key in write.overtaken - skipped:
                    with contextlib.suppress(MemtradeError):  # Closed, or never a valid key.
                        self._delete([key])
                order.running = None

    def retire(self) -> None:
        for workers in (self._readers, self.writer, self.waiters, self.index):
            workers.retire()


async def _run_by(
    deadline: float,
    timeout_seconds: float | None,
    workers: Workers,
    call: Callable[[float | None], Result],
    miss: Result,
) -> Result:
    def start() -> Result:
        if time.monotonic() >= deadline:
            return miss
        # The default deadline grows with the bytes to move, which only the core knows.
        return call(None if timeout_seconds is None else seconds_until(deadline))

    if workers.is_full:
        return miss
    future = workers.submit(start)
    await settle(future, deadline)
    return miss if future.cancel() else await outcome(future)


def key_bytes(key: Key) -> bytes:
    if isinstance(key, str):
        return key.encode(errors="surrogatepass")
    if isinstance(key, bytes):
        return key
    raise TypeError(f"a key is str or bytes, not {type(key).__name__}")
