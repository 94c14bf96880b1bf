"""Starts real broker processes, and races requests through two of them."""

import os
import subprocess
import sys
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager

from broker.tests.world import shared_wish, wish
from memtrade_protocol.errors import BrokerError, BrokerUnavailable

COMMAND = [sys.executable, "-m", "memtrade_cli", "broker"]
SLAB_HOUR_NANOUSD = 25_000
RACERS = 20


@contextmanager
def launcher():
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


def race(clients, request, key=None):
    def create(client):
        while True:
            try:
                return client.create_lease(request, idempotency_key=key).id
            except BrokerError as refusal:
                return refusal.status
            except BrokerUnavailable:
                time.sleep(0.1)

    with ThreadPoolExecutor(RACERS) as threads:
        return Counter(threads.map(create, clients * (RACERS // len(clients))))


def check_races(market, urls, slab_hour_nanousd=SLAB_HOUR_NANOUSD):
    """For the last slabs, the last funds, one Idempotency-Key and one name; then a long poll."""

    def through_both(client):
        return [market.connect(client.token, url) for url in urls]

    machine, rich = market.machine(10), through_both(market.consumer())
    outcomes = race(rich, wish(1, 3600))
    assert (outcomes.pop(409), len(outcomes), machine.show().leased_slabs) == (RACERS - 10, 10, 10)

    market.machine(100)
    poor = through_both(market.consumer(3 * slab_hour_nanousd))
    assert race(poor, wish(1, 3600))[402] == RACERS - 3
    assert poor[0].account().balance_nanousd == 0

    ((lease_id, replies),) = race(rich, wish(1, 3600), key="once").items()
    assert (replies, len(list(rich[0].leases()))) == (RACERS, 11)

    market.redis_machine(4)
    workers = through_both(market.consumer())
    for _ in range(2):  # A name that is new, and then one whose lease has ended.
        ((shared_id, replies),) = race(workers, shared_wish(2)).items()
        assert (replies, [it.id for it in workers[0].leases("active")]) == (RACERS, [shared_id])
        workers[1].release_lease(shared_id)

    with ThreadPoolExecutor(1) as threads:
        version = rich[0].lease(lease_id).version
        poll = threads.submit(rich[0].lease, lease_id, after_version=version, wait_seconds=60)
        time.sleep(0.3)  # Lets the poll start waiting. It must see the change either way.
        rich[1].release_lease(lease_id)
        assert poll.result(30).state == "ended"
