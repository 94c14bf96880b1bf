"""Runs a request's transaction on a worker thread, to its commit, before any reply is made."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from memtrade_broker.database import WAIT_SECONDS
from memtrade_broker.errors import Unavailable
from memtrade_broker.market import Access, Market, Transaction

Result = TypeVar("Result")


class Runner:
    """There is a connection for every thread, so a request never holds one and awaits another."""

    def __init__(self, market: Market) -> None:
        self.market = market
        self._threads = ThreadPoolExecutor(market.settings.pool_size, "request")
        self._turns = asyncio.Semaphore(market.settings.pool_size)

    def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)

    async def run(self, access: Access, work: Callable[[Transaction], Result]) -> Result:
        def transact() -> Result:
            with self.market.transaction(access) as tx:
                return work(tx)

        try:
            async with asyncio.timeout(WAIT_SECONDS):
                await self._turns.acquire()
        except TimeoutError:
            raise Unavailable("busy", "the broker is overloaded; try again") from None
        try:
            return await asyncio.get_running_loop().run_in_executor(self._threads, transact)
        finally:
            self._turns.release()
