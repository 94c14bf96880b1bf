"""The ways in which one lease may reach each producer."""

from collections.abc import Mapping

from memtrade_broker import tiers
from memtrade_broker.errors import Conflict
from memtrade_broker.market import Transaction
from memtrade_broker.tables import LeaseRow
from memtrade_broker.tiers import Way


class Reach:
    def __init__(self, tx: Transaction, lease: LeaseRow) -> None:
        self._account_id = lease.account_id
        self._granted = {grant.producer_id: grant.fabric for grant in lease.grants}
        self.insists = lease.insists_on_tier
        self.fabrics: list[str] = []
        """Those that a new grant may get."""
        if lease.kind == "slabs" and not lease.bandwidth:
            self.fabrics = tiers.usable(lease.fabrics, lease.tier, tx.settings.tier_factors)

    @property
    def is_tcp_alone(self) -> bool:
        return not (self.insists or self.fabrics or any(self._granted.values()))

    def ways(
        self, producer_id: str, account_id: str, free_slabs: int, rooms: Mapping[str, int]
    ) -> list[Way]:
        """At least one, which may have no room. `rooms` has each fabric that it offers."""
        tcp = Way(None, 0 if self.insists else free_slabs)
        if producer_id not in self._granted:
            is_own = account_id == self._account_id
            shared = (f for f in self.fabrics if f in rooms and (is_own or not tiers.is_device(f)))
            return [*(Way(fabric, min(rooms[fabric], free_slabs)) for fabric in shared), tcp]
        # Both ends have set the grant up for its fabric, so further slabs go the same way.
        fabric = self._granted[producer_id]
        if fabric is None:
            return [tcp]
        if fabric in rooms:
            return [Way(fabric, min(rooms[fabric], free_slabs))]
        # No longer offered. TCP still reaches ordinary memory, but a device's room is unknown.
        return [Way(None, 0) if tiers.is_device(fabric) else tcp]


def impossibility(lease: LeaseRow) -> Conflict | None:
    """Why no supply could ever give the lease the tier that it names."""
    if not lease.insists_on_tier:
        return None
    if lease.kind != "slabs":
        cause = f"serves only the kind 'slabs', not {lease.kind!r}; leave the tier out"
    elif lease.bandwidth:
        cause = (
            "bypasses the producer's CPU, so reserved bandwidth cannot be enforced on it; "
            "leave out the tier or the bandwidth"
        )
    elif not tiers.usable(lease.fabrics, lease.tier, {}):
        cause = (
            "needs a fabric, and the request lists none of that tier; add this machine's to "
            "fabrics or MEMTRADE_FABRICS, or leave the tier out"
        )
    else:
        return None
    return Conflict("tier_unavailable", f"the tier {lease.tier!r} {cause}", "tier")
