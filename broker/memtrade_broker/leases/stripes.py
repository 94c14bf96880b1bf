"""A durable lease's slabs, seen as stripes, and what they promise."""

from collections.abc import Mapping, Sequence
from typing import Any

from memtrade_broker.leases.coding_sets import Layout, Stripe
from memtrade_broker.leases.loss import loss_probability
from memtrade_broker.market import Transaction
from memtrade_broker.tables import LeaseRow
from memtrade_protocol.durability import parse_durability


def layout_of(lease: LeaseRow) -> Layout:
    count = lease.slabs // lease.width
    standing: list[list[str]] = [[] for _ in range(count)]
    leaving: list[list[str]] = [[] for _ in range(count)]
    for grant in lease.grants:
        for slab in grant.meter.slabs:
            assert slab.stripe is not None
            (standing if slab.ends_us is None else leaving)[slab.stripe].append(grant.producer_id)
    pairs = zip(standing, leaving, strict=True)
    return Layout(lease.width, [Stripe(tuple(stay), tuple(go)) for stay, go in pairs])


def promise(
    tx: Transaction, lease: LeaseRow, planned: Mapping[str, Sequence[int]] | None = None
) -> dict[str, Any]:
    """The fields of `models.Durable`, with any slabs that are `planned` counted as placed."""
    if lease.durability is None:
        return {}
    durability, share = parse_durability(lease.durability), tx.settings.failure_share
    # A slab under notice counts until it has a replacement.
    stripes = [list(stripe.producers[: lease.width]) for stripe in layout_of(lease).stripes]
    for producer_id, numbers in (planned or {}).items():
        for number in numbers:
            stripes[number].append(producer_id)
    placed = [stripe for stripe in stripes if stripe]
    if durability.scheme == "disk":
        chance, assumption = 0.0, "the consumer's disk, which has every page, does not fail"
    else:
        chance = loss_probability(placed, durability.data_splits, share)
        assumption = (
            f"each producer fails independently with probability {share * 100:g}%, "
            "all before anything is rebuilt"
        )
    return {
        "durability": lease.durability,
        "overhead": durability.overhead,
        "loss_probability": chance if placed else None,
        "loss_assumption": assumption,
    }
