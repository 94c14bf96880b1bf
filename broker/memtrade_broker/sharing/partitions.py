"""Which store serves each partition of a shared lease, as immutable values. No I/O.

A partition goes round: vacant, opening (a store has been told), serving (its producer has
acknowledged, so workers are told), closing (the store has been told to stop), and vacant again.
Only a vacant one is handed out, so two stores never serve it at once. Closing raises its
generation, so what an earlier store kept is never read again, even if the partition returns there.
"""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from memtrade_protocol.partitions import PARTITIONS, partition_prefix

Stage = Literal["vacant", "opening", "serving", "closing"]


class Slot(NamedTuple):
    generation: int = 0
    stage: Stage = "vacant"
    grant_id: str = ""
    version: int = 0
    """Of the assignments that first told the grant's producer to open or to close it."""

    @property
    def is_assigned(self) -> bool:
        return self.stage in ("opening", "serving")


class Holder(NamedTuple):
    """What must be remembered of a grant, even once it has ended."""

    producer_id: str
    stops_by_us: int
    """By the latest expiry that it was ever told, which a shorter renewal does not take back."""


class Store(NamedTuple):
    """A live grant."""

    grant_id: str
    producer_id: str
    slabs: int
    """Those under notice are left out."""
    is_up: bool


class Versions(NamedTuple):
    """Of one producer's assignments."""

    acknowledged: int
    upcoming: int
    """The first that will show a change made now."""


@dataclass(frozen=True)
class PartitionMap:
    slots: tuple[Slot, ...] = (Slot(),) * PARTITIONS
    holders: Mapping[str, Holder] = field(default_factory=dict)

    def prefixes(self, grant_id: str) -> list[str]:
        """The keys that a store is told to allow."""
        return [
            partition_prefix(number, slot.generation)
            for number, slot in enumerate(self.slots)
            if slot.is_assigned and slot.grant_id == grant_id
        ]

    def routes(self) -> list[tuple[str | None, int]]:
        """The grant and the generation that workers are told, by partition."""
        return [
            (slot.grant_id if slot.stage == "serving" else None, slot.generation)
            for slot in self.slots
        ]

    def awaited_versions(self) -> set[tuple[str, int]]:
        """The producers and versions whose acknowledgement would let a partition go on."""
        return {
            (self.holders[slot.grant_id].producer_id, slot.version)
            for slot in self.slots
            if slot.stage in ("opening", "closing")
        }

    def due_us(self) -> int | None:
        """When a partition next comes free without any acknowledgement."""
        closing = {slot.grant_id for slot in self.slots if slot.stage == "closing"}
        return min((self.holders[grant_id].stops_by_us for grant_id in closing), default=None)


def advance(
    before: PartitionMap,
    stores: Sequence[Store],
    versions: Mapping[str, Versions],
    now_us: int,
    stops_by_us: int,
) -> PartitionMap:
    """Go as far toward a spread in proportion to the stores' slabs as is safe now.

    `versions` covers the producers of the stores and of the map's holders. `stops_by_us` is when a
    store that hears of the present term, and of nothing after it, is certain to have stopped.
    """
    # A store that goes on being renewed has not expired, whatever it was told to close meanwhile.
    holders = dict(before.holders)
    for store in stores:
        earlier_us = holders[store.grant_id].stops_by_us if store.grant_id in holders else 0
        holders[store.grant_id] = Holder(store.producer_id, max(earlier_us, stops_by_us))
    by_grant = {grant_id: versions[holder.producer_id] for grant_id, holder in holders.items()}
    live = {store.grant_id for store in stores}

    slots = list(before.slots)
    for number, slot in enumerate(slots):
        if slot.is_assigned and slot.grant_id not in live:
            slots[number] = _closed(slot, by_grant)
    lacking = _lacking(slots, stores)
    for number in _surplus(slots, stores, lacking):
        slots[number] = _closed(slots[number], by_grant)

    for number, slot in enumerate(slots):
        if slot.stage not in ("opening", "closing"):
            continue
        is_acknowledged = by_grant[slot.grant_id].acknowledged >= slot.version
        if slot.stage == "opening" and is_acknowledged:
            slots[number] = slot._replace(stage="serving")
        elif slot.stage == "closing" and (
            is_acknowledged or now_us >= holders[slot.grant_id].stops_by_us
        ):
            slots[number] = Slot(slot.generation)

    vacant = (number for number, slot in enumerate(slots) if slot.stage == "vacant")
    takers = (it.grant_id for it in stores if it.is_up for _ in range(lacking[it.grant_id]))
    for number, grant_id in zip(vacant, takers, strict=False):
        version = by_grant[grant_id].upcoming
        slots[number] = Slot(slots[number].generation, "opening", grant_id, version)

    needed = live | {slot.grant_id for slot in slots}
    return PartitionMap(tuple(slots), {name: it for name, it in holders.items() if name in needed})


def _closed(slot: Slot, by_grant: Mapping[str, Versions]) -> Slot:
    return Slot(slot.generation + 1, "closing", slot.grant_id, by_grant[slot.grant_id].upcoming)


def _lacking(slots: Sequence[Slot], stores: Sequence[Store]) -> dict[str, int]:
    """Each store's share less what it has. Shares are rounded up where that saves a move."""
    total_slabs = sum(store.slabs for store in stores)
    if not total_slabs:
        return {store.grant_id: 0 for store in stores}
    held = Counter(slot.grant_id for slot in slots if slot.is_assigned)
    exact = {it.grant_id: divmod(len(slots) * it.slabs, total_slabs) for it in stores}
    lacking = {name: share - held[name] for name, (share, _) in exact.items()}
    inexact = [name for name, (_, rest) in exact.items() if rest]
    inexact.sort(key=lambda name: (lacking[name] >= 0, -exact[name][1], name))
    for name in inexact[: len(slots) - sum(share for share, _ in exact.values())]:
        lacking[name] += 1
    return lacking


def _surplus(
    slots: Sequence[Slot], stores: Sequence[Store], lacking: Mapping[str, int]
) -> list[int]:
    """The partitions to take from live stores: only as many as stores that are up can take over."""
    wanted = sum(max(lacking[store.grant_id], 0) for store in stores if store.is_up)
    wanted -= sum(not slot.is_assigned for slot in slots)
    spare = {grant_id: -count for grant_id, count in lacking.items()}
    # Those that are not served yet hold nothing, and those that moved most probably hold least.
    emptiest_first = sorted(
        (number for number, slot in enumerate(slots) if slot.is_assigned),
        key=lambda number: (slots[number].stage == "serving", -slots[number].generation),
    )
    chosen: list[int] = []
    for number in emptiest_first:
        if len(chosen) < wanted and spare[slots[number].grant_id] > 0:
            spare[slots[number].grant_id] -= 1
            chosen.append(number)
    return chosen
