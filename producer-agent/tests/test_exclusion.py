"""A harvester and swap on leased memory refuse each other, whichever comes first."""

import pytest

from memtrade_producer.exclusion import LEASED_SWAP_RECORD, refuse_beside_harvester
from memtrade_producer.harvest.loop import harvesting, plan_harvest
from memtrade_producer.journal import Journal
from memtrade_producer.settings import ProducerSettings
from memtrade_protocol.errors import MemtradeError
from memtrade_protocol.units import GIB
from tests.support.fake_service import FakeService, set_swap


@pytest.fixture
def harvest(machine, tmp_path):
    machine.join_cgroup(2, "/")
    set_swap(machine, GIB)
    service = {"cgroup": str(FakeService(machine, "app").path)}

    def start(services=(service,), **options):
        settings = ProducerSettings(kernel_root=machine.root, services=list(services), **options)
        plan = plan_harvest(settings, must_run=True)
        return harvesting(settings, plan, Journal(tmp_path, machine.root), print, lambda: None)

    return start


def test_swap_is_refused_until_the_last_harvester_ends(harvest, machine):
    with harvest():
        with harvest():
            pass
        with pytest.raises(MemtradeError, match="a harvester runs"):
            refuse_beside_harvester(machine.root)
    refuse_beside_harvester(machine.root)


def test_beside_swap_an_agent_may_lend_or_observe_but_not_harvest(harvest, machine):
    machine.write(LEASED_SWAP_RECORD, "{}")
    with pytest.raises(MemtradeError, match="memtrade swap off"), harvest():
        pass
    with harvest(services=()), harvest(observe=True):
        refuse_beside_harvester(machine.root)
