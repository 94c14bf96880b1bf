"""Runs real brokers on a real PostgreSQL under a simulated fleet, through three phases."""

import math
import os
import random
import subprocess
import sys
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from sqlalchemy import func, select

from benchmarks.figures import Figure
from benchmarks.fleet import agents, growth
from benchmarks.fleet.population import Population, end_a_step, populate
from benchmarks.peers import cpu_seconds, resident_bytes
from memtrade_broker.forecast.outlook import STEP_SECONDS
from memtrade_broker.market import Market
from memtrade_broker.settings import BrokerSettings
from memtrade_broker.tables import EventRow
from memtrade_protocol.client import BrokerClient
from memtrade_protocol.errors import MemtradeError
from memtrade_protocol.models import LeaseCreate
from tests.support.postgres import find_programs, postgres_server

# Each has two connections, and many machines allow a process under 20,000 files.
PRODUCERS_PER_REPLICA = 5000
WARM_UP_SECONDS = agents.ARRIVAL_SECONDS + 25
ALONE_SECONDS = 30
START_SECONDS = 10
LEASES_PER_SECOND = 4
HELD_SECONDS = 2


@dataclass
class Phase:
    started: float
    ended: float = 0
    cpu_seconds: dict[str, float] = field(default_factory=dict)
    counters: tuple[int, ...] = ()
    lease_seconds: list[float] = field(default_factory=list)
    """Infinite for one that failed."""


@dataclass
class Run:
    replicas: int
    refresh_cpu_seconds: float
    log: agents.Log
    phases: list[Phase]
    """Heartbeats alone, then with leasing, then also with the end of a forecast step."""
    broker_bytes: int
    lost_producers: int
    growth: list[Figure]


def run(producers: int, seconds: float) -> Run:
    if find_programs() is None:
        raise SystemExit("this benchmark needs PostgreSQL: sudo apt-get install postgresql")
    replicas, log = math.ceil(producers / PRODUCERS_PER_REPLICA), agents.Log()
    with postgres_server(fsync=True) as postgres:
        database = postgres.create_database()
        with closing(Market(BrokerSettings(database=database))) as market:
            fleet = populate(market, producers)
            sizes = growth.table_bytes(market)
            _pass_a_step_end_within(START_SECONDS + WARM_UP_SECONDS + ALONE_SECONDS + seconds)
            with ExitStack() as stack:
                pids, clients = _start(stack, database, fleet, replicas, log)
                phases = _phases(market, fleet, clients, pids, seconds)
                broker_bytes = sum(map(resident_bytes, pids["brokers"]))
                with market.transaction("read") as tx:
                    losses = select(func.count()).where(EventRow.type == "producer.lost")
                    lost = tx.session.execute(losses).scalar_one()
            grown = growth.figures(market, sizes, sum(len(it.lease_seconds) for it in phases))
    return Run(replicas, fleet.refresh_cpu_seconds, log, phases, broker_bytes, lost, grown)


def _start(
    stack: ExitStack, database: str, fleet: Population, replicas: int, log: agents.Log
) -> tuple[dict[str, list[int]], list[BrokerClient]]:
    """The agents are ready first, since their silence counts from the brokers' start."""
    shares = (fleet.identities[number::replicas] for number in range(replicas))
    groups = [stack.enter_context(agents.ready(share, log)) for share in shares]
    brokers = [stack.enter_context(_broker(database)) for _ in range(replicas)]
    clients = []
    for broker, (_, start_agents) in zip(brokers, groups, strict=True):
        if not (broker.stdout and (listening := broker.stdout.readline())):
            raise SystemExit("a broker did not start")
        url = listening.split()[-1]
        start_agents(int(url.rpartition(":")[2]))
        clients.append(stack.enter_context(BrokerClient(url, fleet.consumer_token)))
    return {"brokers": [it.pid for it in brokers], "agents": [pid for pid, _ in groups]}, clients


def _phases(
    market: Market,
    fleet: Population,
    clients: list[BrokerClient],
    pids: dict[str, list[int]],
    seconds: float,
) -> list[Phase]:
    time.sleep(WARM_UP_SECONDS)
    with _measuring(market, pids) as alone:
        time.sleep(ALONE_SECONDS)
    with _measuring(market, pids) as leasing:
        leasing.lease_seconds = _lease(clients, seconds)
    if not _pass_a_step_end_within(START_SECONDS + seconds):
        end_a_step(market, fleet.identities)
    with _measuring(market, pids) as step_end:
        step_end.lease_seconds = _lease(clients, seconds)
    return [alone, leasing, step_end]


def _pass_a_step_end_within(seconds: float) -> bool:
    """Waits for the clock's, if one is that near, so that only the last phase has one."""
    if is_near := (left_seconds := -time.time() % STEP_SECONDS) < seconds:
        time.sleep(left_seconds)
    return is_near


@contextmanager
def _broker(database: str) -> Iterator[subprocess.Popen[str]]:
    command = [sys.executable, "-m", "memtrade_cli", "broker", "serve", "--listen", "127.0.0.1:0"]
    variables = {name: it for name, it in os.environ.items() if not name.startswith("MEMTRADE_")}
    variables["MEMTRADE_DATABASE"] = database
    with subprocess.Popen(command, env=variables, stdout=subprocess.PIPE, text=True) as broker:
        try:
            yield broker
        finally:
            broker.kill()


@contextmanager
def _measuring(market: Market, pids: dict[str, list[int]]) -> Iterator[Phase]:
    def read_cpu() -> dict[str, float]:
        groups = pids | {"database": _database_pids(market)}
        return {name: sum(map(cpu_seconds, group)) for name, group in groups.items()}

    counters, cpu = growth.counters(market), read_cpu()
    phase = Phase(time.monotonic())
    yield phase
    phase.cpu_seconds = {name: used - cpu[name] for name, used in read_cpu().items()}
    phase.ended = time.monotonic()
    phase.counters = tuple(b - a for a, b in zip(counters, growth.counters(market), strict=True))


def _database_pids(market: Market) -> list[int]:
    with market.transaction("read") as tx:
        backend = tx.session.scalar(select(func.pg_backend_pid()))
    server = int(Path(f"/proc/{backend}/stat").read_text().rpartition(")")[2].split()[1])
    return [server, *map(int, Path(f"/proc/{server}/task/{server}/children").read_text().split())]


def _lease(clients: list[BrokerClient], seconds: float) -> list[float]:
    """On a fixed schedule, and timed from it, so that a stall counts against every lease due."""

    def lease_once(due: float) -> float:
        client = random.choice(clients)
        time.sleep(max(due - time.monotonic(), 0))
        try:
            request = LeaseCreate(slabs=random.randint(1, 64), duration_seconds=600)
            lease = client.create_lease(request)
            took_seconds = time.monotonic() - due
            time.sleep(HELD_SECONDS)
            client.release_lease(lease.id)
        except MemtradeError:
            return math.inf
        return took_seconds

    started = time.monotonic()
    times = [started + n / LEASES_PER_SECOND for n in range(math.ceil(seconds * LEASES_PER_SECOND))]
    with ThreadPoolExecutor(len(times)) as threads:
        return list(threads.map(lease_once, times))
