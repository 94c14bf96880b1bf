"""Turns options as people write them into a lease request and the settings of a cache."""

import difflib
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, Literal, TypedDict, get_args

from pydantic import ValidationError

from memtrade_protocol import units
from memtrade_protocol.errors import InvalidInput
from memtrade_protocol.models import LeaseCreate, Weights
from memtrade_protocol.settings import describe

DEFAULT_DURATION = "10m"
DEFAULT_TIMEOUT_SECONDS = 1.0
MAX_TIMEOUT_SECONDS = 86_400.0

Size = str | int
Duration = str | float | timedelta
Protection = Literal["encrypt", "integrity", "none"]
Transport = Literal["auto", "tcp", "rdma", "cxl"]


class LeaseOptions(TypedDict, total=False):
    """Where a lease may be placed and at what price. None is the same as leaving one out."""

    name: str | None
    zone: str | None
    min_size: Size | None
    spread: int | None
    max_price: str | float | None
    max_latency: Duration | None
    bandwidth: str | int | None
    weights: Mapping[str, float] | Weights | None
    risk: str | float | None
    queue: Duration | None
    transport: Transport | None


class CacheOptions(LeaseOptions, total=False):
    protection: Protection | None
    timeout: Duration | None
    local: Size | None


@dataclass(frozen=True)
class CachePlan:
    """All that is needed to open a cache, here or in a forked child."""

    request: LeaseCreate
    protection: Protection
    timeout_seconds: float


def plan_cache(
    size: Size, duration: Duration, options: CacheOptions, default_zone: str | None
) -> CachePlan:
    _refuse_unknown(options, CacheOptions.__annotations__)
    protection, timeout = options.get("protection"), options.get("timeout")
    if protection not in (None, *get_args(Protection)):
        raise InvalidInput(f"protection is encrypt, integrity or none, not {protection!r}")
    if _parse("local", units.parse_size, options.get("local") or 0):
        raise InvalidInput('a near cache is not available in this version; pass local="0"')
    for_lease = {name: value for name, value in options.items() if name in _FIELD_BY_OPTION}
    return CachePlan(
        request=lease_request(size, duration, for_lease, default_zone),
        protection=protection or "encrypt",
        timeout_seconds=DEFAULT_TIMEOUT_SECONDS if timeout is None else parse_timeout(timeout),
    )


def lease_request(
    size: Size, duration: Duration, options: Mapping[str, Any], default_zone: str | None
) -> LeaseCreate:
    _refuse_unknown(options, _FIELD_BY_OPTION)
    fields = {
        "slabs": _parse("size", parse_slabs, size),
        "duration_seconds": _parse("duration", units.parse_duration, duration),
        "zone": default_zone,
    }
    for name, (field, parse) in _FIELD_BY_OPTION.items():
        if (value := options.get(name)) is not None:
            fields[field] = _parse(name, parse, value)
    return _validated(fields)


def resized(request: LeaseCreate, size: Size) -> LeaseCreate:
    """The same request for another size, with no minimum or spread above that size."""
    slabs = parse_slabs(size)
    smaller = {
        "slabs": slabs,
        "min_slabs": request.min_slabs and min(request.min_slabs, slabs),
        "spread": min(request.spread, slabs),
    }
    return _validated(request.model_dump() | smaller)


def parse_slabs(size: Size) -> int:
    if slabs := units.slabs_for(units.parse_size(size)):
        return slabs
    raise InvalidInput(f"{size!r} is no memory at all; the smallest lease is 64MiB")


def parse_timeout(timeout: Duration) -> float:
    seconds: float = _parse("timeout", units.parse_duration, timeout)
    if not 0 < seconds <= MAX_TIMEOUT_SECONDS:
        raise InvalidInput(f"timeout must be above zero and at most a day, not {timeout!r}")
    return seconds


def _parse_tier(transport: str) -> str | None:
    if transport in ("rdma", "cxl"):
        raise InvalidInput(f"{transport} is not available in this version; use auto or tcp")
    if transport not in ("auto", "tcp"):
        raise InvalidInput(f"{transport!r} is not a transport; use auto or tcp")
    return None if transport == "auto" else transport


def _parse(option: str, parse: Callable[[Any], Any] | None, value: object) -> Any:
    try:
        return parse(value) if parse else value
    except InvalidInput as error:
        raise InvalidInput(f"{option}: {error}") from None


def _validated(fields: dict[str, Any]) -> LeaseCreate:
    try:
        return LeaseCreate(**fields)
    except ValidationError as error:
        raise InvalidInput(f"cannot ask for this lease: {describe(error)}") from None


def _refuse_unknown(names: Iterable[str], known: Mapping[str, object]) -> None:
    for name in names:
        if name not in known:
            close = difflib.get_close_matches(name, known, n=1)
            hint = f"did you mean {close[0]}?" if close else f"there are {', '.join(known)}"
            raise TypeError(f"unknown option {name!r}; {hint}")


_FIELD_BY_OPTION: dict[str, tuple[str, Callable[[Any], Any] | None]] = {
    "name": ("name", None),
    "zone": ("zone", None),
    "min_size": ("min_slabs", parse_slabs),
    "spread": ("spread", None),
    "max_price": ("max_price_nanousd_per_gib_hour", units.parse_usd),
    "max_latency": ("max_latency_ms", lambda value: units.parse_duration(value) * 1000),
    "bandwidth": ("bandwidth_bytes_per_second", units.parse_rate),
    "weights": ("weights", None),
    "risk": ("risk", units.parse_share),
    "queue": ("queue_seconds", units.parse_duration),
    "transport": ("tier", _parse_tier),
}
