"""Threads that make blocking calls on behalf of coroutines."""

import os
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import ParamSpec, TypeVar

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


class Workers:
    """Up to `count` threads, started on demand, which take calls in the order submitted.

    They are not the loop's default executor, which a stalled producer could otherwise fill.
    """

    def __init__(self, count: int) -> None:
        self._count = count
        # By process id, because a forked child inherits the executor but none of its threads.
        self._executors: dict[int, ThreadPoolExecutor] = {}

    def submit(
        self, call: Callable[Arguments, Result], *args: Arguments.args, **kwargs: Arguments.kwargs
    ) -> Future[Result]:
        pid = os.getpid()
        executor = self._executors.get(pid) or self._executors.setdefault(
            pid, ThreadPoolExecutor(self._count, "memtrade")
        )
        return executor.submit(call, *args, **kwargs)

    async def run(
        self, call: Callable[Arguments, Result], *args: Arguments.args, **kwargs: Arguments.kwargs
    ) -> Result:
        """If cancelled, a call that has not started is dropped and one that has runs to its end."""
        import asyncio  # Programs without coroutines need not load it.

        return await asyncio.wrap_future(self.submit(call, *args, **kwargs))

    def retire(self) -> None:
        """Let the threads end once they have made the calls already submitted."""
        self._executors.pop(os.getpid(), None)
