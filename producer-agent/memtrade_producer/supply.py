"""How many slabs this machine can lend: a pure function of a snapshot and the last answer."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from memtrade_producer.kernel import Level, Pool
from memtrade_protocol.units import MIB, SLAB_BYTES, slabs_for

MIN_DEFAULT_HEADROOM_BYTES = 256 * MIB
MAX_LENDABLE_SLABS = 1 << 20
# A slab is offered only with this much to spare beyond it, so that jitter revokes nothing.
RISE_MARGIN_BYTES = SLAB_BYTES // 2
# After a fall, supply stays down this long: an owner who has just grown may well grow again.
HOLD_SECONDS = 15.0
REFAULT_WINDOW_SECONDS = 1.0
REFAULT_LIMIT_BYTES_PER_SECOND = 8 * MIB


@dataclass(frozen=True)
class Policy:
    lend_bytes: int | None = None
    headroom_bytes: int | None = None

    def headroom_for(self, capacity_bytes: int) -> int:
        return self.headroom_bytes or max(capacity_bytes // 10, MIN_DEFAULT_HEADROOM_BYTES)


@dataclass(frozen=True)
class Snapshot:
    at_seconds: float
    levels: Mapping[Pool, Level]
    resident_bytes: int = 0
    """What our slabs occupy. The kernel counts it as used, but it is part of what we lend."""
    withheld_bytes: Mapping[Pool, int] = field(default_factory=dict)
    """Harvested, so the kernel counts it as spare, but not yet cold or wanted back."""

    @property
    def capacity_bytes(self) -> int:
        return min(level.capacity_bytes for level in self.levels.values())

    @property
    def idle_bytes(self) -> int:
        """What the owner is not using. It does not change as consumers fill their slabs."""
        spare_bytes = min(
            level.spare_bytes - self.withheld_bytes.get(pool, 0)
            for pool, level in self.levels.items()
        )
        return min(max(spare_bytes + self.resident_bytes, 0), self.capacity_bytes)


@dataclass(frozen=True)
class Supply:
    slabs: int = 0
    """All that can be lent, leased or not."""
    held_until_seconds: float = float("-inf")
    window_start: Snapshot | None = field(default=None, repr=False)
    """What refaults are counted from."""

    def lowered(self, slabs: int, now_seconds: float) -> "Supply":
        slabs = max(min(slabs, self.slabs), 0)
        return replace(self, slabs=slabs, held_until_seconds=now_seconds + HOLD_SECONDS)


def next_supply(supply: Supply, snapshot: Snapshot, policy: Policy) -> Supply:
    """Falls at once, and rises only with a margin and some time after the last fall."""
    now_seconds = snapshot.at_seconds
    headroom_bytes = policy.headroom_for(snapshot.capacity_bytes)
    start = supply.window_start
    wanted_bytes = 0
    if start is None or now_seconds - start.at_seconds >= REFAULT_WINDOW_SECONDS:
        wanted_bytes = _wanted_bytes(start, snapshot, headroom_bytes) if start else 0
        supply = replace(supply, window_start=snapshot)

    def slabs_leaving(margin_bytes: int) -> int:
        room_bytes = snapshot.idle_bytes - headroom_bytes - margin_bytes
        if policy.lend_bytes is not None:
            room_bytes = min(room_bytes, policy.lend_bytes)
        return min(max(room_bytes // SLAB_BYTES, 0), MAX_LENDABLE_SLABS)

    kept_slabs = min(slabs_leaving(0), supply.slabs - slabs_for(wanted_bytes))
    if kept_slabs < supply.slabs:
        return supply.lowered(kept_slabs, now_seconds)
    if now_seconds >= supply.held_until_seconds:
        return replace(supply, slabs=max(supply.slabs, slabs_leaving(RISE_MARGIN_BYTES)))
    return supply


def _wanted_bytes(start: Snapshot, end: Snapshot, headroom_bytes: int) -> int:
    """What the owner had to read back because memory was full, if that is more than a trickle."""
    trickle_bytes = REFAULT_LIMIT_BYTES_PER_SECOND * (end.at_seconds - start.at_seconds)
    wanted_bytes = 0
    for pool, level in end.levels.items():
        # With memory unused, a refault is of a page evicted long ago, or under some other limit.
        is_full = level.unused_bytes < max(headroom_bytes, level.capacity_bytes // 20)
        refaulted_bytes = level.refaulted_bytes - start.levels.get(pool, level).refaulted_bytes
        if is_full and refaulted_bytes > trickle_bytes:
            wanted_bytes = max(wanted_bytes, refaulted_bytes)
    return wanted_bytes
