"""`memtrade up` and the local market behind it."""

import json
import os
import signal
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from memtrade_cli.children import ChildFailed
from memtrade_protocol.client import BrokerClient
from tests.support.commands import DEADLINE_SECONDS, MEMTRADE, Shell, eventually, is_running

EXAMPLE = """
import memtrade
with memtrade.Client() as market, market.cache("64MiB", timeout="30s") as cache:
    cache.set("greeting", b"hello")
    print(cache.get("greeting"))
"""


class Up:
    def __init__(self, directory, output_path, variables):
        self.output_path = output_path
        flags = ["--dir", directory, "--producers", "2", "--lend", "128MiB", "--port", "0"]
        with output_path.open("w") as output:
            self.process = subprocess.Popen(
                [*MEMTRADE, "up", *flags], env=os.environ | variables, stdout=output, stderr=output
            )
        self.description_path = directory / "market.json"

    def wait_until_ready(self):
        eventually(lambda: "MEMTRADE_TOKEN=" in self.output() or self.process.poll() is not None)
        assert self.process.poll() is None, self.output()
        self.market = json.loads(self.description_path.read_text())
        self.pids = [self.market["broker_pid"], *(each["pid"] for each in self.market["producers"])]
        self.shell = Shell(
            MEMTRADE_URL=self.market["url"], MEMTRADE_TOKEN=self.market["consumer_token"]
        )
        return self

    def output(self):
        return self.output_path.read_text()

    def stop(self, signal_number):
        self.process.send_signal(signal_number)
        return self.process.wait(DEADLINE_SECONDS)


@pytest.fixture
def directory(tmp_path):
    return tmp_path / "my [market] 100%?"


@pytest.fixture
def up(directory, tmp_path):
    started = []

    def start(**variables):
        started.append(Up(directory, tmp_path / f"output-{len(started)}", variables))
        return started[-1].wait_until_ready()

    yield start
    for each in started:
        each.stop(signal.SIGKILL)


def test_pasted_output_runs_the_example_whatever_the_users_own_settings(up, tmp_path):
    (tmp_path / "memtrade").mkdir()
    (tmp_path / "memtrade/config.toml").write_text("not TOML")
    running = up(
        MEMTRADE_CONFIG="", XDG_CONFIG_HOME=str(tmp_path), MEMTRADE_PRICE="dear", memtrade_zone="?"
    )
    assert running.description_path.stat().st_mode & 0o777 == 0o600
    for token in running.market["operator_token"], running.market["consumer_token"]:
        assert f" {running.market['url']}/#token={token}\n" in running.output()
    script = f'{running.output()}\n"$0" -c "$1"'
    printed = subprocess.check_output(["bash", "-ec", script, sys.executable, EXAMPLE], text=True)
    assert printed == "b'hello'\n"


def test_the_same_directory_resumes_the_same_market(up, directory):
    first = up()
    assert "already running" in Shell().complaint("up", "--dir", directory, "--port", 0)
    lease = first.shell.json("lease", "create", "64MiB")
    first.shell.run("lease", "release", lease["id"])
    account = first.shell.json("account")
    assert first.stop(signal.SIGINT) == 0
    assert not any(map(is_running, first.pids))
    assert not first.description_path.exists()
    other = f"sqlite:///{directory.parent}/other.db"
    complaint = Shell().complaint("up", "--dir", directory, "--port", 0, "--database", other)
    assert "another database" in complaint

    second = up()
    assert second.shell.json("account") == account
    assert second.market["operator_token"] == first.market["operator_token"]
    ids = [[each["id"] for each in run.market["producers"]] for run in (first, second)]
    assert ids[0] == ids[1]
    assert second.shell.json("lease", "create", "256MiB")["granted_slabs"] == 4
    assert second.stop(signal.SIGTERM) == 0


def test_a_dead_child_is_reported_and_the_rest_go_on(up):
    running = up()
    broker, first_producer, second_producer = running.pids
    os.kill(first_producer, signal.SIGKILL)
    eventually(lambda: f"producer-1 (pid {first_producer}) was ended" in running.output())
    assert running.shell.json("account")["name"] == "consumer"
    os.kill(broker, signal.SIGKILL)
    eventually(lambda: f"broker (pid {broker}) was ended" in running.output())
    assert is_running(second_producer)
    assert running.process.poll() is None


def test_nothing_outlives_a_killed_market(up):
    running = up()
    slabds = [
        Shell().json("producer", "status", "--state-dir", producer["state_dir"])["slabd_pid"]
        for producer in running.market["producers"]
    ]
    assert all(map(is_running, running.pids + slabds))
    running.stop(signal.SIGKILL)
    eventually(lambda: not any(map(is_running, running.pids + slabds)))
    assert up().shell.json("price")["producers"] == 2


def test_another_markets_database_is_not_taken_over(directory, tmp_path):
    database = f"sqlite:///{tmp_path}/real.db"
    Shell().run("broker", "init", "--database", database)
    complaint = Shell().complaint("up", "--dir", directory, "--port", 0, "--database", database)
    assert "use an empty database" in complaint


def test_a_taken_port_gets_one_line(directory):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        assert f"port {port}" in Shell().complaint("up", "--dir", directory, "--port", port)


def test_a_child_that_cannot_start_gives_its_reason_and_frees_the_directory(start_market, tmp_path):
    with pytest.raises(ChildFailed, match=r"producer-1 could not start.*'soon' is not a duration"):
        start_market(tmp_path, producers=1, producer_settings={"notice": "soon"})
    assert start_market(tmp_path, producers=1).producers[0].id


def test_children_restart_in_place_even_from_a_passing_thread(start_market):
    market = start_market(producers=1)
    url, producer_id = market.url, market.producers[0].id
    market.kill_producer(producer_id)
    market.kill_broker()
    with ThreadPoolExecutor() as passing:
        passing.submit(market.start_broker).result()
    market.start_producer(0)
    with BrokerClient(url, market.operator_token) as broker:
        assert [(each.id, each.state) for each in broker.producers()] == [(producer_id, "active")]
    assert json.loads(market.description_path.read_text())["broker_pid"] == market.broker_pid
