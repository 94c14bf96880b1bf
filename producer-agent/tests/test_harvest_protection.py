"""What the owner has promised to the cgroups above a service."""

import pytest

from memtrade_producer.harvest.cgroups import open_cgroup
from memtrade_protocol.units import GIB, MIB
from tests.support.fake_service import FakeService


@pytest.mark.parametrize(
    ("name", "promised", "reclaimable"),
    [("memory.low", 2 * GIB, GIB), ("memory.min", 3 * GIB - MIB, MIB), ("memory.low", "max", 0)],
)
def test_a_slice_is_not_taken_below_its_protection(machine, name, promised, reclaimable):
    service = FakeService(machine, "web.slice/inner.slice/app", anon=GIB)
    machine.set_cgroup(2, "web.slice/inner.slice", None, GIB)
    machine.set_cgroup(2, "web.slice", None, 3 * GIB)
    machine.write(f"sys/fs/cgroup/web.slice/{name}", promised)
    assert open_cgroup(service.path).read().reclaimable_bytes(8 * GIB) == reclaimable
