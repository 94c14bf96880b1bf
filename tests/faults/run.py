"""Plays a schedule on a market, and reports what struck and what was checked."""

import random
import traceback
from collections import Counter
from contextlib import ExitStack, contextmanager

from tests.faults.boards import Tally
from tests.faults.checker import BYTES, DATA_PATH, OWNER, PROGRESS
from tests.faults.cluster import BROKERS
from tests.faults.faults import Faults
from tests.faults.schedule import DECK, Round, decks

ATTEMPTS = 4
REST_SECONDS = 1.5


class Run:
    def __init__(self, checker):
        self.checker = checker
        self.faults = Faults(checker.cluster, checker)
        self.struck = Counter()
        self.rounds = 0

    def follow(self, seed, minutes, rounds):
        for number, deck in enumerate(decks(seed)):
            for round_ in deck:
                is_late = number > 0 and self.checker.seconds > minutes * 60
                if self.rounds == rounds or (rounds is None and is_late):
                    return
                self.rounds += 1
                try:
                    self.play(round_)
                except Exception:  # One round is not worth the rest of a long run.
                    self.checker.expect(PROGRESS, False, traceback.format_exc())

    def play(self, round_):
        checker = self.checker
        if round_.is_outage:
            for _ in range(ATTEMPTS):
                if checker.check_outage(self.strike(round_)):
                    break
        else:
            with self.strike(round_):
                checker.wait(lambda: False, round_.seconds)
        # Rounds would otherwise pile up until there is no data left to get wrong.
        checker.wait(lambda: False, REST_SECONDS + max(round_.seconds - 3, 0) / 2)
        if checker.wait(lambda: all(map(checker.cluster.is_ready, BROKERS)), 30):
            checker.deliveries.is_broker_in_doubt = False
        checker.check_oom_order()
        checker.check_money()

    @contextmanager
    def strike(self, round_):
        if any(fault.host in (*BROKERS, "database") for fault in round_.faults):
            self.checker.deliveries.is_broker_in_doubt = True
        self.checker.say(f"round {self.rounds}: {' '.join(map(str, round_.faults))}")
        self.faults.prepare()
        with ExitStack() as in_force:
            taken = set()
            # Few producers have a store, so the faults that need one choose first.
            for fault in sorted(round_.faults, key=lambda it: not it.kind.endswith("_store")):
                host = self.faults.aim(fault.kind, fault.host, taken)
                taken.add(host)
                strike = self.faults.apply(fault.kind, host, random.Random(fault.seed))
                if not in_force.enter_context(strike):
                    self.checker.say(f"  {fault} found nothing to hit")
                    continue
                self.struck[fault.kind] += 1
                if host != fault.host:
                    self.checker.say(f"  {fault} hit {host} instead")
            yield
            self.checker.say("  healing")

    def check_coverage(self, seed):
        """Once a whole deck is played, every fault must have hit. One that missed is repeated."""
        checker, deck = self.checker, next(decks(seed))
        if self.rounds < len(deck):
            return
        for fault in (fault for round_ in deck for fault in round_.faults):
            for _ in range(ATTEMPTS):
                if not self.struck[fault.kind] and checker.check_recovery():
                    self.play(Round((fault,), 1))
            checker.expect(PROGRESS, self.struck[fault.kind], f"{fault.kind} never hit anything")
        for promise in (OWNER, DATA_PATH):
            checker.expect(PROGRESS, checker.checks[promise], f"'{promise}' was never checked")

    def report(self):
        checker, cluster = self.checker, self.checker.cluster
        print(f"\n{self.struck.total()} faults in {self.rounds} rounds:")
        print("  " + ", ".join(f"{kind} {self.struck[kind]}" for kind in DECK))
        network = cluster.network
        print(f"  packets: {network.dropped_packets} dropped, {network.delayed_packets} delayed")
        print(f"\n{'':14}" + "".join(f"{name:>15}" for name in Tally.NAMES))
        for name, tally in cluster.tallies.items():
            print(f"{name:14}" + "".join(f"{tally[count]:15}" for count in Tally.NAMES))
            checker.checks[BYTES] += tally["hits"] * (name != "trader")
        print(f"\nslab-seconds: {checker.billed_slab_seconds:.0f} billed", end=", ")
        print(f"at most {checker.deliveries.slab_seconds.total():.0f} allowed\n")
        broken = Counter(promise for promise, _ in checker.violations)
        for promise, count in checker.checks.items():
            print(f"{promise:32}{count:9} checks{broken[promise]:6} violations")
