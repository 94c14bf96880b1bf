"""`memtrade broker` as real processes on the real clock."""

import json
import socket
import subprocess
from contextlib import closing

import pytest

from broker.tests.brokers import COMMAND, check_races, launcher, url_of
from broker.tests.world import Tenants, audit, wish
from memtrade_broker.market import Market
from memtrade_broker.settings import BrokerSettings


def run(*arguments):
    return subprocess.run([*COMMAND, *arguments], capture_output=True, text=True, timeout=120)


@pytest.fixture
def launch():
    with launcher() as start:
        yield start


def operator_token(database):
    return json.loads(run("init", "--json", "--database", database).stdout)["operator_token"]


@pytest.mark.parametrize("backend", ["sqlite"])  # tests/test_replicas.py has PostgreSQL.
def test_two_brokers_on_one_database_sell_nothing_twice(launch, empty_database):
    brokers = [launch(empty_database) for _ in range(2)]  # Both find it empty.
    urls = [url_of(broker) for broker in brokers]
    with closing(Tenants(urls[0], operator_token(empty_database))) as market:
        check_races(market, urls)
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
