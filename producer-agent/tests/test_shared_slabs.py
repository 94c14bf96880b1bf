"""The owner's use must not seem to change as a consumer fills slabs that are shared memory."""

from unittest.mock import Mock

import pytest

from memtrade_producer.settings import ProducerSettings
from memtrade_producer.slabd import SlabdStatus
from memtrade_producer.store import StoreManager
from memtrade_protocol.models import GrantStatus
from memtrade_protocol.units import GIB, MIB

OWNER_BYTES = 512 * MIB
FILLED_BYTES = 256 * MIB


@pytest.mark.parametrize("version", [1, 2])
@pytest.mark.parametrize("charged_bytes", [0, FILLED_BYTES // 4, FILLED_BYTES])
def test_whichever_cgroup_is_charged_for_them(machine, monkeypatch, version, charged_bytes):
    machine.join_cgroup(version, "/lender")
    machine.set_cgroup(version, "lender", 2 * GIB, OWNER_BYTES + charged_bytes, shmem=charged_bytes)
    settings = ProducerSettings.load(kernel_root=machine.root, listen="127.0.0.1:0")
    harvest = Mock(is_urgent=False, taken_bytes=0, withheld_bytes=lambda pool: 0)
    store = StoreManager(settings, lambda: None, harvest)
    try:
        grants = [GrantStatus(grant_id="grant", slab_ids=[0, 1, 2, 3])]
        filled = SlabdStatus(resident_bytes=FILLED_BYTES, shared_bytes=FILLED_BYTES, grants=grants)
        monkeypatch.setattr(store.slabd, "refresh", lambda: filled)
        store.tick()
        assert store.heartbeat(store.slabd).owner_bytes == OWNER_BYTES
    finally:
        store.close()
