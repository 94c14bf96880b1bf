"""Threads that make blocking calls on behalf of coroutines."""

import functools
import os
import threading
import time
from collections import OrderedDict
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, ParamSpec, TypeVar

from memtrade_protocol.errors import MemtradeError

# About as many calls as the threads get through within the default deadline.
MAX_WAITING_CALLS = 10_000

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


class Workers:
    """Up to `count` threads, started on demand, which take calls in the order submitted.

    They are not the loop's default executor, which a stalled producer could otherwise fill.
    """

    def __init__(self, count: int) -> None:
        self._count = count
        # By process id, because a forked child inherits the queue but none of its threads.
        self._queues: dict[int, _Queue] = {}

    def _queue(self) -> "_Queue":
        pid = os.getpid()
        return self._queues.get(pid) or self._queues.setdefault(pid, _Queue(self._count))

    @property
    def is_full(self) -> bool:
        return len(self._queue().waiting) >= MAX_WAITING_CALLS

    def submit(
        self, call: Callable[Arguments, Result], *args: Arguments.args, **kwargs: Arguments.kwargs
    ) -> Future[Result]:
        """Never refuses, so that a close gets through. Other callers check `is_full` first."""
        return self._queue().put(functools.partial(call, *args, **kwargs))

    async def run(
        self, call: Callable[Arguments, Result], *args: Arguments.args, **kwargs: Arguments.kwargs
    ) -> Result:
        """If cancelled, a call that has not started is dropped and one that has runs to its end."""
        import asyncio  # Programs without coroutines need not load it.

        if self.is_full:
            raise MemtradeError(f"{MAX_WAITING_CALLS} calls are waiting; make fewer at a time")
        return await asyncio.wrap_future(self.submit(call, *args, **kwargs))

    def retire(self) -> None:
        """Let the threads end once they have made the calls already submitted."""
        self._queues.pop(os.getpid(), None)


async def settle(future: Future[Any], deadline: float) -> None:
    """Wait until the call is done or the deadline has come. If cancelled, cancel the call."""
    import asyncio

    loop = asyncio.get_running_loop()
    woken = asyncio.Event()

    def wake(_: object) -> None:
        if not loop.is_closed():
            loop.call_soon_threadsafe(woken.set)

    future.add_done_callback(wake)
    timer = loop.call_later(deadline - time.monotonic(), woken.set)
    try:
        await woken.wait()
    except asyncio.CancelledError:
        future.cancel()
        raise
    finally:
        timer.cancel()


async def outcome(future: Future[Result]) -> Result:
    import asyncio

    return future.result() if future.done() else await asyncio.wrap_future(future)


class _Queue:
    """Unlike an executor's own queue, it lets go of a cancelled call at once."""

    def __init__(self, threads: int) -> None:
        self.waiting: OrderedDict[Future[Any], Callable[[], Any]] = OrderedDict()
        self._lock = threading.RLock()
        self._idle_threads = threads
        self._executor = ThreadPoolExecutor(threads, "memtrade")

    def put(self, call: Callable[[], Result]) -> Future[Result]:
        future: Future[Result] = Future()
        with self._lock:
            if self._idle_threads:
                self._executor.submit(self._drain)
                self._idle_threads -= 1
            self.waiting[future] = call
        future.add_done_callback(self._discard)
        return future

    def _discard(self, future: Future[Any]) -> None:
        with self._lock:
            self.waiting.pop(future, None)

    def _drain(self) -> None:
        while True:
            with self._lock:
                if not self.waiting:
                    self._idle_threads += 1
                    return
                future, call = self.waiting.popitem(last=False)
            if future.set_running_or_notify_cancel():
                try:
                    future.set_result(call())
                except BaseException as error:
                    future.set_exception(error)
