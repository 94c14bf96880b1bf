"""Turns options as people write them into a lease request and the settings of a cache."""

import dataclasses
import difflib
import json
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from typing import Any, Literal, TypedDict, get_args

from pydantic import ValidationError

from memtrade._money import Money, parse_budget, parse_value_per_hit
from memtrade._purchasing import Goal, price_cap
from memtrade_protocol import units
from memtrade_protocol.errors import InvalidInput
from memtrade_protocol.fabrics import Fabric, consumer_fabrics, described, ids
from memtrade_protocol.models import LeaseCreate, Weights
from memtrade_protocol.models.common import MAX_SLABS, MAX_TERM_SECONDS
from memtrade_protocol.settings import Settings, describe

DEFAULT_DURATION = "10m"
DEFAULT_TIMEOUT_SECONDS = 1.0
MAX_TIMEOUT_SECONDS = 86_400.0
DEFAULT_REVIEW_SECONDS = 60.0
MIN_REVIEW_SECONDS = 0.05
# A renewal that the budget refuses has half a term left, in which the lease must shrink.
MIN_REVIEWS_PER_TERM = 4
REVIEWS_PER_HALF_LIFE = 10
# Less is most likely a number whose unit was forgotten.
MIN_LOCAL_BYTES = 4 * units.KIB

Size = str | int
Duration = str | float | timedelta
Protection = Literal["encrypt", "integrity", "none"]
Policy = Literal["adaptive", "lru", "lfu", "fifo"]
Transport = Literal["auto", "tcp", "rdma", "cxl"]


class PlacementOptions(TypedDict, total=False):
    """Where a lease may be placed and at what price. None is the same as leaving one out."""

    zone: str | None
    min_size: Size | None
    spread: int | None
    max_price: str | float | None
    max_latency: Duration | None
    bandwidth: str | int | None
    weights: Mapping[str, float] | Weights | None
    risk: str | float | None
    queue: Duration | None


class LeaseOptions(PlacementOptions, total=False):
    name: str | None
    transport: Transport | None


class CacheOptions(LeaseOptions, total=False):
    protection: Protection | None
    timeout: Duration | None
    policy: Policy | None
    local: Size | None
    budget: Money | None
    value_per_hit: Money | None
    max_size: Size | None
    review_interval: Duration | None


@dataclass(frozen=True)
class CachePlan:
    """All that is needed to open a cache, here or in a forked child."""

    request: LeaseCreate
    fabrics: tuple[Fabric, ...]
    protection: Protection
    policy: Policy
    local_bytes: int
    timeout_seconds: float
    is_auto: bool
    goal: Goal
    review_seconds: float

    @property
    def request_json(self) -> str:
        """For the core, which needs the fabrics' devices as well as their ids."""
        request = self.request.model_dump(mode="json", exclude_none=True)
        return json.dumps(request | {"fabrics": described(self.fabrics)})

    @property
    def half_life_seconds(self) -> float:
        return self.review_seconds * REVIEWS_PER_HALF_LIFE


def plan_cache(
    size: Size, duration: Duration, options: CacheOptions, default_zone: str | None
) -> CachePlan:
    _refuse_unknown(options, CacheOptions.__annotations__)
    protection, timeout = options.get("protection"), options.get("timeout")
    if protection not in (None, *get_args(Protection)):
        raise InvalidInput(f"protection is encrypt, integrity or none, not {protection!r}")
    if (policy := options.get("policy")) not in (None, *get_args(Policy)):
        raise InvalidInput(f"policy is adaptive, lru, lfu or fifo, not {policy!r}")
    for_lease = {name: value for name, value in options.items() if name in _FIELD_BY_OPTION}
    if is_auto := isinstance(size, str) and size.strip().lower() == "auto":
        request, goal = _plan_auto(duration, options, for_lease, default_zone)
    else:
        for name in ("budget", "max_size"):
            if options.get(name) is not None:
                raise InvalidInput(f'{name} does not limit a fixed size; ask for the size "auto"')
        request = lease_request(size, duration, for_lease, default_zone)
        goal = _first_goal(request, request.spread)
        goal = amended(goal, None, options.get("value_per_hit"))
    fabrics = fabrics_for(request)
    return CachePlan(
        request=request.model_copy(update={"fabrics": ids(fabrics)}),
        fabrics=fabrics,
        is_auto=is_auto,
        goal=goal,
        review_seconds=_review_seconds(options.get("review_interval"), request, is_auto),
        protection=protection or "encrypt",
        policy=policy or "adaptive",
        local_bytes=_parse("local", _parse_local, options.get("local") or 0),
        timeout_seconds=DEFAULT_TIMEOUT_SECONDS if timeout is None else parse_timeout(timeout),
    )


def _plan_auto(
    duration: Duration, options: CacheOptions, for_lease: Mapping[str, Any], zone: str | None
) -> tuple[LeaseCreate, Goal]:
    """An auto cache starts at its smallest size."""
    budget, value_per_hit = options.get("budget"), options.get("value_per_hit")
    if budget is None and value_per_hit is None:
        raise InvalidInput(
            'an auto cache needs a budget or the worth of a hit, such as budget="$0.05/h" or '
            'value_per_hit="$0.10/million"'
        )
    max_slabs = MAX_SLABS
    if (max_size := options.get("max_size")) is not None:
        max_slabs = _parse("max_size", units.parse_size, max_size) // units.SLAB_BYTES
    largest = lease_request(MAX_SLABS * units.SLAB_BYTES, duration, for_lease, zone)
    min_slabs = max(largest.min_slabs or 1, largest.spread)
    if max_slabs < min_slabs:
        least = units.format_size(min_slabs * units.SLAB_BYTES)
        raise InvalidInput(f"max_size is below the {least} that min_size and spread need; raise it")
    goal = dataclasses.replace(_first_goal(largest, min_slabs), max_slabs=min(max_slabs, MAX_SLABS))
    goal = amended(goal, budget, value_per_hit)
    start = {
        "slabs": min_slabs,
        "min_slabs": min_slabs,
        "max_price_nanousd_per_gib_hour": price_cap(goal, min_slabs),
    }
    return largest.model_copy(update=start), goal


def _first_goal(request: LeaseCreate, min_slabs: int) -> Goal:
    cap = request.max_price_nanousd_per_gib_hour
    return Goal(min_slabs=min_slabs, max_price_nanousd_per_gib_hour=cap)


def amended(goal: Goal, budget: Money | None, value_per_hit: Money | None) -> Goal:
    """The same goal, with whichever of the two is given."""
    if budget is not None:
        nanousd_per_hour = _parse("budget", parse_budget, budget)
        goal = dataclasses.replace(goal, budget_nanousd_per_hour=nanousd_per_hour)
    if value_per_hit is not None:
        nanousd = _parse("value_per_hit", parse_value_per_hit, value_per_hit)
        goal = dataclasses.replace(goal, value_nanousd_per_hit=nanousd)
    return goal


def _review_seconds(interval: Duration | None, request: LeaseCreate, is_auto: bool) -> float:
    longest = request.duration_seconds / MIN_REVIEWS_PER_TERM if is_auto else MAX_TERM_SECONDS
    if interval is None:
        return min(DEFAULT_REVIEW_SECONDS, longest)
    seconds: float = _parse("review_interval", units.parse_duration, interval)
    if not MIN_REVIEW_SECONDS <= seconds <= longest:
        remedy = ", a quarter of the duration; change either" if is_auto else ""
        raise InvalidInput(
            f"review_interval is {interval!r}, and must be from {MIN_REVIEW_SECONDS}s to "
            f"{units.format_duration(longest)}{remedy}"
        )
    return seconds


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


def fabrics_for(request: LeaseCreate, config: Path | None = None) -> tuple[Fabric, ...]:
    """Those of this machine that the lease may use."""
    return consumer_fabrics(Settings.load(config).fabrics, request.tier)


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


def _parse_local(size: Size) -> int:
    size_bytes = units.parse_size(size)
    if 0 < size_bytes < MIN_LOCAL_BYTES:
        raise InvalidInput(f'{size!r} is too small to hold values; give a size such as "64MiB"')
    if size_bytes > MAX_SLABS * units.SLAB_BYTES:
        raise InvalidInput(f"{size!r} is more than the largest lease")
    return size_bytes


def _parse_tier(transport: str) -> str | None:
    if transport not in get_args(Transport):
        raise InvalidInput(f"{transport!r} is not a transport; use auto, tcp, rdma or cxl")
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
