"""Checks the four promises, and counts each check. It notes a violation and goes on."""

import time
import traceback
from collections import Counter
from contextlib import closing

from broker.tests.world import audit
from memtrade_broker.market import Market
from memtrade_broker.settings import BrokerSettings
from memtrade_protocol.errors import BrokerUnavailable
from tests.faults import processes
from tests.faults.cluster import (
    BROKERS,
    COMMISSION,
    FUNDS_NANOUSD,
    HEARTBEAT_TIMEOUT_SECONDS,
    LEND_SLABS,
    PRODUCERS,
    SLAB_SECOND_NANOUSD,
    WORKLOADS,
)
from tests.faults.deliveries import Deliveries
from tests.faults.workloads import TERM_SECONDS

OWNER = "the owner comes first"
BYTES = "never a wrong byte"
MONEY = "money adds up"
DATA_PATH = "the broker is off the data path"
PROGRESS = "the market recovers"
LEAKS = "nothing leaks"

POLL_SECONDS = 0.1
# These tell never from late. They count only time in which the checker itself ran.
OWNER_PATIENCE_SECONDS = 10
OUTAGE_PATIENCE_SECONDS = 5
RECOVERY_PATIENCE_SECONDS = 4 * TERM_SECONDS
OUTAGE_SECONDS = HEARTBEAT_TIMEOUT_SECONDS + 1
DATA_WORKLOADS = [name for name in WORKLOADS if name != "trader"]
LEASE_NAMES = {"private-1", "private-2", "shared", "gateway", "region"}


class Checker:
    def __init__(self, cluster):
        self.cluster = cluster
        self.checks = Counter()
        self.violations = []
        self.billed_slab_seconds = 0
        self.deliveries = Deliveries(cluster)
        self._started = time.monotonic()

    def close(self):
        self.deliveries.close()

    @property
    def seconds(self):
        return time.monotonic() - self._started

    def say(self, text):
        print(f"{time.strftime('%T')} {self.seconds:5.0f}s  {text}", flush=True)

    def expect(self, promise, holds, otherwise):
        self.checks[promise] += 1
        if not holds:
            self.violations.append((promise, otherwise))
            self.say(f"VIOLATION of '{promise}': {otherwise}")
        return holds

    def wait(self, condition, patience_seconds):
        for _ in range(round(patience_seconds / POLL_SECONDS)):
            if condition():
                return True
            self.watch()
            time.sleep(POLL_SECONDS)
        return bool(condition())

    def watch(self):
        """Collect what the workloads found, and start again whatever has ended by itself."""
        for name, tally in self.cluster.tallies.items():
            if lines := tally.newly_wrong():
                promise = MONEY if name == "trader" else BYTES
                self.expect(promise, False, f"{name}: {lines[0]} ({len(lines)} in all)")
        for name, service in self.cluster.services.items():
            if service.process and (status := service.process.poll()) is not None:
                last_words = self.cluster.log(name).strip().rpartition("\n")[2]
                # A command may refuse to start without what it needs, if it says so.
                if status == 1 and last_words.startswith("error: ") and name not in PRODUCERS:
                    self.say(f"{name} gave up, and is started again: {last_words}")
                else:
                    self.expect(PROGRESS, False, f"{name} ended with {status}: {last_words}")
                self.cluster.start(name)

    def check_owner(self, producer, patience_seconds=OWNER_PATIENCE_SECONDS):
        """Leave its owner no free memory. Returns whether there was any to give back."""
        slabd, stores = self.cluster.slabd(producer), set(self.cluster.stores(producer))

        def kept():
            return processes.slabs(slabd)[1], len(stores & set(self.cluster.stores(producer)))

        if not any(kept()):
            return False
        machine = self.cluster.machines[producer]
        machine.set_memory(free=0)
        has_returned = self.wait(lambda: not any(kept()), patience_seconds)
        text = "{} kept {} bytes of slabs and {} stores from its owner".format(producer, *kept())
        machine.set_memory(free=machine.total_bytes // 2)
        self.expect(OWNER, has_returned, text)
        return True

    def check_oom_order(self):
        for producer in PRODUCERS:
            slabd = self.cluster.slabd(producer)
            if processes.slabs(slabd)[0]:
                for pid in [slabd, *self.cluster.stores(producer)]:
                    score = processes.oom_score_adjustment(pid)
                    self.expect(OWNER, score in (1000, None), f"{producer} has OOM score {score}")

    def check_money(self):
        query = self.cluster.query
        with closing(Market(BrokerSettings(database=self.cluster.database_url))) as market:
            try:
                audit(market)
                failed_line = None
            except AssertionError as error:
                failed_line = traceback.extract_tb(error.__traceback__)[-1].line
        self.expect(MONEY, failed_line is None, f"the books fail `{failed_line}`")
        ((total,),) = query(
            "SELECT sum(balance_nanousd + held_nanousd) + (SELECT coalesce(sum(amount_nanousd), 0)"
            " FROM ledger WHERE book = 'commission') FROM accounts"
        )
        self.expect(MONEY, total == FUNDS_NANOUSD, f"{FUNDS_NANOUSD} paid in became {total}")
        self.billed_slab_seconds = 0
        for name, sold, earned in query("SELECT name, leased_slabs, earned_nanousd FROM producers"):
            self.expect(
                MONEY, sold <= LEND_SLABS, f"{name} has {LEND_SLABS} slabs; {sold} are sold"
            )
            billed = earned / (1 - COMMISSION) / SLAB_SECOND_NANOUSD
            self.billed_slab_seconds += billed
            held = self.deliveries.slab_seconds[name]
            text = f"{name} was paid for {billed:.0f} slab-seconds, and held at most {held:.0f}"
            self.expect(MONEY, billed <= held, text)

    def _count(self, name, workloads=WORKLOADS):
        return {it: self.cluster.tallies[it][name] for it in workloads}

    def _idle_since(self, sweeps):
        """The sweep that was under way began too early to count."""
        now = self._count("clean_sweeps")
        return [name for name in sweeps if now[name] < sweeps[name] + 2]

    def _whole_leases(self):
        """The seconds left to each workload's lease, if it is served in full with no notice."""
        try:
            leases = list(self.cluster.operator.leases("active"))
        except BrokerUnavailable:
            return {}
        return {
            lease.name: lease.expires_in_seconds
            for lease in leases
            if lease.name in LEASE_NAMES
            and sum(len(grant.slab_ids) for grant in lease.grants) == lease.slabs
            and not any(grant.revocations for grant in lease.grants)
            and all(partition.grant_id for partition in lease.partitions)
        }

    def check_recovery(self, patience_seconds=RECOVERY_PATIENCE_SECONDS):
        """With every fault healed, each workload must get back to full service."""
        sweeps = self._count("clean_sweeps")

        def laggards():
            return (
                self._idle_since(sweeps)
                or [name for name in BROKERS if not self.cluster.is_ready(name)]
                or sorted(LEASE_NAMES - self._whole_leases().keys())
            )

        has_recovered = self.wait(lambda: not laggards(), patience_seconds)
        text = "" if has_recovered else f"no progress by {', '.join(laggards())}"
        return self.expect(PROGRESS, has_recovered, text)

    def check_outage(self, outage):
        """Enter `outage` once the market has recovered. Returns False if it proves nothing."""
        if not self.check_recovery():
            return False
        excuses = self._excuses()
        terms = self._whole_leases()
        expiry = time.monotonic() + min(terms.get(name, 0) for name in LEASE_NAMES)
        is_fair = not self._await_sweeps()
        lost = self._count("lost_witnesses")
        with outage:
            self.wait(lambda: False, OUTAGE_SECONDS)
            idle, now_lost = self._await_sweeps(), self._count("lost_witnesses")
            failed = [it for it in DATA_WORKLOADS if it in idle or now_lost[it] > lost[it]]
            is_fair &= time.monotonic() < expiry and self._excuses() == excuses
        if failed and not is_fair:
            self.say(f"  the outage proves nothing of {', '.join(failed)}")
            return False
        for name in DATA_WORKLOADS:
            self.expect(DATA_PATH, name not in failed, f"{name} failed while the brokers were out")
        return True

    def _await_sweeps(self):
        """Returns the workloads that made no clean sweep."""
        sweeps = self._count("clean_sweeps", DATA_WORKLOADS)
        self.wait(lambda: not self._idle_since(sweeps), OUTAGE_PATIENCE_SECONDS)
        return self._idle_since(sweeps)

    def _excuses(self):
        """What else can cost data: a stall, old corruption that comes to light, a moved slab."""
        last_change = self.cluster.query(
            "SELECT max(events.id) FROM events JOIN leases ON leases.id = lease_id"
            " WHERE name <> 'trader' AND type LIKE 'grant.%'"
        )
        return self.deliveries.stalls, self._count("rejected"), last_change
