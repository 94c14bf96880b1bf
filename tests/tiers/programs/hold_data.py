"""Runs in the guest. Holds a cache and a region on the transport in its argument.

At each SIGUSR1 it checks all that it last wrote, writes everything anew, checks that, and prints
its stats as a line of JSON. A miss or a wrong byte ends it.
"""

import dataclasses
import json
import random
import signal
import sys

import memtrade

PATIENT = "60s"
REGION_BYTES = 1 << 20
VALUE_SIZES_BYTES = [1, 100, 1024, 4097] * 25 + [300_000]


def check(cache, region, values, pages):
    assert [cache.get(key) for key in values] == list(values.values()), cache.stats()
    assert cache.get_many(values) == list(values.values()), cache.stats()
    assert bytes(region.buffer) == pages, region.stats()


def hold(client, transport):
    options = {"transport": transport, "timeout": PATIENT}
    cache = client.cache("64MiB", **options)
    # With no second copy, a page can only have come back from its slab.
    region = client.region(
        REGION_BYTES, local="256KiB", durability="replicas:1", spill="none", pool=0, **options
    )
    values, pages = {}, bytes(REGION_BYTES)
    print(json.dumps({"cache": cache.lease_id, "region": region.stats().lease_id}), flush=True)
    while signal.sigwait([signal.SIGUSR1]):
        check(cache, region, values, pages)
        values = {str(key): random.randbytes(size) for key, size in enumerate(VALUE_SIZES_BYTES)}
        region.buffer[:] = pages = random.randbytes(REGION_BYTES)
        assert cache.set_many(values) == len(values)
        assert cache.sync(PATIENT)
        check(cache, region, values, pages)
        stats = {"cache": cache.stats(), "region": region.stats()}
        print(json.dumps(stats, default=dataclasses.asdict), flush=True)


signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR1])
with memtrade.Client() as market:
    hold(market, sys.argv[1])
