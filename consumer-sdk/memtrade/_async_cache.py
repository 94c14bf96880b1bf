"""Caches for asyncio."""

import asyncio
import inspect
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable
from typing import TYPE_CHECKING, Any, Self, overload

from memtrade._cache import (
    Cache,
    Default,
    Items,
    Key,
    Pairs,
    Value,
    list_keys,
    list_pairs,
    optional_timeout,
    ttl_seconds,
)
from memtrade._dispatch import Dispatcher, key_bytes
from memtrade._memoize import Memoizer, Serializer
from memtrade._money import Money
from memtrade._options import Duration, Protection, Size
from memtrade._purchasing import Advice
from memtrade._stats import CacheStats

if TYPE_CHECKING:
    from memtrade._shared.cache import SharedCache
    from memtrade._shared.dispatch import SharedDispatcher


class AsyncCalls:
    """The methods that the private and the shared cache have alike."""

    _cache: "Cache | SharedCache"
    _dispatcher: "Dispatcher | SharedDispatcher"

    @overload
    async def get(self, key: Key, *, timeout: Duration | None = None) -> bytes | None: ...
    @overload
    async def get(
        self, key: Key, default: Default, *, timeout: Duration | None = None
    ) -> bytes | Default: ...
    async def get(self, key: Key, default: Any = None, *, timeout: Duration | None = None) -> Any:
        (value,) = await self.get_many([key], timeout=timeout)
        return default if value is None else value

    async def set(
        self,
        key: Key,
        value: Value,
        ttl: Duration | None = None,
        *,
        timeout: Duration | None = None,
    ) -> bool:
        return await self.set_many([(key, value)], ttl, timeout=timeout) == 1

    async def get_many(
        self, keys: Iterable[Key], *, timeout: Duration | None = None
    ) -> list[bytes | None]:
        return await self._dispatcher.fetch(list_keys(keys), optional_timeout(timeout))

    async def set_many(
        self, items: Items | Pairs, ttl: Duration | None = None, *, timeout: Duration | None = None
    ) -> int:
        pairs = [(key, _frozen(value)) for key, value in list_pairs(items)]
        return await self._dispatcher.store(pairs, ttl_seconds(ttl), optional_timeout(timeout))

    async def get_or_set(
        self,
        key: Key,
        compute: Value | Callable[[], Value | Awaitable[Value]],
        ttl: Duration | None = None,
        *,
        timeout: Duration | None = None,
    ) -> bytes:
        if (cached := await self.get(key, timeout=timeout)) is not None:
            return cached
        computed = compute() if callable(compute) else compute
        value = await computed if inspect.isawaitable(computed) else computed
        await self.set(key, value, ttl, timeout=timeout)
        return bytes(value)

    async def resize(self, size: Size) -> None:
        await self._dispatcher.waiters.run(self._cache.resize, size)

    async def advise(
        self, *, budget: Money | None = None, value_per_hit: Money | None = None
    ) -> Advice:
        return await self._dispatcher.waiters.run(
            self._cache.advise, budget=budget, value_per_hit=value_per_hit
        )

    def memoize(
        self,
        ttl: Duration | None = None,
        *,
        key: Callable[..., object] | None = None,
        serializer: Serializer | None = None,
        name: str | None = None,
    ) -> Memoizer:
        """As `Cache.memoize`. A function that is not a coroutine function still blocks."""
        return self._cache.memoize(ttl, key=key, serializer=serializer, name=name)

    @property
    def lease_id(self) -> str:
        return self._cache.lease_id

    @property
    def protection(self) -> Protection:
        return self._cache.protection

    @property
    def closed(self) -> bool:
        return self._cache.closed

    async def close(self) -> None:
        """Close the cache, even if this call is cancelled."""
        await asyncio.shield(asyncio.wrap_future(self._dispatcher.writer.submit(self._cache.close)))

    aclose = close

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    def __repr__(self) -> str:
        return repr(self._cache).replace("<", "<Async", 1)


class AsyncCache(AsyncCalls):
    """`Cache` with awaitable methods. Open one with `AsyncClient.cache`.

    Any call may be cancelled. A cancelled write happens whole or not at all, and never after a
    write that was made later. A deadline includes the wait for a thread.
    """

    _cache: Cache
    _dispatcher: Dispatcher

    def __init__(self, cache: Cache) -> None:
        self._cache = cache
        self._dispatcher = cache._dispatcher
        self._look_up = cache._dispatcher.index.run

    async def delete(self, key: Key) -> bool:
        return await self._dispatcher.delete([key]) == 1

    async def delete_many(self, keys: Iterable[Key]) -> int:
        return await self._dispatcher.delete(list_keys(keys))

    async def clear(self) -> None:
        await self._dispatcher.clear()

    async def contains(self, key: Key) -> bool:
        """Stands for `key in cache`, which cannot be awaited."""
        if key_bytes(key) in self._dispatcher.hidden_keys():
            return False
        return await self._look_up(self._cache.__contains__, key)

    async def count(self) -> int:
        """Stands for `len(cache)`, which cannot be awaited."""
        return await self._look_up(len, self._cache)

    async def keys(self) -> AsyncIterator[Key]:
        cursor = None
        while True:
            hidden = self._dispatcher.hidden_keys()
            keys, cursor = await self._look_up(self._cache._scan, cursor)
            for key in keys:
                if key_bytes(key) not in hidden:
                    yield key
            if cursor is None:
                return

    async def sync(self, timeout: Duration | None = None) -> bool:
        return await self._dispatcher.sync(self._cache.sync, optional_timeout(timeout))

    async def stats(self) -> CacheStats:
        return await self._look_up(self._cache.stats)

    async def export_key(self) -> bytes:
        return await self._look_up(self._cache.export_key)

    def __aiter__(self) -> AsyncIterator[Key]:
        return self.keys()


def _frozen(value: Value) -> bytes:
    """A copy of a mutable buffer, which its owner may reuse while a cancelled write runs on."""
    return value if isinstance(value, bytes) else memoryview(value).tobytes()
