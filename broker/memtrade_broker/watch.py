"""Wakes long polls. A waiting poll is one asyncio event: no thread, no database connection."""

import asyncio
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import NamedTuple

from memtrade_broker.errors import Unavailable

MAX_WATCHERS = 50_000


class _Watcher(NamedTuple):
    after_version: int
    loop: asyncio.AbstractEventLoop
    woken: asyncio.Event

    def wake(self) -> None:
        with suppress(RuntimeError):  # Its loop has closed.
            self.loop.call_soon_threadsafe(self.woken.set)


class Watchers:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._by_id: dict[str, set[_Watcher]] = {}
        self._closed = False
        self.count = 0

    @contextmanager
    def watch(self, row_id: str, after_version: int) -> Iterator[asyncio.Event]:
        """An event that is set when the row passes a version, or the broker stops."""
        watcher = _Watcher(after_version, asyncio.get_running_loop(), asyncio.Event())
        with self._lock:
            if self.count >= MAX_WATCHERS:
                raise Unavailable("busy", "too many long polls are open; try again")
            if self._closed:
                watcher.woken.set()
            self._by_id.setdefault(row_id, set()).add(watcher)
            self.count += 1
        try:
            yield watcher.woken
        finally:
            with self._lock:
                self.count -= 1
                self._by_id[row_id].remove(watcher)
                if not self._by_id[row_id]:
                    del self._by_id[row_id]

    def announce(self, versions: Mapping[str, int]) -> None:
        with self._lock:
            for row_id, version in versions.items():
                for watcher in self._by_id.get(row_id, ()):
                    if version > watcher.after_version:
                        watcher.wake()

    def close(self) -> None:
        with self._lock:
            self._closed = True
            for watchers in self._by_id.values():
                for watcher in watchers:
                    watcher.wake()
