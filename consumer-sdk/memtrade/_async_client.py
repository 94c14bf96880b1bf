"""A consumer's connection to a market, for asyncio."""

import asyncio
from collections.abc import Callable, Coroutine, Generator
from concurrent.futures import Future
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self, TypeVar, Unpack

from memtrade._async_cache import AsyncCache, AsyncCalls
from memtrade._async_region import AsyncRegion
from memtrade._client import Client
from memtrade._options import DEFAULT_DURATION, CacheOptions, Duration, LeaseOptions, Size
from memtrade._paging import PagingOptions
from memtrade._shared.plan import DEFAULT_LINGER, SharedCacheOptions
from memtrade._workers import Workers
from memtrade_protocol import models

if TYPE_CHECKING:
    from memtrade._shared.async_cache import AsyncSharedCache

BROKER_WORKERS = 4
# An open can wait in the market's queue for hours, so opens have workers of their own.
OPEN_WORKERS = 16

Opened = TypeVar("Opened", bound=AsyncCalls | AsyncRegion)


class AsyncClient:
    """`Client` with awaitable methods.

    >>> async with memtrade.AsyncClient() as market, market.cache("256MiB") as cache:
    ...     await cache.set("user:1", b"...")
    """

    def __init__(
        self,
        url: str | None = None,
        token: str | None = None,
        *,
        allow_http: bool | None = None,
        ca_file: Path | str | None = None,
    ) -> None:
        self._client = Client(url, token, allow_http=allow_http, ca_file=ca_file)
        self._workers = Workers(BROKER_WORKERS)
        self._openers = Workers(OPEN_WORKERS)

    @property
    def url(self) -> str:
        return self._client.url

    def cache(
        self, size: Size, duration: Duration = DEFAULT_DURATION, **options: Unpack[CacheOptions]
    ) -> "Opening[AsyncCache]":
        """As `Client.cache`. Await the result, or enter it with `async with`."""
        return Opening(
            self._open(lambda: AsyncCache(self._client.cache(size, duration, **options)))
        )

    def shared_cache(
        self,
        name: str,
        size: Size,
        duration: Duration = DEFAULT_DURATION,
        *,
        secret: str | bytes,
        linger: Duration = DEFAULT_LINGER,
        **options: Unpack[SharedCacheOptions],
    ) -> "Opening[AsyncSharedCache]":
        """As `Client.shared_cache`. Await the result, or enter it with `async with`."""

        def attach() -> "AsyncSharedCache":
            from memtrade._shared.async_cache import AsyncSharedCache  # Slow, so not on the loop.

            return AsyncSharedCache(
                self._client.shared_cache(
                    name, size, duration, secret=secret, linger=linger, **options
                )
            )

        return Opening(self._open(attach))

    def region(
        self,
        size: Size,
        duration: Duration | None = None,
        *,
        local: Size | None = None,
        **options: Unpack[PagingOptions],
    ) -> "Opening[AsyncRegion]":
        """As `Client.region`. Await the result, or enter it with `async with`."""

        def open_region() -> AsyncRegion:
            return AsyncRegion(self._client.region(size, duration, local=local, **options))

        return Opening(self._open(open_region))

    async def _open(self, open_one: Callable[[], Opened]) -> Opened:
        opening = self._openers.submit(open_one)
        try:
            return await asyncio.wrap_future(opening)
        except asyncio.CancelledError:
            if not opening.cancel():
                self._openers.submit(_close_when_open, opening)
            raise

    async def price(self, zone: str | None = None) -> models.Price:
        return await self._workers.run(self._client.price, zone)

    async def quote(
        self, size: Size, duration: Duration = DEFAULT_DURATION, **options: Unpack[LeaseOptions]
    ) -> models.Quote:
        return await self._workers.run(self._client.quote, size, duration, **options)

    async def account(self) -> models.Account:
        return await self._workers.run(self._client.account)

    async def leases(self, state: models.LeaseState | None = None) -> list[models.Lease]:
        return await self._workers.run(self._client.leases, state)

    async def lease(self, lease_id: str) -> models.Lease:
        return await self._workers.run(self._client.lease, lease_id)

    async def events(
        self, lease_id: str | None = None, *, starting_after: int | None = None
    ) -> list[models.Event]:
        return await self._workers.run(self._client.events, lease_id, starting_after=starting_after)

    async def close(self) -> None:
        """Close the client and its caches and regions, even if this call is cancelled."""
        closing = self._workers.submit(self._client.close)
        self._workers.retire()
        self._openers.retire()
        await asyncio.shield(asyncio.wrap_future(closing))

    aclose = close

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    def __repr__(self) -> str:
        return f"<AsyncClient {self.url}>"


class Opening(Coroutine[Any, Any, Opened]):
    """A coroutine, so that it can be made a task, which is also a context manager."""

    def __init__(self, opening: Coroutine[Any, Any, Opened]) -> None:
        self._opening = opening

    def __await__(self) -> Generator[Any, None, Opened]:
        return self._opening.__await__()

    def send(self, value: Any) -> Any:
        return self._opening.send(value)

    def throw(self, *error: Any) -> Any:
        return self._opening.throw(*error)

    def close(self) -> None:
        self._opening.close()

    async def __aenter__(self) -> Opened:
        self._opened = await self._opening
        return self._opened

    async def __aexit__(self, *_: object) -> None:
        await self._opened.close()


def _close_when_open(opening: Future[Opened]) -> None:
    if opening.exception() is None:
        opened = opening.result()
        (opened._region if isinstance(opened, AsyncRegion) else opened._cache).close()
