import pytest

from memtrade_producer.harvest.machine import HarvestPolicy
from memtrade_protocol.units import GIB
from memtrade_sim.harvest.comparison import Trial, run_trial
from memtrade_sim.harvest.service import WORKLOADS, Service
from tests.support.commands import Shell

HOUR = 3600


def trial(workload, rule, hours=4, seed=0):
    return run_trial(Trial(workload, rule, HarvestPolicy(), hours * HOUR, seed))


def test_a_service_that_is_left_alone_loses_nothing_and_one_that_is_squeezed_does():
    service = Service(WORKLOADS["steady"], 0)
    assert service.step().refaulted_bytes == service.slowdown == 0
    assert service.reclaim(7 * GIB) == pytest.approx(service.out_bytes)
    assert service.step().refaulted_bytes > 0
    assert service.slowdown > 0.5


def test_silo_frees_memory_only_once_it_has_cooled():
    service = Service(WORKLOADS["steady"], 0, silo_cooling_seconds=10)
    service.reclaim(GIB)
    assert service.freed_bytes == 0
    for _ in range(10):
        service.step()
    assert service.freed_bytes == service.out_bytes > 0.99 * GIB


def test_a_seed_replays_a_run():
    assert trial("noisy", "senpai", 1) == trial("noisy", "senpai", 1)
    assert trial("noisy", "senpai", 1) != trial("noisy", "senpai", 1, seed=1)


def test_under_noise_the_default_rule_harvests_more_than_the_papers_and_stays_harmless():
    ours, paper = trial("noisy", "memtrade"), trial("noisy", "paper")
    assert ours.harvested > paper.harvested
    assert ours.slowdown < 0.01
    assert ours.false_alarms_per_day < paper.false_alarms_per_day


def test_the_command_compares_every_rule_and_varies_each_setting():
    found = Shell().json("sim", "harvest", "--workload", "steady", "--duration", "30m")
    rules = [outcome["rule"] for outcome in found["rules"]]
    assert rules == ["memtrade", "memtrade+silo", "paper", "senpai", "tmo"]
    harvested = {outcome["setting"]: outcome["harvested"] for outcome in found["sensitivity"]}
    assert len(harvested) == 6
    assert harvested["chunk 16 MiB"] < harvested["chunk 256 MiB"]
    assert harvested["cooling 20m"] < harvested["cooling 1m15s"]
