"""The Rust core behind a cache: opening it, translating its errors, and replacing it after fork."""

import dataclasses
import logging
import os
import threading
import time
import weakref
from collections.abc import Callable
from typing import TypeVar

from memtrade import _core, _worker_exit
from memtrade._errors import CacheClosed
from memtrade._options import CachePlan, Size, resized
from memtrade_protocol.errors import BrokerUnavailable, InvalidInput, MemtradeError, from_refusal

# Beyond any time in the queue: for the broker to answer and the producers to come up.
OPEN_TIMEOUT_SECONDS = 30.0
# A child that got no lease must not ask the broker again on every call.
REOPEN_PAUSE_SECONDS = 5.0

CORE_ERRORS = (_core.Forked, _core.Closed, _core.Refused, _core.Unreachable, ValueError)

Result = TypeVar("Result")

logger = logging.getLogger("memtrade")
_handles: "weakref.WeakSet[Handle]" = weakref.WeakSet()


class Handle:
    """Releases its lease when closed, when collected, or when the process exits."""

    def __init__(self, url: str, token: str, plan: CachePlan) -> None:
        self._url, self._token, self.plan = url, token, plan
        self.closed = False
        self._forget_parent()
        self._open()
        _handles.add(self)

    def _forget_parent(self) -> None:
        # Reentrant, because a signal handler may close the cache on a thread that holds it.
        self._lock = threading.RLock()
        self._failure: MemtradeError | None = None
        self._retry_at = 0.0

    def _open(self) -> None:
        _worker_exit.call_on_exit(_close_all)
        try:
            self.core = _core.Cache(
                url=self._url,
                token=self._token,
                request_json=self.plan.request.model_dump_json(exclude_none=True),
                protection=self.plan.protection,
                timeout_seconds=self.plan.timeout_seconds,
                open_timeout_seconds=OPEN_TIMEOUT_SECONDS + self.plan.request.queue_seconds,
            )
        except CORE_ERRORS as error:
            raise _translated(error) from error
        self._pid = os.getpid()
        weakref.finalize(self, self.core.close)

    def _reopen(self) -> MemtradeError | None:
        """Give a forked child a core of its own, or say why it has none."""
        with self._lock:
            if self.closed:
                raise _translated(_core.Closed())
            if self._pid != os.getpid() and time.monotonic() >= self._retry_at:
                # This runs inside a `get` or a `set`, which cannot wait in the market's queue.
                request = self.plan.request.model_copy(update={"queue_seconds": 0})
                self.plan = dataclasses.replace(self.plan, request=request)
                try:
                    self._open()
                    self._failure = None
                except MemtradeError as error:
                    logger.warning("forked process %d has no cache: %s", os.getpid(), error)
                    self._failure = error
                    self._retry_at = time.monotonic() + REOPEN_PAUSE_SECONDS
            return self._failure

    def call(
        self,
        action: Callable[[_core.Cache], Result],
        without_lease: Callable[[], Result] | None = None,
    ) -> Result:
        """Run `action`. A child that can get no lease answers `without_lease()`, or raises."""
        try:
            return action(self.core)
        except CORE_ERRORS as error:
            return self.recover(error, action, without_lease)

    def recover(
        self,
        error: Exception,
        action: Callable[[_core.Cache], Result],
        without_lease: Callable[[], Result] | None,
    ) -> Result:
        """The slow half of `call`, for callers that have made the first attempt themselves."""
        if not isinstance(error, _core.Forked):
            raise _translated(error) from error
        if failure := self._reopen():
            if without_lease is None:
                raise failure.with_traceback(None)
            return without_lease()
        try:
            return action(self.core)
        except CORE_ERRORS as second_error:
            raise _translated(second_error) from second_error

    def resize(self, size: Size) -> None:
        request = resized(self.plan.request, size)
        self.call(lambda core: core.resize(request.slabs))
        self.plan = dataclasses.replace(self.plan, request=request)

    def close(self) -> None:
        with self._lock:
            self.closed = True
            self.core.close()


def _translated(error: Exception) -> MemtradeError:
    if isinstance(error, _core.Refused):
        return from_refusal(*error.args)
    if isinstance(error, _core.Unreachable):
        return BrokerUnavailable(str(error))
    if isinstance(error, ValueError):
        return InvalidInput(str(error))
    return CacheClosed("this cache is closed; open another with Client.cache()")


def _close_all() -> None:
    for handle in list(_handles):
        handle.close()


def _after_fork() -> None:
    for handle in list(_handles):
        handle._forget_parent()


os.register_at_fork(after_in_child=_after_fork)
