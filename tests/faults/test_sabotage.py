"""The checker can fail: each promise is broken on purpose, from outside the product."""

from contextlib import ExitStack, closing, contextmanager
from random import Random

import pytest

from tests.faults.checker import BYTES, DATA_PATH, LEAKS, MONEY, OWNER, PROGRESS, Checker
from tests.faults.cluster import BROKERS, CONSUMERS, PRODUCERS, SLAB_SECOND_NANOUSD, Cluster
from tests.faults.faults import Faults
from tests.faults.leaks import check_hosts_are_empty, check_market_is_empty

ATTEMPTS = 4
PATIENCE_SECONDS = 60
UNPROTECTED = "private-2"


@pytest.fixture(scope="module")
def shared_checker(tmp_path_factory):
    variables = {UNPROTECTED: {"FAULTS_PROTECTION": "none"}}
    with (
        Cluster(tmp_path_factory.mktemp("logs"), 0, variables) as cluster,
        closing(Checker(cluster)) as checker,
    ):
        assert checker.check_recovery()
        yield checker


@pytest.fixture
def checker(shared_checker):
    """The tests share a market, so those that do it lasting harm come last."""
    shared_checker.violations.clear()
    return shared_checker


@pytest.fixture
def faults(checker):
    return Faults(checker.cluster, checker)


def complaints(checker, promise):
    return [text for broken, text in checker.violations if broken == promise]


def test_what_is_left_behind_is_caught(checker):
    """A market that still runs has one of everything."""
    check_market_is_empty(checker, patience_seconds=0)
    check_hosts_are_empty(checker, patience_seconds=0)
    found = [text.partition(":")[0] for text in complaints(checker, LEAKS)]
    assert found == ["leases", "grants", "holds", "slabs", "processes", "files"]


def test_a_workload_that_makes_no_progress_is_caught(checker, faults):
    with faults.apply("pause_consumer", "trader", Random(0)):
        assert not checker.check_recovery(patience_seconds=1)
    assert "trader" in complaints(checker, PROGRESS)[0]


def test_data_that_needs_the_broker_is_caught(checker, faults):
    @contextmanager
    def outage():
        """As if one consumer's traffic were routed through the brokers' machines."""
        with ExitStack() as in_force:
            for broker in BROKERS:
                in_force.enter_context(faults.apply("pause_broker", broker, Random(0)))
            in_force.enter_context(checker.cluster.network.cut([CONSUMERS[0]], PRODUCERS))
            yield

    assert any(checker.check_outage(outage()) for _ in range(ATTEMPTS))
    assert f"{CONSUMERS[0]} failed while the brokers were out" in complaints(checker, DATA_PATH)


def test_a_producer_that_keeps_memory_from_its_owner_is_caught(checker, faults):
    def burst_past_a_stopped_slabd():
        producer = faults.aim("owner_bursts", PRODUCERS[0], taken=())
        with faults.apply("pause_slabd", producer, Random(0)):
            had_memory = checker.check_owner(producer, patience_seconds=1)
        return had_memory and complaints(checker, OWNER)

    assert checker.wait(burst_past_a_stopped_slabd, PATIENCE_SECONDS)
    assert "from its owner" in complaints(checker, OWNER)[0]


def test_wrong_bytes_are_caught(checker, faults):
    """The cache that waives protection returns what a corrupt slab holds. No other one does."""

    def corrupt_every_slab():
        for producer in PRODUCERS:
            with faults.apply("corrupt_slabs", producer, Random()):
                pass
        return checker.wait(lambda: complaints(checker, BYTES), 5)

    assert any(corrupt_every_slab() for _ in range(PATIENCE_SECONDS // 5))
    assert {text.partition(":")[0] for text in complaints(checker, BYTES)} == {UNPROTECTED}


@pytest.mark.parametrize(
    ("table", "column", "amount", "complaint"),
    [
        ("accounts", "balance_nanousd", 1, "paid in became"),
        ("accounts", "spent_nanousd", 1, "the books fail"),
        ("producers", "leased_slabs", 100, "are sold"),
        ("producers", "earned_nanousd", 10_000 * SLAB_SECOND_NANOUSD, "was paid for"),
    ],
)
def test_money_that_does_not_add_up_is_caught(checker, table, column, amount, complaint):
    cluster = checker.cluster
    for broker in BROKERS:  # Or they would write over the damage.
        cluster.kill(broker)
    checker.check_money()
    assert complaints(checker, MONEY) == []
    cluster.query(f"UPDATE {table} SET {column} = {column} + %s", amount)
    checker.check_money()
    cluster.query(f"UPDATE {table} SET {column} = {column} - %s", amount)
    assert any(complaint in text for text in complaints(checker, MONEY))
