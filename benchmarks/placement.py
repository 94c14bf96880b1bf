"""How placing a lease scales with the market, and what its bounded search gives away.

Producers are generated. Each lease goes through the broker's service and is committed to a real
database; HTTP is left out, since it would add the same time to both sides and flatter the ratio.
"""

import random
import statistics
import tempfile
import time
from contextlib import ExitStack, closing
from functools import partial

from sqlalchemy import text

from benchmarks.figures import Figure
from memtrade_broker.accounts import service as accounts
from memtrade_broker.forecast.supply import SupplyHistory
from memtrade_broker.leases import candidates, filling
from memtrade_broker.leases import service as leases
from memtrade_broker.ledger import service as ledger
from memtrade_broker.market import Market, Transaction
from memtrade_broker.migrations import migrate
from memtrade_broker.pricing import service as pricing
from memtrade_broker.producers import offers
from memtrade_broker.producers.reputation import TrackRecord
from memtrade_broker.settings import BrokerSettings
from memtrade_broker.tables import LatencyRow, LeaseRow, ProducerRow
from memtrade_protocol.models import LeaseCreate, TransferCreate, Weights

SMALL_MARKET = 100
LARGE_MARKET = 10_000
TIMED_LEASES = 101
COMPARED_LEASES = 20
MEASURED_PRODUCERS = 50
ZONE = "default"


def generate_producer(
    tx: Transaction, number: int, account_id: str, rng: random.Random
) -> ProducerRow:
    """Qualities are independent, which is the hard case for finding the best by index."""
    lendable_slabs = rng.randint(4, 256)
    sellable_slabs = round(lendable_slabs * rng.uniform(0.5, 1))
    bandwidth = rng.choice([1, 5, 10, 25]) * 125_000_000
    producer = ProducerRow(
        last_heartbeat_us=tx.now_us,
        id=f"prod_{number}",
        account_id=account_id,
        name=f"machine {number}",
        zone=ZONE,
        address="10.0.0.1:8471",
        state="active",
        created_us=0,
        heard_us=tx.now_us,
        history=SupplyHistory(tuple((step, sellable_slabs) for step in range(10))),
        lendable_slabs=lendable_slabs,
        sellable_slabs=sellable_slabs,
        leased_slabs=0,
        cpu_idle=round(rng.random(), 2),
        bandwidth=bandwidth,
        traffic=int(bandwidth * rng.random()),
        reserved_bandwidth=0,
        track_record=TrackRecord(
            tx.now_us, rng.randint(0, 1000) * 3600, rng.randint(0, 100) * 3600
        ),
    )
    offers.refresh(producer)
    return producer


def populate(market: Market, producers: int, rng: random.Random) -> str:
    """Returns a funded account, which has measured its latency to some of the producers."""
    migrate(market.database)
    with market.transaction() as tx:
        account = accounts.create(tx, "benchmark")
        ledger.deposit(tx, account, TransferCreate(amount_nanousd=10**15))
        tx.session.add_all(generate_producer(tx, n, account.id, rng) for n in range(producers))
        pricing.open_zone(tx, ZONE)
        tx.session.add_all(
            LatencyRow(
                account_id=account.id,
                producer_id=f"prod_{number}",
                zone=ZONE,
                round_trip_ms=rng.lognormvariate(-1, 0.7),
                measured_us=tx.now_us,
            )
            for number in rng.sample(range(producers), MEASURED_PRODUCERS)
        )
        if not market.database.is_sqlite:
            tx.session.flush()
            tx.session.execute(text("ANALYZE"))  # A running server does this by itself.
        return account.id


def generate_request(rng: random.Random, *, own_weights: bool) -> LeaseCreate:
    weights = {name: rng.random() for name in Weights.model_fields} if own_weights else {}
    return LeaseCreate(slabs=rng.randint(1, 64), duration_seconds=600, weights=Weights(**weights))


def time_lease_ms(market: Market, account_id: str, request: LeaseCreate) -> float:
    started = time.perf_counter()
    with market.transaction() as tx:
        lease_id = leases.create(tx, account_id, request).id
    elapsed_ms = (time.perf_counter() - started) * 1000
    with market.transaction() as tx:
        leases.release(tx, tx.session.get_one(LeaseRow, lease_id))
    return elapsed_ms


def cost_ratio(market: Market, account_id: str, request: LeaseCreate) -> float:
    """The chosen placement's cost over that of scoring every producer."""
    with market.transaction("read") as tx:
        lease = leases.draft(tx, account_id, request)
        demand = filling.demand_of(lease, request.slabs, request.slabs)
        chosen = candidates.search(tx, lease, demand)
        best = candidates.search(tx, lease, demand, width=LARGE_MARKET + 1)
    return chosen.cost / best.cost


def measure() -> list[Figure]:
    rng = random.Random(0)
    with ExitStack() as stack:
        directory = stack.enter_context(tempfile.TemporaryDirectory())
        markets = {}
        for size in (SMALL_MARKET, LARGE_MARKET):
            url = f"{directory}/{size}.db"
            settings = BrokerSettings(database=url, new_producer_share=1)
            market = stack.enter_context(closing(Market(settings)))
            markets[size] = market, populate(market, size, rng)

        times_ms: dict[int, list[float]] = {size: [] for size in markets}
        for number in range(TIMED_LEASES):
            request = generate_request(rng, own_weights=number % 2 == 1)
            for size in rng.sample(list(markets), len(markets)):
                times_ms[size].append(time_lease_ms(*markets[size], request))
        small_ms, large_ms = (statistics.median(samples) for samples in times_ms.values())
        times = f"{large_ms:.1f} ms against {small_ms:.1f} ms, on SQLite"
        figures = [
            Figure("placing among 10,000 / among 100", large_ms / small_ms, times, at_most=3)
        ]
        compare = partial(cost_ratio, *markets[LARGE_MARKET])
        for weights in ("equal", "random"):
            ratios = [
                compare(generate_request(rng, own_weights=weights == "random"))
                for _ in range(COMPARED_LEASES)
            ]
            name = f"its cost / exhaustive search, {weights} weights"
            figures.append(Figure(name, statistics.mean(ratios), f"worst {max(ratios):.3f}"))
        return figures
