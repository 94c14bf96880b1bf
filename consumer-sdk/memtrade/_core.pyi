"""The Rust core. Every method that can wait releases the GIL."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any, Self, final

Key = str | bytes
Value = bytes | bytearray | memoryview

MAX_KEY_BYTES: int
MAX_VALUE_BYTES: int
MIN_REGION_LOCAL_BYTES: int

class Refused(Exception):
    """The broker said no: `args` are status, code, detail and constraint (or None)."""

class Unreachable(Exception):
    """The broker did not answer, or no producer came up in time."""

class RateLimited(Unreachable):
    """The broker asked for a longer wait than the call had: `args` are a message and seconds."""

class Untrusted(Unreachable):
    """The broker's certificate was refused."""

class Closed(Exception):
    """The cache or region was closed."""

class Forked(Exception):
    """The object belongs to a parent process. Only `close` may be called, and does nothing."""

class Unavailable(Exception):
    """This process cannot have a region; the message says what would let it."""

class PagingFailed(Exception):
    """The page store could not take a region's pages."""

@final
class Cache:
    def __new__(
        cls,
        *,
        url: str,
        token: str,
        allow_http: bool = False,
        ca_file: Path | None = None,
        request_json: str,
        protection: str,
        timeout_seconds: float,
        open_timeout_seconds: float,
        half_life_seconds: float,
        policy: str,
        local_bytes: int,
    ) -> Cache: ...
    @property
    def lease_id(self) -> str: ...
    def get(self, key: Key, timeout_seconds: float | None = None, /) -> bytes | None: ...
    def get_many(
        self, keys: Iterable[Key], timeout_seconds: float | None = None, /
    ) -> list[bytes | None]: ...
    def set(
        self,
        key: Key,
        value: Value,
        ttl_seconds: float | None = None,
        timeout_seconds: float | None = None,
        /,
    ) -> bool: ...
    def set_many(
        self,
        items: Iterable[tuple[Key, Value]],
        ttl_seconds: float | None = None,
        timeout_seconds: float | None = None,
        /,
    ) -> int: ...
    def delete(self, key: Key, /) -> bool: ...
    def contains(self, key: Key, /) -> bool: ...
    def clear(self) -> None: ...
    def count(self) -> int: ...
    def scan(self, cursor: int | None, /) -> tuple[list[Key], int | None]: ...
    def sync(self, timeout_seconds: float | None = None, /) -> bool: ...
    def resize(self, slabs: int, /) -> None: ...
    def stats(self) -> dict[str, Any]: ...
    def curve(self) -> dict[str, Any]: ...
    def close(self) -> None: ...
    def export_key(self) -> bytes: ...

class Region:
    def __new__(
        cls,
        *,
        url: str,
        token: str,
        allow_http: bool = False,
        ca_file: Path | None = None,
        options_json: str,
        local_bytes: int,
    ) -> Self: ...
    @property
    def lease_id(self) -> str: ...
    def __buffer__(self, flags: int, /) -> memoryview: ...
    def set_local(self, local_bytes: int, /) -> None: ...
    def discard(self, first_page: int, end_page: int, /) -> None: ...
    def sync(self) -> None: ...
    def stats(self) -> dict[str, Any]: ...
    def close(self) -> None: ...

@final
class TraceEstimator:
    def __new__(cls, *, seed: int, value_bytes: int) -> TraceEstimator: ...
    def replay(self, keys: Iterable[Key], /) -> None: ...
    def curve(self) -> dict[str, Any]: ...

def count_hits(keys: Iterable[Key], /, *, policy: str, entries: int, seed: int) -> int: ...
def read_slab(
    address: str, grant_id: str, secret_hex: str, slab_id: int, offset: int, length: int
) -> bytes: ...
