"""Tiers and fabrics on the pages of a lease and of a machine."""

from playwright.sync_api import expect

from memtrade_protocol import models

FABRIC = "rdma:" + "w" * 64


def test_a_fall_back_to_tcp_shows_and_a_long_fabric_fits_a_phone(market, tenant, open_console):
    consumer, owner = tenant("consumer", dollars=1), tenant("producer")
    machine = owner.register_producer(models.ProducerRegister(name="fast", address="127.0.0.1:1"))
    supply = {"capacity_bytes": 1 << 40, "owner_bytes": 0, "bandwidth_bytes_per_second": 10**9}
    beat = models.Heartbeat(lendable_slabs=8, fabrics=[{"id": FABRIC}], **supply)
    owner.heartbeat(machine.id, beat)
    wanted = {"name": "near", "tier": "rdma", "fabrics": [FABRIC]}
    lease = consumer.create_lease(models.LeaseCreate(slabs=1, duration_seconds=600, **wanted))
    try:
        tab = open_console(market.operator_token, viewport={"width": 360, "height": 740})
        tab.visit(f"leases/{lease.id}", "near")
        expect(tab.rows("Grants")).to_contain_text(f"rdma, unconfirmed{FABRIC}")
        assert tab.overflow_pixels() <= 0

        latency = models.LatencyReport(grant_id=lease.grants[0].id, round_trip_ms=1, tier="tcp")
        consumer.report(lease.id, models.LeaseReport(latencies=[latency]))
        tab.visit(f"fleet/{machine.id}", "fast")
        expect(tab.card("Details")).to_contain_text(f"Tierstcp, rdmaFabrics{FABRIC}")
        assert tab.overflow_pixels() <= 0
        tab.visit(f"leases/{lease.id}", "near")
        expect(tab.rows("Grants")).to_contain_text("tcp, not rdma")
    finally:
        consumer.release_lease(lease.id)
        owner.remove_producer(machine.id)
