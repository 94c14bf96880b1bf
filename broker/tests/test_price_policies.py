"""The built-in policies in markets of every size, and the loading of a user's own."""

import threading
from dataclasses import replace

import pytest

from memtrade_broker.pricing.book import Requests
from memtrade_broker.pricing.plugins import ENTRY_POINT_GROUP, TimeLimited, load_policy
from memtrade_broker.pricing.policy import SeenRequest, Supply, ZoneSnapshot, decide
from memtrade_protocol.errors import InvalidInput

SPOT = 1_000_000
HOME = SPOT // 4
NEW_ZONE = ZoneSnapshot("a", 0, 1, 100, 0, None, SPOT)
searching = pytest.mark.parametrize("spec", ["revenue", "volume"])


def prices(spec, ask, floors=((1000, 0),), steps=120, price=None, spot=SPOT):
    """`ask(price)` gives the slabs and the cap of each request."""
    policy, memory, requests, posted = load_policy(spec), {}, [], []
    supply = [Supply(*it) for it in floors]
    for step in range(steps):
        now = spot(step) if callable(spot) else spot
        snapshot = ZoneSnapshot("a", 0, 1, 0, 0, price, now, requests, supply, memory)
        price, memory, fault = decide(policy, snapshot)
        assert fault is None
        left, requests = sum(slabs for slabs, floor in floors if floor <= price), []
        for slabs, cap in ask(price):
            filled = slabs if slabs <= left and (cap is None or cap >= price) else 0
            left -= filled
            requests.append(SeenRequest(slabs, cap, filled))
        posted.append(price)
    return posted


def linear(price):
    """10,000 slabs are wanted at no cost and none at 80% of spot, so revenue peaks at 40%."""
    total = round(10_000 * max(1 - price / (0.8 * SPOT), 0))
    return [((total + it) // 50, None) for it in range(50)]


@searching
@pytest.mark.parametrize(
    "requests",
    [[], [(4, None)], [(4, None)] * 5, [(4, 9 * SPOT), (2, HOME)], [(10**6, None)], [(9, 1)]],
    ids=["none", "one", "few", "generous caps", "unfillable", "token cap"],
)
def test_a_quiet_market_stays_at_a_quarter_of_spot(spec, requests):
    assert set(prices(spec, lambda _: requests)) == {HOME}


def test_the_price_can_fall_during_a_spike_in_spot():
    def halving(price):
        steps.append(price)
        return [(slabs if len(steps) < 80 else slabs // 2, cap) for slabs, cap in linear(price)]

    steps = []
    posted = prices("volume", halving, [(4000, 0)], spot=lambda it: SPOT * (1 if it < 60 else 100))
    assert posted[75] == pytest.approx(0.48 * SPOT, rel=0.03)
    assert posted[-1] == pytest.approx(0.16 * SPOT, rel=0.1)


@searching
def test_many_requests_without_caps_move_nothing(spec):
    posted = prices(spec, lambda _: [(2, None)] * 200, steps=400)
    assert posted == pytest.approx([HOME] * 400, rel=0.011)


@searching
@pytest.mark.parametrize("start", [0, 1, 20_000, SPOT])
def test_an_idle_market_returns_to_a_quarter_of_spot(spec, start):
    assert prices(spec, lambda _: [], price=start, steps=300)[-1] == HOME


@searching
def test_a_shortage_raises_the_price_until_the_supply_is_enough(spec):
    last = prices(spec, lambda _: [(1000, SPOT // 2), (1000, None)])[-1]
    assert last == pytest.approx(SPOT // 2, rel=0.05)
    assert prices(spec, lambda _: [(1000, None)] * 2)[-1] == SPOT


@searching
def test_the_price_meets_a_floor_or_a_cap_that_blocks_a_sale(spec):
    assert prices(spec, lambda _: [(4, None)], floors=[(10, 600_000)])[-1] == 600_000
    assert prices(spec, lambda _: [], floors=[(10, 600_000)])[-1] == HOME
    assert prices(spec, lambda _: [(4, None)], floors=[(10, 2 * SPOT)])[-1] == HOME
    assert prices(spec, lambda _: [(4, 100_000)])[-1] == 100_000


@pytest.mark.parametrize(
    ("spec", "supply", "best"),
    [("revenue", 9000, 0.4), ("revenue", 2500, 0.6), ("volume", 2500, 0.6), ("volume", 7500, 0.2)],
)
def test_a_busy_market_finds_the_price_that_algebra_gives(spec, supply, best):
    posted = prices(spec, linear, floors=[(supply, 0)], steps=300)
    assert posted[-50:] == pytest.approx([best * SPOT] * 50, rel=0.02)


def test_revenue_stops_short_of_a_cap_that_everyone_shares():
    posted = prices("revenue", lambda _: [(2, 500_000)] * 100)
    assert max(posted) <= 500_000
    assert min(posted[-50:]) > 480_000


@searching
@pytest.mark.parametrize("spot", [0, 1, 3, 10**12])
def test_no_spot_price_breaks_a_policy_or_is_exceeded(spec, spot):
    assert max(prices(spec, lambda _: [(50, SPOT)] * 40, spot=spot, price=HOME, steps=9)) <= spot


def test_a_fixed_share_follows_spot():
    assert decide(load_policy("fixed"), NEW_ZONE).price == HOME
    assert decide(load_policy(" Fixed:40% "), NEW_ZONE).price == 400_000


def test_columns_of_requests_read_as_the_requests():
    seen = [SeenRequest(3, None, 3), SeenRequest(5, 7, 0)]
    columns = Requests.of(seen)
    assert (list(columns), columns[-1], list(columns[:1])) == (seen, seen[1], seen[:1])
    assert list(columns.wanted_at([7, 8])) == [8, 3]


def own(tmp_path, body):
    path = tmp_path / "my policy.py"
    source = f"class Mine:\r\n def next_price(self, snapshot):\r\n  {body}\r\n"
    path.write_bytes(source.encode("utf-8-sig"))
    return f"{path}:Mine"


@pytest.mark.parametrize(
    ("body", "fault"),
    [
        ("snapshot.memory['n'] = 2; 1 / 0", "ZeroDivisionError"),
        ("raise SystemExit(3)", "SystemExit"),
        ("pass", "returned None"),
        ("return -1", "returned -1"),
        ("return True", "returned True"),
        ("return '5'", "returned '5'"),
        ("return float('nan')", "returned nan"),
        ("snapshot.memory['n'] = {1}; return 5", "cannot be stored"),
        ("snapshot.memory['n'] = 'x' * 20_000; return 5", "cannot be stored"),
    ],
)
def test_a_faulty_policy_keeps_the_last_price_and_memory(tmp_path, body, fault):
    snapshot = replace(NEW_ZONE, price_nanousd_per_gib_hour=77, memory={"n": 1})
    decision = decide(load_policy(own(tmp_path, body)), snapshot)
    assert decision[:2] == (77, {"n": 1})
    assert fault in decision.fault


def test_an_own_policy_is_cut_to_spot_and_keeps_its_memory(tmp_path):
    policy = load_policy(own(tmp_path, "snapshot.memory['n'] = 1; return 1e12"))
    assert decide(policy, NEW_ZONE) == (SPOT, {"n": 1}, None)


def test_a_policy_that_hangs_is_not_called_again_until_it_returns():
    release = threading.Event()

    class Stuck:
        def next_price(self, snapshot):
            return release.wait(60)

    policy = TimeLimited(Stuck(), deadline_seconds=0.01)
    assert "no answer within" in decide(policy, NEW_ZONE).fault
    assert "still not returned" in decide(policy, NEW_ZONE).fault
    release.set()


def test_a_policy_is_found_by_its_entry_point(tmp_path, monkeypatch):
    (tmp_path / "seven_policy.py").write_text("class Seven:\n next_price = lambda self, _: 7\n")
    (info := tmp_path / "seven-1.dist-info").mkdir()
    (info / "METADATA").write_text("Name: seven\nVersion: 1\n")
    (info / "entry_points.txt").write_text(f"[{ENTRY_POINT_GROUP}]\nseven = seven_policy:Seven\n")
    monkeypatch.syspath_prepend(tmp_path)
    assert decide(load_policy("seven"), NEW_ZONE).price == 7


def test_a_policy_that_cannot_be_loaded_says_why(tmp_path):
    path = own(tmp_path, "return 1").removesuffix(":Mine")
    (tmp_path / "broken.py").write_text("class (")
    (tmp_path / "empty.py").write_text("class A: pass")
    for spec, cause in {
        "revenu": "use fixed, revenue, volume",
        "fixed:150%": "not a share",
        path: "names no class",
        f"{path}:Yours": "its policies: Mine",
        f"{tmp_path}/absent.py:A": "there is no file",
        f"{tmp_path}/broken.py:A": "SyntaxError",
        f"{tmp_path}/empty.py:A": "needs a method next_price",
    }.items():
        with pytest.raises(InvalidInput, match=cause):
            load_policy(spec)
