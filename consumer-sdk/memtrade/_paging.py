"""Turns options as people write them into the settings of a page store, for swap and regions."""

import os
from pathlib import Path
from typing import Any, TypedDict

from memtrade._options import (
    DEFAULT_DURATION,
    MAX_TIMEOUT_SECONDS,
    Duration,
    Size,
    Transport,
    _parse,
    _refuse_unknown,
    fabrics_for,
    lease_request,
    parse_timeout,
)
from memtrade._spill import absolute_path, choose_spill
from memtrade_protocol import units
from memtrade_protocol.durability import parse_durability
from memtrade_protocol.errors import InvalidInput
from memtrade_protocol.fabrics import described
from memtrade_protocol.models import Weights
from memtrade_protocol.settings import Settings

PAGE_BYTES = 4096
MAX_SIZE_BYTES = 1 << 40
DEFAULT_TIMEOUT_SECONDS = 2.0
DEFAULT_PATIENCE_SECONDS = 60.0


class PagingOptions(TypedDict, total=False):
    """None is the same as leaving one out. Durability takes the place of a cache's `spread`."""

    durability: str | None
    pool: Size | None
    remote: Size | None
    spill: str | os.PathLike[str] | None
    compress: bool | None
    prefetch: bool | None
    timeout: Duration | None
    patience: Duration | None
    name: str | None
    transport: Transport | None
    zone: str | None
    max_price: str | float | None
    max_latency: Duration | None
    bandwidth: str | int | None
    weights: dict[str, float] | Weights | None
    risk: str | float | None
    queue: Duration | None


def store_options(
    size: Size,
    config: Path | None = None,
    /,
    *,
    durability: str | None = None,
    pool: Size | None = 0,
    remote: Size | None = None,
    spill: str | os.PathLike[str] | None = "auto",
    compress: bool | None = True,
    prefetch: bool | None = True,
    timeout: Duration | None = None,
    patience: Duration | None = None,
    duration: Duration | None = None,
    **lease_options: Any,
) -> dict[str, Any]:
    """The JSON of the page store's `Options`. `config` has the default `zone` and the fabrics."""
    given = {name: value for name, value in lease_options.items() if value is not None}
    _refuse_unknown(given, PagingOptions.__annotations__)
    return {
        "size_bytes": parse_pages("size", size),
        "durability": None if durability is None else _parse_durability(durability),
        "pool_bytes": parse_pages("pool", pool or 0, least_bytes=0),
        "remote_bytes": None if remote is None else parse_pages("remote", remote),
        "spill": choose_spill("auto" if spill is None else spill),
        "compress": _parse_switch("compress", compress),
        "prefetch": _parse_switch("prefetch", prefetch),
        "timeout_seconds": DEFAULT_TIMEOUT_SECONDS if timeout is None else parse_timeout(timeout),
        "patience_seconds": _parse_patience(patience),
        "request": _request(duration, given, config),
    }


def parse_pages(option: str, size: Size, least_bytes: int = 1) -> int:
    size_bytes: int = _parse(option, units.parse_size, size)
    if not least_bytes <= size_bytes <= MAX_SIZE_BYTES:
        raise InvalidInput(
            f"{option} is {size!r}, and must be from {units.format_size(least_bytes)} to "
            f"{units.format_size(MAX_SIZE_BYTES)}"
        )
    return size_bytes


def _parse_durability(text: str) -> str:
    if not isinstance(text, str):
        raise InvalidInput(f'durability is text such as "ec:2+1" or "replicas:2", not {text!r}')
    durability = parse_durability(text)
    if durability.path is not None:
        return f"disk:{absolute_path(durability.path)}"
    if str(durability) == "disk":
        raise InvalidInput("durability needs a place for the copy on disk, such as disk:/var/tmp")
    return str(durability)


def _parse_switch(option: str, value: bool | None) -> bool:
    if value is not None and not isinstance(value, bool):
        raise InvalidInput(f"{option} is True or False, not {value!r}")
    return value is not False


def _parse_patience(patience: Duration | None) -> float:
    if patience is None:
        return DEFAULT_PATIENCE_SECONDS
    seconds: float = _parse("patience", units.parse_duration, patience)
    if not 0 < seconds <= MAX_TIMEOUT_SECONDS:
        raise InvalidInput(f"patience must be above zero and at most a day, not {patience!r}")
    return seconds


def _request(
    duration: Duration | None, options: dict[str, Any], config: Path | None
) -> dict[str, Any]:
    """The store adds the slabs, the durability and, unless there is one, the duration."""
    term = DEFAULT_DURATION if duration is None else duration
    request = lease_request(units.SLAB_BYTES, term, options, Settings.load(config).zone)
    left_out = {"slabs"} if duration is not None else {"slabs", "duration_seconds"}
    given = request.model_dump(mode="json", exclude=left_out, exclude_unset=True, exclude_none=True)
    return given | {"fabrics": described(fabrics_for(request, config))}
