"""Which tier a fabric gives, who may be matched on it, and which one a grant gets. No I/O."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from memtrade_protocol.models.common import Tier

SPEEDS: dict[Tier, int] = {"tcp": 0, "rdma": 1, "cxl": 2}
KINDS = ("host", "dax", "ivshmem", "rdma")
# Whoever maps such a device can reach all of it, so it cannot keep tenants apart.
_DEVICES = ("dax:", "ivshmem:")


class Way(NamedTuple):
    """One way to a producer's slabs."""

    fabric: str | None
    """None for TCP alone."""
    slabs: int
    """How many more can be sold this way."""


def tier_of(fabric: str | None) -> Tier:
    if fabric is None:
        return "tcp"
    return "rdma" if fabric.startswith("rdma:") else "cxl"


def speed_of(fabric: str | None) -> int:
    return SPEEDS[tier_of(fabric)]


def is_device(fabric: str) -> bool:
    return fabric.startswith(_DEVICES)


def scope_of(fabric: str, account_id: str) -> str:
    """Two machines are matched on a fabric only if this is the same for both."""
    return account_id if is_device(fabric) else ""


def usable(fabrics: Sequence[str], named: Tier | None, factors: Mapping[Tier, float]) -> list[str]:
    """The fabrics of the named tier or, with none named, those that cost no more than TCP."""
    if named:
        return [fabric for fabric in fabrics if tier_of(fabric) == named]
    return [it for it in fabrics if factors.get(tier_of(it), 1) <= factors.get("tcp", 1)]


def fastest(ways: Sequence[Way], wanted_slabs: int) -> Way:
    """Of those with any room. A tie goes to the first."""
    return max(ways, key=lambda w: (w.slabs > 0, speed_of(w.fabric), min(w.slabs, wanted_slabs)))


def roomiest(ways: Sequence[Way], wanted_slabs: int) -> Way:
    return max(ways, key=lambda way: (min(way.slabs, wanted_slabs), speed_of(way.fabric)))
