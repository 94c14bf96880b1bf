"""The simulated chance of loss, against exact counts and against Hydra's result."""

import json
from itertools import combinations

import pytest
from typer.testing import CliRunner

from memtrade_cli.commands.sim import app
from memtrade_protocol.errors import InvalidInput
from memtrade_sim.durability import Scenario, compare, place_as_the_broker_does


def test_hydras_result_is_reproduced():
    found = json.loads(CliRunner().invoke(app, ["durability", "--trials=20000", "--json"]).stdout)
    for placement, expected in (("random", 0.125), ("coding_sets", 0.0125)):
        low, high = found[placement]["loss_probability_interval"]
        assert 0.7 * expected < low < expected < high < 1.3 * expected


@pytest.mark.parametrize("durability", ["ec:2+1", "replicas:3", "replicas:1"])
def test_a_small_market_agrees_with_counting_every_failure(durability):
    scenario = Scenario(16, durability, slabs_per_server=1, failure_share=0.25, trials=4000)
    stripes = list(map(set, place_as_the_broker_does(scenario)))
    lost = [
        sum(len(stripe & set(failed)) >= scenario.fatal_failures for stripe in stripes)
        for failed in combinations(range(16), 4)
    ]
    losses = sum(map(bool, lost))
    found = compare(scenario).coding_sets
    assert found.loss_probability == pytest.approx(losses / len(lost), rel=0.2)
    assert found.stripes_per_loss == pytest.approx(sum(lost) / losses, rel=0.05)


def test_too_few_failures_lose_nothing_and_the_interval_still_has_a_width():
    report = CliRunner().invoke(app, ["durability", "--servers=100", "--slabs=1", "--trials=100"])
    assert report.stdout.count("0% to 3.7%") == 2


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"servers": 9}, "at least 10"),
        ({"servers": 20}, "rounds to none"),
        ({"durability": "disk"}, "disk"),
        ({"slabs_per_server": 10**6}, "fewer"),
    ],
)
def test_a_scenario_that_means_nothing_is_refused(fields, cause):
    with pytest.raises(InvalidInput, match=cause):
        Scenario(**fields)
