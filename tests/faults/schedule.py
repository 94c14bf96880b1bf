"""Turns a seed into rounds of faults that overlap. It depends on nothing but the seed."""

import random
from dataclasses import dataclass

from tests.faults.cluster import BROKERS, CONSUMERS, PRODUCERS

ANYWHERE = (*BROKERS, *PRODUCERS, *CONSUMERS)
DATABASE = ("database",)
# Each fault of faults.py, with the hosts that it can strike.
DECK = {
    "kill_broker": BROKERS,
    "kill_agent": PRODUCERS,
    "kill_slabd": PRODUCERS,
    "kill_store": PRODUCERS,
    "kill_consumer": CONSUMERS,
    "pause_broker": BROKERS,
    "pause_agent": PRODUCERS,
    "pause_slabd": PRODUCERS,
    "pause_store": PRODUCERS,
    "pause_consumer": CONSUMERS,
    "pause_database": DATABASE,
    "restart_database": DATABASE,
    "crash_database": DATABASE,
    "isolate": ANYWHERE,
    "partition": ANYWHERE,
    "delay": ANYWHERE,
    "corrupt_slabs": PRODUCERS,
    "corrupt_store": PRODUCERS,
    "roll_back_slabs": PRODUCERS,
    "skew_broker": BROKERS,
    "skew_clock": (*PRODUCERS, *CONSUMERS),
    "fill_disk": ANYWHERE,
    "fill_database_disk": DATABASE,
    "owner_reclaims": PRODUCERS,
    "owner_bursts": PRODUCERS,
}
OUTAGES = ("kill_broker", "pause_broker", "isolate")
# Below and above the heartbeat timeout and, rarely, above a whole term.
SECONDS = (2, 2, 3, 3, 4, 8, 8, 14, 14, 40)
FIRST_DECK_SECONDS = (2, 3)


@dataclass(frozen=True)
class Fault:
    kind: str
    host: str
    seed: int

    def __str__(self):
        return f"{self.kind}({self.host})"


@dataclass(frozen=True)
class Round:
    faults: tuple[Fault, ...]
    seconds: float
    is_outage: bool = False
    """Both brokers are out and nothing else is wrong, so every lease must go on working."""


def decks(seed):
    """Endless lists of rounds. Each has an outage and every fault; the first is brief and dense."""
    generator = random.Random(seed)
    yield _deal(generator, (5,), FIRST_DECK_SECONDS)
    while True:
        yield _deal(generator, (1, 2, 3, 4), SECONDS)


def _deal(generator, sizes, seconds):
    outage = generator.choice(OUTAGES)
    brokers = tuple(Fault(outage, host, generator.getrandbits(32)) for host in BROKERS)
    rounds = [Round(brokers, 0, is_outage=True)]
    kinds = generator.sample(list(DECK), len(DECK))
    while kinds:
        faults, size = [], generator.choice(sizes)
        for kind in kinds[:]:
            free = [host for host in DECK[kind] if host not in {it.host for it in faults}]
            if free and len(faults) < size:
                faults.append(Fault(kind, generator.choice(free), generator.getrandbits(32)))
                kinds.remove(kind)
        # The owner must get memory back while all the others are in force.
        faults.sort(key=lambda fault: fault.kind == "owner_bursts")
        rounds.append(Round(tuple(faults), generator.choice(seconds)))
    return rounds
