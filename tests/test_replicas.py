"""Two real brokers on one real PostgreSQL: one is killed, and then the database crashes."""

import itertools
import os
import signal
import threading
import time
import uuid
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import httpx
import psycopg

from broker.tests.brokers import check_races, launcher, url_of
from broker.tests.world import Tenants, audit, wish
from memtrade_broker.accounts.service import issue_operator_token
from memtrade_broker.market import Market
from memtrade_broker.settings import BrokerSettings
from tests.support.consumer import wait_until
from tests.support.postgres import postgres_server

ZONE = "contested"
MACHINES = 2
SLABS_EACH = 5
TRADERS = 6
LEASES_PER_PHASE = 8
WAIT_SECONDS = 60


class Traders:
    """Want more than there is. Like a load balancer, they try each replica until one answers."""

    def __init__(self, http, urls, token):
        self._http, self._urls, self._token = http, itertools.cycle(urls), token
        self._lock = threading.Lock()
        self.stop = threading.Event()
        self.acknowledged = set()
        self.held = {}
        self.replies = Counter()

    def send(self, method, path, **options):
        headers = {"Authorization": f"Bearer {self._token}", "Idempotency-Key": uuid.uuid4().hex}
        deadline = time.monotonic() + WAIT_SECONDS
        while time.monotonic() < deadline:
            try:
                url = f"{next(self._urls)}/v1{path}"
                reply = self._http.request(method, url, headers=headers, **options)
            except httpx.TransportError:
                self.replies["unreachable"] += 1
                continue
            self.replies[reply.status_code] += 1
            if reply.status_code != 503:
                return reply
            time.sleep(0.05)
        raise TimeoutError(f"no replica answered {method} {path}")

    def lease(self, slabs):
        reply = self.send("POST", "/leases", json=wish(slabs, 3600, zone=ZONE).model_dump())
        if reply.status_code == 409:
            return None
        assert reply.status_code == 201, reply.text
        lease = reply.json()
        with self._lock:
            self.acknowledged.add(lease["id"])
            self.held[lease["id"]] = Counter(
                {g["producer_id"]: g["slabs"] for g in lease["grants"]}
            )
            assert max(sum(self.held.values(), Counter()).values()) <= SLABS_EACH
        return lease["id"]

    def release(self, lease_id):
        with self._lock:
            del self.held[lease_id]
        assert self.send("DELETE", f"/leases/{lease_id}").json()["end_reason"] == "released"

    def trade(self, number):
        mine = []
        while not self.stop.is_set():
            if lease_id := self.lease(1 + number % 2):
                mine.append(lease_id)
            elif mine:
                self.release(mine.pop(0))
            else:
                self.stop.wait(0.05)


def crash(postgres):
    """No checkpoint and no farewell, so it comes back through its write-ahead log."""
    with psycopg.connect(postgres.url) as connection:
        (lock_file,) = connection.execute("SELECT pg_read_file('postmaster.pid')").fetchone()
    os.kill(int(lock_file.split()[0]), signal.SIGQUIT)
    postgres.stop()


def trade_through_failures(traders, machines, doomed, postgres):
    with ThreadPoolExecutor(TRADERS) as threads:
        running = [threads.submit(traders.trade, number) for number in range(TRADERS)]

        def trade_for_a_while():
            goal = len(traders.acknowledged) + LEASES_PER_PHASE

            def is_enough():
                for machine in machines:
                    machine.beat()
                return len(traders.acknowledged) >= goal or any(it.done() for it in running)

            wait_until(is_enough, WAIT_SECONDS)

        try:
            trade_for_a_while()
            doomed.kill()
            trade_for_a_while()
            refusals = traders.replies[503]
            crash(postgres)
            wait_until(lambda: traders.replies[503] > refusals)
            postgres.start()
            trade_for_a_while()
        finally:
            traders.stop.set()
        for trader in running:
            trader.result()


def test_no_slab_is_sold_twice_and_no_lease_or_money_is_lost():
    with postgres_server() as postgres, launcher() as launch:
        database = postgres.create_database()
        brokers = [launch(database, price="1", zone="default") for _ in range(2)]
        urls = [url_of(broker) for broker in brokers]  # Both found it empty.
        with closing(Market(BrokerSettings(database=database))) as direct:
            with direct.transaction() as tx:
                token = issue_operator_token(tx)
            with closing(Tenants(urls[0], token)) as market:
                check_races(market, urls, slab_hour_nanousd=10**9 // 16)
                machines = [market.machine(SLABS_EACH, zone=ZONE) for _ in range(MACHINES)]
                consumer = market.consumer()
                traders = Traders(market.http, urls, consumer.token)
                trade_through_failures(traders, machines, brokers[1], postgres)
                check_outcome(market, consumer, traders, machines)
            audit(direct)


def check_outcome(market, consumer, traders, machines):
    assert all(traders.replies[kind] for kind in (201, 409, 503, "unreachable"))
    while traders.lease(1):
        pass
    assert sum(traders.held.values(), Counter()) == {it.id: SLABS_EACH for it in machines}
    # Every acknowledged lease is there, and no retry has made a second.
    leases = list(consumer.leases())
    assert {lease.id for lease in leases} == traders.acknowledged
    assert traders.held == {
        lease.id: {grant.producer_id: grant.slabs for grant in lease.grants}
        for lease in leases
        if lease.state == "active"
    }

    # The survivor has taken over the background work.
    for lease_id in list(traders.held):
        traders.release(lease_id)
    brief = consumer.create_lease(wish(1, 1, zone=ZONE))
    wait_until(lambda: consumer.lease(brief.id).end_reason == "expired")
    ends = Counter(it.lease_id for it in consumer.events() if it.type == "lease.ended")
    assert ends == dict.fromkeys([*traders.acknowledged, brief.id], 1)

    account = consumer.account()
    assert (account.held_nanousd, account.balance_nanousd + account.spent_nanousd) == (0, 10**12)
    assert account.spent_nanousd > 0
    assert sum(entry.amount_nanousd for entry in market.operator.ledger()) == 0
