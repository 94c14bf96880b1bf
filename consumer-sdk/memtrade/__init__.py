"""Lease idle memory and use it as an encrypted cache.

>>> with memtrade.Client() as market, market.cache("256MiB") as cache:
...     cache.set("user:1", b"...", ttl=60)
...     cache.get("user:1")
"""

import importlib
from typing import TYPE_CHECKING

from memtrade._errors import CacheClosed
from memtrade_protocol.errors import (
    BrokerError,
    BrokerUnavailable,
    Conflict,
    InsufficientFunds,
    InvalidInput,
    MemtradeError,
    NoCapacity,
    NotFound,
    Unauthorized,
)

__all__ = [
    "Advice",
    "AsyncCache",
    "AsyncClient",
    "BrokerError",
    "BrokerUnavailable",
    "Cache",
    "CacheClosed",
    "CacheStats",
    "Client",
    "Conflict",
    "InsufficientFunds",
    "InvalidInput",
    "MemtradeError",
    "MissRatioCurve",
    "NoCapacity",
    "NotFound",
    "Unauthorized",
]

if TYPE_CHECKING:
    from memtrade._async_cache import AsyncCache
    from memtrade._async_client import AsyncClient
    from memtrade._cache import Cache
    from memtrade._client import Client
    from memtrade._curve import MissRatioCurve
    from memtrade._purchasing import Advice
    from memtrade._stats import CacheStats
else:
    # httpx, pydantic and asyncio are slow to import, so they wait until a class is asked for.
    _MODULE_BY_NAME = {
        "Advice": "_purchasing",
        "AsyncCache": "_async_cache",
        "AsyncClient": "_async_client",
        "Cache": "_cache",
        "CacheStats": "_stats",
        "Client": "_client",
        "MissRatioCurve": "_curve",
    }

    def __getattr__(name: str) -> type:
        if name not in _MODULE_BY_NAME:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        module = importlib.import_module(f"{__name__}.{_MODULE_BY_NAME[name]}")
        globals()[name] = found = getattr(module, name)
        return found

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
