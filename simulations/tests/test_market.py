import numpy as np
import pytest

from memtrade_broker.pricing.spot.history import SpotHistory
from memtrade_protocol.errors import InvalidInput
from memtrade_protocol.units import GIB
from memtrade_sim.market import Fleet, Rules, Split, replay, split_fleet
from memtrade_sim.market.exchange import Exchange
from memtrade_sim.market.plan import make_plan
from memtrade_sim.memory_trace import Machine, MemoryTrace, generated_memory_trace
from memtrade_sim.spot import choose_spot
from tests.support.commands import Shell
from tests.support.ec2 import fake_ec2

SPOT = 4_800_000
RULES = Rules(600, SpotHistory([0], [SPOT], 0))
# A quarter of spot, for five minutes.
GIB_STEP_NANOUSD = SPOT // 4 // 12


def one_pair(free_gib, offered_gib, needed_gib):
    """One producer and one consumer of 16 GiB each."""

    def column(values):
        return np.array(values, dtype=float)[:, None] / 16

    size = np.array([16.0 * GIB])
    return Fleet(size, column(free_gib), column(offered_gib), size, column(needed_gib), np.zeros(1))


def test_a_steady_need_is_leased_once_a_term_and_billed_for_its_time():
    outcome = replay(one_pair([8] * 4, [8] * 4, [4] * 4), RULES)
    assert (outcome.requests, outcome.filled, outcome.need_served, outcome.revoked) == (2, 1, 1, 0)
    assert (outcome.utilisation_before, outcome.utilisation_after) == (0.5, 0.75)
    assert outcome.rent_nanousd == 16 * GIB_STEP_NANOUSD
    assert outcome.commission_nanousd == outcome.rent_nanousd // 20
    assert (outcome.avoided_bytes, outcome.saving) == (4 * GIB, 0.75)


@pytest.mark.parametrize(
    ("offered_gib", "needed_gib", "avoided_gib"),
    [([8] * 4, [0, 2, 6, 2], 6), ([4, 0, 0, 0], [4] * 4, 2), ([0] * 4, [4] * 4, 0)],
)
def test_memory_not_bought_is_what_would_serve_as_much(offered_gib, needed_gib, avoided_gib):
    outcome = replay(one_pair([8] * 4, offered_gib, needed_gib), RULES)
    assert (outcome.avoided_bytes, outcome.avoided_share) == (avoided_gib * GIB, avoided_gib / 32)


def test_the_command_prices_a_fleet_export_by_the_chosen_spot_history(tmp_path):
    rows = [f"{300 * at},idle,8,64\n{300 * at},busy,{48 + 8 * (at >= 36)},64" for at in range(48)]
    (fleet := tmp_path / "fleet.csv").write_text("\n".join(["time,host,used_gb,total_gb", *rows]))
    (spot := tmp_path / "spot.csv").write_text(
        "Timestamp,AvailabilityZone,InstanceType,SpotPrice\n"
        "2025-03-13,us-east-1a,r5.large,0.016\n2025-03-13,us-east-1b,r5.large,0.032\n"
    )
    found = Shell().json("sim", "market", fleet, "--spot", spot, "--zone", "us-east-1b")
    (market,) = found["markets"]
    # 8 GiB for the two hours of trading, at $0.002 a GiB-hour.
    assert (market["avoided_bytes"], market["owning_nanousd"]) == (8 * GIB, 32_000_000)
    assert "last price holds" in found["notes"][-1]
    assert [it["name"] for it in found["read"]["machines"]] == ["busy", "idle"]
    assert (list(found["plan"]["producers"]), found["plan"]["consumers"]) == (
        ["idle"],
        {"busy": 8 * GIB},
    )
    assert found["plan"]["owning_nanousd_per_month"] == 8 * 730 * 2_000_000


def test_the_plan_names_the_fewest_producers_and_prices_a_month_at_the_latest_price():
    shares = np.tile([0.125, 0.5, 0.25], (4, 1))
    sizes, used = np.full(3, 16.0 * GIB), np.full((4, 1), 0.625)
    fleet = Fleet(sizes, shares, shares, sizes[:1], used, np.zeros(1), 0, ["a", "b", "c"], ["d"])
    plan = make_plan(fleet, replay(fleet, RULES), 2 * SPOT)
    assert list(plan.producers.items()) == [("b", 8 * GIB), ("c", 4 * GIB)]
    # 10 GiB for 730 hours, at a quarter of the price in place of all of it.
    assert plan.saving_nanousd_per_month == 10 * 730 * 2 * SPOT * 3 // 4


def test_the_price_now_may_come_from_aws(monkeypatch):
    with fake_ec2(monkeypatch) as ec2:
        ec2.pages = {
            "": ([("2024-05-20T11:00:00Z", "us-east-1a", "r5.large", "Linux/UNIX", 0.032)], "")
        }
        prices, _ = choose_spot(1, 0, None, "aws", zone="us-east-1a", instance_type="r5.large")
    assert prices.at(0) == 2_000_000


@pytest.mark.parametrize("command", [["market"], ["pricing", "--supply"]])
def test_money_needs_true_sizes(tmp_path, command):
    (fleet := tmp_path / "fleet.csv").write_text("time,host,mem %\n0,a,5\n0,b,90\n")
    assert "--capacity" in Shell().complaint("sim", *command, fleet)


def test_only_the_forecast_is_sold():
    outcome = replay(one_pair([8, 8], [1, 1], [4, 4]), RULES)
    assert (outcome.filled, outcome.partly_filled, outcome.need_served) == (0, 0.5, 0.25)


def test_an_owner_takes_its_memory_back_and_the_rest_of_the_term_is_not_billed():
    outcome = replay(one_pair([8, 1], [4, 4], [4, 4]), RULES)
    assert (outcome.revoked, outcome.need_served) == (0.75, 5 / 8)
    assert outcome.rent_nanousd == 5 * GIB_STEP_NANOUSD


def test_a_machine_that_is_not_reporting_sells_nothing():
    outcome = replay(one_pair([np.nan] * 2, [8, 8], [4, 4]), RULES)
    assert (outcome.need_served, outcome.rent_nanousd, outcome.utilisation_after) == (0, 0, None)


def test_a_producer_that_revoked_is_chosen_last():
    exchange = Exchange(producers=2, consumers=1, term_steps=12, commission_ppm=0)
    exchange.open_offers(0, [100, 100], [100, 100])
    exchange.lease(0, 0, 50, 1)
    assert exchange.lent_slabs == [50, 0]
    exchange.take_back(1, 0, 50)
    exchange.expire(12)
    exchange.open_offers(12, [100, 100], [100, 100])
    exchange.lease(12, 0, 50, 1)
    assert exchange.lent_slabs == [0, 50]


def test_the_fullest_machines_consume_and_a_late_one_produces():
    def machine(name, free_share, start_seconds=0, steps=48):
        return Machine(name, 8 * GIB, start_seconds, np.full(steps, free_share))

    machines = [machine("idle", 0.9), machine("full", 0.25), machine("late", 0.1, 12_000, 8)]
    fleet = split_fleet(MemoryTrace("test", machines), Split(0.3, kept_share=0.5))
    assert fleet.local_share.tolist() == [0.375]
    assert np.count_nonzero(~np.isnan(fleet.free_share), axis=0).tolist() == [24, 8]


@pytest.mark.parametrize(
    ("machines", "days", "cause"), [(1, 1, "two machines"), (4, 0.05, "short")]
)
def test_a_trace_that_makes_no_market_is_explained(machines, days, cause):
    with pytest.raises(InvalidInput, match=cause):
        split_fleet(generated_memory_trace(machines, days, 0), Split())


def test_the_command_is_seeded_and_smaller_producers_fill_less(tmp_path):
    sizes = ["--producer-memory", "1GiB", "--producer-memory", "256GiB"]
    command = ["sim", "market", "--machines", 6, "--days", 0.5, "--keep", "50%", *sizes]
    found = Shell().json(*command)
    assert found == Shell().json(*command, "--report", tmp_path / "market.html")
    small, large = found["markets"]
    assert small["need_served"] < large["need_served"]
    assert "generated" in found["notes"][0]
    assert (tmp_path / "market.html").read_text().count("<img") == 2
