"""From asking for a lease to reading a value back from it, on an idle local market."""

import statistics
import time

import memtrade
from benchmarks.figures import Figure
from benchmarks.peers import one_producer_market

ROUNDS = 9
IDLE_SECONDS = 0.7


def measure() -> Figure:
    seconds = []
    with one_producer_market() as market:
        for _ in range(ROUNDS):
            time.sleep(IDLE_SECONDS)
            started = time.perf_counter()
            with (
                memtrade.Client(market.url, market.consumer_token) as client,
                client.cache("64MiB") as cache,
            ):
                cache.set("key", b"value")
                # Once it is remote, a read can only come from the producer.
                if not (cache.sync() and cache.get("key", timeout="5s") == b"value"):
                    raise SystemExit("a new cache did not give back its first value")
                seconds.append(time.perf_counter() - started)
    detail = f"the slowest of {ROUNDS}; median {statistics.median(seconds):.3f}"
    return Figure("asking for a lease to the first read, s", max(seconds), detail, at_most=1)
