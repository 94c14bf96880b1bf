"""An account of the slab-time that producers really held, kept apart from the broker's."""

import threading
import time
from collections import Counter, deque

from tests.faults import processes
from tests.faults.cluster import HEARTBEAT_SECONDS, PRODUCERS

SAMPLE_SECONDS = 0.4
# A slab may be billed for two heartbeats after it went, and a sample may just have missed it.
GRACE_SECONDS = 2 * HEARTBEAT_SECONDS + 2 * SAMPLE_SECONDS
STALL_SECONDS = 2.5


class Deliveries:
    def __init__(self, cluster):
        self._cluster = cluster
        self.slab_seconds = Counter()
        """For each producer, the most that it can have earned."""
        self.is_broker_in_doubt = False
        """An outage may be billed for a slab that went during it, so the grace lasts as long."""
        self.stalls = 0
        self._closing = threading.Event()
        self._thread = threading.Thread(target=self._follow, daemon=True)
        self._thread.start()

    def close(self):
        self._closing.set()
        self._thread.join()

    def held_slabs(self):
        """By producer. The shared cache is spread, so each store is one slab."""
        running, held = processes.running(), Counter()
        agents = {
            it.pid: name for name in PRODUCERS if (it := self._cluster.services[name].process)
        }
        for slabd in running:
            if slabd.parent in agents:
                stores = sum(process.parent == slabd.pid for process in running)
                held[agents[slabd.parent]] += len(processes.slabs(slabd.pid)[0]) + stores
        return +held

    def _follow(self):
        recent, last, doubted = deque(), time.monotonic(), 0
        while not self._closing.wait(SAMPLE_SECONDS):
            held = self.held_slabs()
            now = time.monotonic()
            recent.append((now, held))
            for producer in PRODUCERS:
                self.slab_seconds[producer] += (now - last) * max(it[producer] for _, it in recent)
            has_stalled = now - last > STALL_SECONDS
            self.stalls += has_stalled
            if self.is_broker_in_doubt or has_stalled:
                doubted = now
            while now > doubted + GRACE_SECONDS and recent[0][0] < now - GRACE_SECONDS:
                recent.popleft()
            last = now
