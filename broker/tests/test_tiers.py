"""Which fabric a grant gets."""

import pytest

from broker.tests.world import wish

HOST, RDMA = "host:a1", "rdma:rack7"


def on(*ids, slabs=None):
    return [{"id": fabric, "slabs": slabs} for fabric in ids]


def test_both_ends_learn_the_fastest_fabric_that_they_share(world):
    world.machine(64)
    near = world.machine(2, fabrics=on(RDMA, HOST))
    lease = world.consumer().create_lease(wish(2, fabrics=[RDMA, HOST]))
    assert [(g.producer_id, g.tier, g.fabric) for g in lease.grants] == [(near.id, "cxl", HOST)]
    assert [grant.fabric for grant in near.assigned()] == [HOST]
