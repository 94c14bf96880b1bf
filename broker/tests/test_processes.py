"""`memtrade broker` as real processes on the real clock."""

import json
import os
import socket
import subprocess
import sys
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing

import pytest

from broker.tests.world import Tenants, audit, shared_wish, wish
from memtrade_broker.market import Market
from memtrade_broker.settings import BrokerSettings
from memtrade_protocol.errors import BrokerError, BrokerUnavailable

COMMAND = [sys.executable, "-m", "memtrade_cli", "broker"]
SLAB_HOUR_NANOUSD = 25_000


def run(*arguments):
    return subprocess.run([*COMMAND, *arguments], capture_output=True, text=True, timeout=120)


@pytest.fixture
def launch():
    with ExitStack() as stack:

        def start(database, listen="127.0.0.1:0", **settings):
            settings = {"new_producer_share": "100%", "heartbeat_timeout": "10m"} | settings
            process = subprocess.Popen(
                [*COMMAND, "serve", "--database", database, "--listen", listen],
                env=os.environ | {f"MEMTRADE_{name.upper()}": v for name, v in settings.items()},
                stdout=subprocess.PIPE,
                text=True,
            )
            stack.enter_context(process)
            stack.callback(process.kill)
            return process

        yield start


def url_of(process):
    line = process.stdout.readline()
    assert line.startswith("listening on http://127.0.0.1:")
    return line.split()[-1]


def operator_token(database):
    return json.loads(run("init", "--json", "--database", database).stdout)["operator_token"]


def race(clients, request, key=None):
    def create(client):
        while True:
            try:
                return client.create_lease(request, idempotency_key=key).id
            except BrokerError as refusal:
                return refusal.status
            except BrokerUnavailable:
                time.sleep(0.1)

    with ThreadPoolExecutor(50) as threads:
        return Counter(threads.map(create, clients * (50 // len(clients))))


def test_two_brokers_on_one_database_sell_nothing_twice(launch, empty_database):
    brokers = [launch(empty_database) for _ in range(2)]  # Both find it empty.
    urls = [url_of(broker) for broker in brokers]
    with closing(Tenants(urls[0], operator_token(empty_database))) as market:

        def through_both(client):
            return [market.connect(client.token, url) for url in urls]

        machine, rich = market.machine(10), through_both(market.consumer())
        outcomes = race(rich, wish(1, 3600))
        assert (outcomes.pop(409), len(outcomes), machine.show().leased_slabs) == (40, 10, 10)

        market.machine(100)
        poor = through_both(market.consumer(3 * SLAB_HOUR_NANOUSD))
        assert race(poor, wish(1, 3600))[402] == 47
        assert poor[0].account().balance_nanousd == 0

        ((lease_id, replies),) = race(rich, wish(1, 3600), key="once").items()
        assert (replies, len(list(rich[0].leases()))) == (50, 11)

        market.redis_machine(4)
        workers = through_both(market.consumer())
        for _ in range(2):  # A name that is new, and then one whose lease has ended.
            ((shared_id, replies),) = race(workers, shared_wish(2)).items()
            assert (replies, [it.id for it in workers[0].leases("active")]) == (50, [shared_id])
            workers[1].release_lease(shared_id)

        with ThreadPoolExecutor(1) as threads:
            version = rich[0].lease(lease_id).version
            poll = threads.submit(rich[0].lease, lease_id, after_version=version, wait_seconds=60)
            time.sleep(0.3)  # Lets the poll start waiting. It must see the change either way.
            rich[1].release_lease(lease_id)
            assert poll.result(30).state == "ended"
    with closing(Market(BrokerSettings(database=empty_database))) as opened:
        audit(opened)


@pytest.mark.parametrize("backend", ["sqlite"])
def test_a_killed_broker_resumes_on_its_port_and_sigterm_ends_long_polls(launch, database):
    broker = launch(database)
    with closing(Tenants(url_of(broker), operator_token(database))) as market:
        market.machine(4)
        consumer = market.consumer()
        lease = consumer.create_lease(wish(1))
        broker.kill()
        broker.wait()
        broker = launch(database, listen=market.url.removeprefix("http://"))
        assert url_of(broker) == market.url
        assert consumer.lease(lease.id).grants == lease.grants

        with socket.create_connection(("127.0.0.1", market.http.base_url.port), 30) as poll:
            poll.sendall(
                f"GET /v1/leases/{lease.id}?after_version=99&wait_seconds=60 HTTP/1.1\r\n"
                f"Host: broker\r\nAuthorization: Bearer {consumer.token}\r\n\r\n".encode()
            )
            consumer.account()  # The poll was sent first, so by now it has been read.
            broker.terminate()
            assert poll.recv(12) == b"HTTP/1.1 200"
        assert (broker.wait(30), broker.stdout.read()) == (0, "")


def test_expected_failures_are_one_line(tmp_path):
    database = str(tmp_path / "broker.db")
    first = operator_token(database)
    assert (tmp_path / "broker.db").stat().st_mode & 0o777 == 0o600
    again = run("init", "--database", database, "--new-token", "--json")
    assert json.loads(again.stdout)["operator_token"] != first
    (tmp_path / "notes.txt").write_text("not a database " * 100)
    with socket.create_server(("127.0.0.1", 0)) as taken:
        address = f"127.0.0.1:{taken.getsockname()[1]}"
        failures = {
            "--new-token": run("init", "--database", database),
            "--listen": run("serve", "--database", database, "--listen", address),
            "not a database": run("migrate", "--database", str(tmp_path / "notes.txt")),
        }
    for words, done in failures.items():
        assert (done.returncode, done.stdout, done.stderr.count("\n")) == (1, "", 1)
        assert words in done.stderr
