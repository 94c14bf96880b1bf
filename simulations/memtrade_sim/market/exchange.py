"""The broker's placement, reputation and billing rules, in memory and a step at a time."""

import heapq
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from memtrade_broker.clock import SECOND_US
from memtrade_broker.leases.placement import Demand, Offer, cost, place
from memtrade_broker.ledger.meter import commission_nanousd, cost_nanousd
from memtrade_broker.producers.reputation import TrackRecord
from memtrade_sim.memory_trace import STEP_SECONDS

STEP_US = STEP_SECONDS * SECOND_US
# Traces say nothing of networks or processors, so every producer is given the same.
BANDWIDTH_BYTES_PER_SECOND = 1_250_000_000
CPU_IDLE = 0.5


@dataclass(slots=True, eq=False)
class Grant:
    consumer: int
    producer: int
    slabs: int
    start_step: int
    price_nanousd_per_gib_hour: int
    held_nanousd: int
    revoked_slab_steps: int = 0
    delivered_slab_steps: int = 0


@dataclass
class Books:
    consumers_nanousd: int = 0
    held_nanousd: int = 0
    producers_nanousd: int = 0
    commission_nanousd: int = 0


class Exchange:
    def __init__(self, producers: int, consumers: int, term_steps: int, commission_ppm: int):
        self.term_steps = term_steps
        self.commission_ppm = commission_ppm
        self.lent_slabs = [0] * producers
        self.leased_slabs = [0] * consumers
        self.sold_slabs = 0
        self.revoked_slabs = 0
        self.books = Books()
        self._records = [TrackRecord()] * producers
        # Dictionaries serve as ordered sets, so that the newest grant is the last.
        self._grants: list[dict[Grant, None]] = [{} for _ in range(producers)]
        self._expiring: defaultdict[int, list[Grant]] = defaultdict(list)
        self._offers: list[tuple[float, int, Offer]] = []

    def open_offers(self, step: int, sellable: Sequence[int], lendable: Sequence[int]) -> None:
        self._offers = []
        for producer, slabs in enumerate(sellable):
            if slabs > self.lent_slabs[producer]:
                offer = Offer(
                    str(producer),
                    free_slabs=slabs - self.lent_slabs[producer],
                    availability=min(slabs / max(lendable[producer], 1), 1),
                    spare_bandwidth_bytes_per_second=BANDWIDTH_BYTES_PER_SECOND,
                    cpu_idle=CPU_IDLE,
                    reputation=self._records[producer].reputation(step * STEP_US),
                )
                self._offers.append((cost(offer), producer, offer))
        heapq.heapify(self._offers)

    def lease(self, step: int, consumer: int, slabs: int, price_nanousd_per_gib_hour: int) -> int:
        """Place as many of the slabs as possible, and say how many that was."""
        # The heap stands in for the broker's index of producers by cost.
        candidates: list[Offer] = []
        room = 0
        while self._offers and room < slabs:
            candidates.append(heapq.heappop(self._offers)[2])
            room += candidates[-1].free_slabs
        if not candidates:
            return 0
        placed = place(Demand(slabs, min_slabs=1), candidates).slabs_by_producer
        for offer in candidates:
            producer, taken = int(offer.producer_id), placed.get(offer.producer_id, 0)
            if taken:
                self._grant(step, consumer, producer, taken, price_nanousd_per_gib_hour)
            if taken < offer.free_slabs:
                rest = offer._replace(free_slabs=offer.free_slabs - taken)
                heapq.heappush(self._offers, (cost(rest), producer, rest))
        return sum(placed.values())

    def take_back(self, step: int, producer: int, slabs: int) -> None:
        """The owner needs memory, and takes it from the newest grants."""
        for grant in reversed(self._grants[producer]):
            taken = min(slabs, grant.slabs)
            self._stop(grant, taken, step)
            grant.revoked_slab_steps += taken * (grant.start_step + self.term_steps - step)
            self.revoked_slabs += taken
            slabs -= taken
            if not slabs:
                return

    def expire(self, step: int) -> None:
        for grant in self._expiring.pop(step, []):
            self._settle(grant, step)

    def close(self, step: int) -> None:
        """End every grant now, as a release would."""
        for grants in self._expiring.values():
            for grant in grants:
                self._settle(grant, step)
        self._expiring.clear()
        assert not any(self.lent_slabs)
        assert not any(self.leased_slabs)
        assert self.books.held_nanousd == 0 == sum(vars(self.books).values())

    def _grant(self, step: int, consumer: int, producer: int, slabs: int, price: int) -> None:
        held_nanousd = cost_nanousd(slabs, self.term_steps * STEP_US, price)
        grant = Grant(consumer, producer, slabs, step, price, held_nanousd)
        self._grants[producer][grant] = None
        self._expiring[step + self.term_steps].append(grant)
        self.lent_slabs[producer] += slabs
        self.leased_slabs[consumer] += slabs
        self.sold_slabs += slabs
        self.books.consumers_nanousd -= held_nanousd
        self.books.held_nanousd += held_nanousd

    def _stop(self, grant: Grant, slabs: int, step: int) -> None:
        grant.slabs -= slabs
        grant.delivered_slab_steps += slabs * (step - grant.start_step)
        self.lent_slabs[grant.producer] -= slabs
        self.leased_slabs[grant.consumer] -= slabs

    def _settle(self, grant: Grant, step: int) -> None:
        self._stop(grant, grant.slabs, step)
        del self._grants[grant.producer][grant]
        paid = cost_nanousd(grant.delivered_slab_steps, STEP_US, grant.price_nanousd_per_gib_hour)
        assert paid <= grant.held_nanousd
        commission = commission_nanousd(0, paid, self.commission_ppm)
        self.books.held_nanousd -= grant.held_nanousd
        self.books.consumers_nanousd += grant.held_nanousd - paid
        self.books.producers_nanousd += paid - commission
        self.books.commission_nanousd += commission
        self._records[grant.producer] = self._records[grant.producer].add(
            step * STEP_US,
            kept_slab_seconds=grant.delivered_slab_steps * STEP_SECONDS,
            revoked_slab_seconds=grant.revoked_slab_steps * STEP_SECONDS,
        )
