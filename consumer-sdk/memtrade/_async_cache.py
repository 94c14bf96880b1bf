"""The private cache for asyncio."""

import asyncio
import inspect
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable
from typing import Any, Self, overload

from memtrade._cache import Cache, Default, Items, Key, Pairs, Value, list_keys, list_pairs
from memtrade._memoize import Memoizer, Serializer
from memtrade._options import Duration, Protection, Size
from memtrade._stats import CacheStats


class AsyncCache:
    """`Cache` with awaitable methods. Open one with `AsyncClient.cache`.

    Any call may be cancelled. A cancelled write happens whole or not at all, and never after a
    write that was made later.
    """

    def __init__(self, cache: Cache) -> None:
        self._cache = cache
        self._read = cache._readers.run
        self._write = cache._writer.run

    @overload
    async def get(self, key: Key, *, timeout: Duration | None = None) -> bytes | None: ...
    @overload
    async def get(
        self, key: Key, default: Default, *, timeout: Duration | None = None
    ) -> bytes | Default: ...
    async def get(self, key: Key, default: Any = None, *, timeout: Duration | None = None) -> Any:
        return await self._read(lambda: self._cache.get(key, default, timeout=timeout))

    async def set(
        self,
        key: Key,
        value: Value,
        ttl: Duration | None = None,
        *,
        timeout: Duration | None = None,
    ) -> bool:
        return await self._write(self._cache.set, key, _frozen(value), ttl, timeout=timeout)

    async def delete(self, key: Key) -> bool:
        return await self._write(self._cache.delete, key)

    async def get_many(
        self, keys: Iterable[Key], *, timeout: Duration | None = None
    ) -> list[bytes | None]:
        return await self._read(self._cache.get_many, list_keys(keys), timeout=timeout)

    async def set_many(
        self, items: Items | Pairs, ttl: Duration | None = None, *, timeout: Duration | None = None
    ) -> int:
        pairs = [(key, _frozen(value)) for key, value in list_pairs(items)]
        return await self._write(self._cache.set_many, pairs, ttl, timeout=timeout)

    async def delete_many(self, keys: Iterable[Key]) -> int:
        return await self._write(self._cache.delete_many, list_keys(keys))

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

    async def clear(self) -> None:
        await self._write(self._cache.clear)

    async def contains(self, key: Key) -> bool:
        """Stands for `key in cache`, which cannot be awaited."""
        return await self._read(self._cache.__contains__, key)

    async def count(self) -> int:
        """Stands for `len(cache)`, which cannot be awaited."""
        return await self._read(len, self._cache)

    async def keys(self) -> AsyncIterator[Key]:
        cursor = None
        while True:
            keys, cursor = await self._read(self._cache._scan, cursor)
            for key in keys:
                yield key
            if cursor is None:
                return

    async def sync(self, timeout: Duration | None = None) -> bool:
        return await self._write(self._cache.sync, timeout)

    async def resize(self, size: Size) -> None:
        # It waits for the broker, so it must not hold up the one writer.
        await self._read(self._cache.resize, size)

    async def stats(self) -> CacheStats:
        return await self._read(self._cache.stats)

    def memoize(
        self,
        ttl: Duration | None = None,
        *,
        key: Callable[..., object] | None = None,
        serializer: Serializer | None = None,
    ) -> Memoizer:
        """As `Cache.memoize`. A function that is not a coroutine function still blocks."""
        return self._cache.memoize(ttl, key=key, serializer=serializer)

    @property
    def lease_id(self) -> str:
        return self._cache.lease_id

    @property
    def protection(self) -> Protection:
        return self._cache.protection

    @property
    def closed(self) -> bool:
        return self._cache.closed

    async def export_key(self) -> bytes:
        return await self._read(self._cache.export_key)

    async def close(self) -> None:
        """Release the lease, even if this call is cancelled."""
        await asyncio.shield(asyncio.wrap_future(self._cache._writer.submit(self._cache.close)))

    aclose = close

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    def __aiter__(self) -> AsyncIterator[Key]:
        return self.keys()

    def __repr__(self) -> str:
        return repr(self._cache).replace("Cache", "AsyncCache", 1)


def _frozen(value: Value) -> Value:
    """A copy of a mutable buffer, which its owner may reuse while a cancelled write runs on."""
    return value if isinstance(value, bytes) else memoryview(value).tobytes()
