"""Keeps what consumers report of their grants: the tier in use and the round trip."""

from memtrade_broker import tiers
from memtrade_broker.leases import candidates
from memtrade_broker.market import Transaction
from memtrade_broker.tables import GrantRow, LatencyRow, LeaseRow
from memtrade_protocol.models.common import Tier

# The weight of a new measurement against the ones before it.
LATENCY_SMOOTHING = 0.5


def record_tier(tx: Transaction, lease: LeaseRow, grant: GrantRow, tier: Tier) -> None:
    """One that the grant does not have cannot be in use, and is ignored."""
    if tier != grant.tier_in_use and tier in ("tcp", tiers.tier_of(grant.fabric)):
        grant.tier_in_use = tier
        tx.touch(lease)


def record_latency(tx: Transaction, account_id: str, grant: GrantRow, sample_ms: float) -> None:
    row = tx.session.get(LatencyRow, (account_id, grant.producer_id))
    if row is None:
        row = LatencyRow(account_id=account_id, producer_id=grant.producer_id)
        row.round_trip_ms = sample_ms
        tx.session.add(row)
    elif row.measured_us < candidates.measured_from_us(tx):
        row.round_trip_ms = sample_ms
    row.round_trip_ms += LATENCY_SMOOTHING * (sample_ms - row.round_trip_ms)
    row.zone = grant.zone
    row.measured_us = tx.now_us
