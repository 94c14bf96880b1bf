"""A region for asyncio."""

import asyncio
from typing import Self

from memtrade._options import Size
from memtrade._region import Region, RegionStats
from memtrade._workers import Workers

# A long `sync` must not hold up `stats` or `close`.
WORKERS = 4


class AsyncRegion:
    """`Region` with awaitable methods. A fault still stops the thread that makes it."""

    def __init__(self, region: Region) -> None:
        self._region = region
        self._workers = Workers(WORKERS)

    @property
    def buffer(self) -> memoryview:
        return self._region.buffer

    @property
    def size_bytes(self) -> int:
        return self._region.size_bytes

    @property
    def lease_id(self) -> str:
        return self._region.lease_id

    async def set_local(self, local: Size) -> None:
        await self._workers.run(self._region.set_local, local)

    async def discard(self, offset: int = 0, length: int | None = None) -> None:
        await self._workers.run(self._region.discard, offset, length)

    async def sync(self) -> None:
        await self._workers.run(self._region.sync)

    async def stats(self) -> RegionStats:
        return await self._workers.run(self._region.stats)

    async def close(self) -> None:
        """Close the region, even if this call is cancelled."""
        closing = self._workers.submit(self._region.close)
        self._workers.retire()
        await asyncio.shield(asyncio.wrap_future(closing))

    aclose = close

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    def __repr__(self) -> str:
        return f"<AsyncRegion {self.lease_id}>"
