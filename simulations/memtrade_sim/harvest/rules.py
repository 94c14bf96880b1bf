"""Control laws. Ours and the paper's are the agent's own state machine; the other two are written
from their published descriptions, with their published defaults."""

from typing import Protocol

from memtrade_producer.harvest.machine import Harvester, HarvestPolicy, Observation
from memtrade_protocol.units import MIB
from memtrade_sim.harvest.service import SERVICE_BYTES, Service

INTERVAL_SECONDS = 6


class Rule(Protocol):
    tolerated_slowdown: float
    backoffs: int

    def act(self, seen: Observation, service: Service) -> None: ...


class Memtrade:
    def __init__(self, policy: HarvestPolicy) -> None:
        self.harvester = Harvester(policy)
        self.tolerated_slowdown = policy.threshold
        self.backoffs = 0

    def act(self, seen: Observation, service: Service) -> None:
        decision = self.harvester.step(seen)
        if decision.reclaim_bytes:
            self.harvester.credit(service.reclaim(decision.reclaim_bytes))
        if decision.prefetch_bytes:
            service.prefetch(decision.prefetch_bytes)
        self.backoffs = self.harvester.backoffs


class Senpai:
    """Moves a limit so that the service stalls for 10 ms in each 6 s."""

    TARGET_SECONDS = 0.010
    FLOOR_BYTES = 100 * MIB

    def __init__(self) -> None:
        self.tolerated_slowdown = self.TARGET_SECONDS / INTERVAL_SECONDS
        self.backoffs = 0
        self._limit_bytes = float(SERVICE_BYTES)
        self._moved_seconds = self._stall_seconds = 0.0
        self._is_growing = False

    def act(self, seen: Observation, service: Service) -> None:
        stall_seconds = (seen.stall_seconds or 0) - self._stall_seconds
        if stall_seconds > self.TARGET_SECONDS:
            self._move(seen, min((stall_seconds / self.TARGET_SECONDS / 20) ** 2, 1))
        elif seen.at_seconds - self._moved_seconds >= INTERVAL_SECONDS:
            calm = self.TARGET_SECONDS / max(stall_seconds, 1e-6)
            self._move(seen, -min((calm / 10) ** 2, 1) * 0.01)
        if seen.usage_bytes > self._limit_bytes:
            service.reclaim(seen.usage_bytes - self._limit_bytes)

    def _move(self, seen: Observation, share: float) -> None:
        self.backoffs += share > 0 and not self._is_growing
        self._is_growing = share > 0
        moved_bytes = self._limit_bytes * (1 + share)
        self._limit_bytes = min(max(moved_bytes, self.FLOOR_BYTES), SERVICE_BYTES)
        self._moved_seconds, self._stall_seconds = seen.at_seconds, seen.stall_seconds or 0


class Tmo:
    """Every 6 s, reclaims up to 0.05% of the service, and less as its stall nears 0.1%."""

    RECLAIM_SHARE = 0.0005

    def __init__(self) -> None:
        self.tolerated_slowdown = 0.001
        self.backoffs = 0
        self._stall_seconds = 0.0
        self._is_paused = False

    def act(self, seen: Observation, service: Service) -> None:
        if seen.at_seconds % INTERVAL_SECONDS:
            return
        stall_share = ((seen.stall_seconds or 0) - self._stall_seconds) / INTERVAL_SECONDS
        self._stall_seconds = seen.stall_seconds or 0
        eagerness = max(1 - stall_share / self.tolerated_slowdown, 0)
        self.backoffs += not eagerness and not self._is_paused
        self._is_paused = not eagerness
        service.reclaim(seen.usage_bytes * self.RECLAIM_SHARE * eagerness)
