"""Which producers hold each stripe of a durable lease, by Hydra's CodingSets. No I/O.

A stripe is lost when more of its producers fail together than it has parity. Stripes placed
anywhere soon make almost every such set of producers fatal to some stripe. Keeping each within one
of a few disjoint groups makes few sets fatal, and a group's spare members even out the load.
"""

import heapq
from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain, islice
from typing import NamedTuple

from memtrade_broker.leases.placement import Constraint, Demand, Offer, Placement, cost, screen

SPARE_MEMBERS = 2
# A search starts with this many of the best producers, each of which brings its whole group.
FIRST_STRIPE_WIDTH = 6


class Seat(NamedTuple):
    """A producer's place in its zone. It keeps it while it serves, so its groups never change."""

    zone: str
    number: int


class Stripe(NamedTuple):
    """The producers of one stripe's slabs."""

    standing: tuple[str, ...] = ()
    leaving: tuple[str, ...] = ()
    """Under notice."""

    @property
    def producers(self) -> tuple[str, ...]:
        return self.standing + self.leaving


@dataclass(frozen=True)
class Layout:
    width: int
    stripes: Sequence[Stripe]
    """By number, with an empty one for each that is yet to be placed."""
    spare_members: int = SPARE_MEMBERS

    @property
    def group_size(self) -> int:
        return self.width + self.spare_members

    def group_of(self, seat: Seat) -> Seat:
        """A group is known by its first seat."""
        return Seat(seat.zone, seat.number - seat.number % self.group_size)

    def wants(self, most_slabs: int) -> tuple[list[int], list[int]]:
        """The stripe of each slab to replace, the weakest first, and the stripes to place whole."""
        gaps = sorted(
            (place, place + len(stripe.leaving), number)
            for number, stripe in enumerate(self.stripes)
            if stripe.producers
            for place in range(len(stripe.standing), self.width)
        )[:most_slabs]
        empty = [number for number, stripe in enumerate(self.stripes) if not stripe.producers]
        return [number for *_, number in gaps], empty[: (most_slabs - len(gaps)) // self.width]


@dataclass(frozen=True)
class StripePlacement(Placement):
    is_complete: bool = False
    """More offers would place no more."""
    straddling_stripes: int = 0
    """New stripes that no one group had room for."""


def place_stripes(
    demand: Demand, layout: Layout, offers: Iterable[Offer], seats: Mapping[str, Seat]
) -> StripePlacement:
    """Replace what the stripes lack, then add whole ones, as far as the offers allow."""
    offers = list(offers)
    rooms_by_test = screen(demand, offers)
    usable = rooms_by_test["bandwidth"]
    costs = {o.producer_id: cost(o, demand.weights) for o in offers if o.producer_id in usable}
    groups = {name: layout.group_of(seat) for name, seat in seats.items()}
    gaps, empty = layout.wants(demand.slabs)

    def attempt(rooms: Mapping[str, int]) -> _Attempt:
        filled = _Attempt(layout, rooms, costs, groups)
        filled.replace(gaps)
        filled.add(empty)
        return filled

    found = attempt(usable)
    constraint: Constraint | None = None
    if found.slabs < demand.min_slabs:
        constraint = "capacity"
        if sum(rooms_by_test["capacity"].values()) >= demand.min_slabs:
            tests = rooms_by_test.items()
            short = (test for test, rooms in tests if attempt(rooms).slabs < demand.min_slabs)
            constraint = next(short, "bandwidth")
            # There is room enough in all, but on too few producers.
            constraint = "durability" if constraint == "capacity" else constraint
    taken = {name: len(numbers) for name, numbers in found.taken.items()}
    return StripePlacement(
        taken,
        sum(costs[name] * slabs for name, slabs in taken.items()) / max(found.slabs, 1),
        constraint,
        stripes_by_producer=dict(found.taken),
        is_complete=found.slabs == len(gaps) + len(empty) * layout.width,
        straddling_stripes=found.straddling_stripes,
    )


def whole_stripes(rooms: Collection[int], width: int, most: int) -> int:
    """How many fit at best. A producer is of use for at most one slab of each."""

    def is_too_many(count: int) -> bool:
        return sum(min(room, count) for room in rooms) < count * width

    return bisect_left(range(1, most + 1), True, key=is_too_many)


class _Attempt:
    """Hands out the producers' room. The least loaded is the one with the most of it left."""

    def __init__(
        self,
        layout: Layout,
        rooms: Mapping[str, int],
        costs: Mapping[str, float],
        groups: Mapping[str, Seat],
    ) -> None:
        self._layout = layout
        self._costs = {name: costs.get(name, 1) for name in rooms}
        self._groups = groups
        self._rooms = Counter(rooms)
        self._own = {name for stripe in layout.stripes for name in stripe.producers}
        self._members: defaultdict[Seat, list[str]] = defaultdict(list)
        for name in rooms.keys() & groups.keys():
            self._members[groups[name]].append(name)
        self.taken: defaultdict[str, list[int]] = defaultdict(list)
        self.slabs = self.straddling_stripes = 0

    def replace(self, gaps: Sequence[int]) -> None:
        """Every stripe has its turn in its own group before any takes room in another."""
        holders = {number: set(self._layout.stripes[number].producers) for number in set(gaps)}
        homeless = []
        for number in gaps:
            members = (n for n in self._home(number) if self._rooms[n] and n not in holders[number])
            if name := min(members, key=self._by_load, default=None):
                self._take(name, number)
                holders[number].add(name)
            else:
                homeless.append(number)
        # In a fixed order, so that the lease comes to depend on as few outsiders as it can.
        outsiders = sorted(+self._rooms, key=lambda n: (n not in self._own, self._costs[n], n))
        stranded = []
        for number in homeless:
            if name := next((n for n in outsiders if n not in holders[number]), None):
                self._take(name, number)
                holders[number].add(name)
                if not self._rooms[name]:
                    outsiders.remove(name)
            else:
                stranded.append(number)
        if stranded:
            for name in outsiders:
                self._make_way(name, stranded, holders)

    def _make_way(self, roomy: str, stranded: list[int], holders: Mapping[int, set[str]]) -> None:
        """`roomy` is in every stranded stripe. It takes over other slabs, to free their room."""
        for name, numbers in list(self.taken.items()):
            movable = (at for at, number in enumerate(numbers) if roomy not in holders[number])
            needy = (number for number in stranded[:] if name not in holders[number])
            for at, number in zip(movable, needy, strict=False):
                if not self._rooms[roomy]:
                    return
                moved, numbers[at] = numbers[at], number
                self._take(roomy, moved)
                holders[moved] ^= {name, roomy}
                holders[number].add(name)
                stranded.remove(number)

    def add(self, numbers: Sequence[int]) -> None:
        """Place as many as fit at all, and as many of those within a group as that allows."""
        width = self._layout.width
        count = whole_stripes(self._rooms.values(), width, len(numbers))
        grouped = list(islice(self._within_groups(), count))

        def strands_room(kept: int) -> bool:
            rooms = self._rooms - Counter(chain.from_iterable(grouped[:kept]))
            return whole_stripes(rooms.values(), width, count - kept) < count - kept

        if len(grouped) < count:
            del grouped[bisect_left(range(1, len(grouped) + 1), True, key=strands_room) :]
        self._take_whole(numbers, grouped)
        rest = list(islice(self._least_loaded(self._rooms), count - len(grouped)))
        self._take_whole(numbers[len(grouped) :], rest)
        self.straddling_stripes = len(rest)

    def _within_groups(self) -> Iterator[list[str]]:
        """Fill the lease's own groups and then the cheapest: each further group adds risk."""
        own = {self._groups.get(name) for name in self._own}

        def rank(group: Seat) -> tuple[bool, float, Seat]:
            first = sorted(self._members[group], key=self._by_load)[: self._layout.width]
            return group not in own, sum(self._costs[name] for name in first), group

        for group in sorted(self._members, key=rank):
            yield from self._least_loaded(self._members[group])

    def _least_loaded(self, names: Iterable[str]) -> Iterator[list[str]]:
        """The producers of one stripe after another, until they are full. Takes nothing."""
        heap = [self._by_load(name) for name in names if self._rooms[name]]
        heapq.heapify(heap)
        while len(heap) >= self._layout.width:
            chosen = [heapq.heappop(heap) for _ in range(self._layout.width)]
            yield [name for _, _, name in chosen]
            for load, its_cost, name in chosen:
                if load < -1:
                    heapq.heappush(heap, (load + 1, its_cost, name))

    def _home(self, number: int) -> list[str]:
        """The members of the group that holds the most of a stripe."""
        producers = self._layout.stripes[number].producers
        counts = Counter(self._groups[name] for name in producers if name in self._groups)
        most = max(counts.values(), default=0)
        homes = (group for group, count in counts.items() if count == most)
        return [name for group in homes for name in self._members.get(group, ())]

    def _by_load(self, name: str) -> tuple[int, float, str]:
        return -self._rooms[name], self._costs[name], name

    def _take_whole(self, numbers: Sequence[int], stripes: Iterable[list[str]]) -> None:
        for number, names in zip(numbers, stripes, strict=False):
            for name in names:
                self._take(name, number)

    def _take(self, name: str, number: int) -> None:
        self._rooms[name] -= 1
        self._own.add(name)
        self.taken[name].append(number)
        self.slabs += 1
