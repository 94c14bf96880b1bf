"""How long a full 512 MiB store takes to give 256 MiB back to the kernel: slabd against Redis.

The clock runs from the order to shrink until the resident size in /proc has fallen that far.
Both stores are written in 1 KiB values.
"""

import math
import os
import statistics
import threading
import time
from collections.abc import Callable
from typing import Any

import redis

from benchmarks.figures import Figure
from benchmarks.peers import redis_server, resident_bytes
from memtrade_producer.slabd import Slabd, watch_for
from memtrade_protocol.models import Assignment
from memtrade_protocol.units import GIB, KIB, MIB, SLAB_BYTES
from tests.support.slab_client import SlabClient

STORE_BYTES = 512 * MIB
GIVEN_BYTES = 256 * MIB
# Resident size wobbles by a few buffers; a store within this much of the goal has met it.
TOLERANCE_BYTES = MIB
VALUE_BYTES = KIB
ROUNDS = 3
GIVE_UP_SECONDS = 30.0
TARGET_RATIO = 1 / 20

# Evict without pausing, in the cheapest way, and defragment with as much CPU as Redis allows.
EVICTION_SETTINGS = {
    "maxmemory-policy": "allkeys-random",
    "maxmemory-eviction-tenacity": 100,
    "lazyfree-lazy-eviction": "no",
    "hz": 100,
}
DEFRAG_SETTINGS = {
    "active-defrag-ignore-bytes": 1,
    "active-defrag-threshold-lower": 0,
    "active-defrag-threshold-upper": 1,
    "active-defrag-cycle-min": 99,
    "active-defrag-cycle-max": 99,
    "activedefrag": "yes",
}
# Without this, jemalloc keeps freed pages for ten seconds.
ALLOCATOR_SETTINGS = dict.fromkeys(
    ["MALLOC_CONF", "JE_MALLOC_CONF"], "dirty_decay_ms:0,muzzy_decay_ms:0"
)
# Evicting a tenth more than is asked for leaves Redis room for what it cannot compact.
REDIS_MAXMEMORY_BYTES = STORE_BYTES - GIVEN_BYTES - GIVEN_BYTES // 10


def _time_giving_back(pid: int, shrink: Callable[[], object]) -> float:
    """Infinite if the process never gets there."""
    goal_bytes = resident_bytes(pid) - GIVEN_BYTES + TOLERANCE_BYTES
    order = threading.Thread(target=shrink)
    started = time.perf_counter()
    order.start()
    try:
        while resident_bytes(pid) > goal_bytes:
            if time.perf_counter() - started > GIVE_UP_SECONDS:
                return math.inf
            time.sleep(0.0005)
        return time.perf_counter() - started
    finally:
        order.join()


def _slabd_seconds() -> float:
    slab_ids = list(range(STORE_BYTES // SLAB_BYTES))
    grant = Assignment(
        grant_id="bench",
        lease_id="bench",
        account_id="bench",
        secret=os.urandom(32).hex(),
        slab_ids=slab_ids,
        revocations=[],
        expires_in_seconds=600,
        bandwidth_bytes_per_second=None,
    )
    value = os.urandom(VALUE_BYTES)
    slabd = Slabd("127.0.0.1:0", 100 * GIB, watch_for([], 0))
    try:
        slabd.assign([grant], len(slab_ids))
        with SlabClient(slabd.address, grant.grant_id, grant.secret) as client:
            for slab_id in slab_ids:
                for start in range(0, SLAB_BYTES, MIB):
                    offsets = range(start, start + MIB, VALUE_BYTES)
                    client.write_many([(slab_id, offset, value) for offset in offsets])
            assert resident_bytes(slabd.pid) >= STORE_BYTES
            keep_slabs = (STORE_BYTES - GIVEN_BYTES) // SLAB_BYTES
            return _time_giving_back(slabd.pid, lambda: slabd.shrink(keep_slabs, 0))
    finally:
        slabd.stop()


def _redis_round() -> dict[str, Any]:
    value = os.urandom(VALUE_BYTES)
    with redis_server(ALLOCATOR_SETTINGS) as server:
        pid, client, keys = server.pid, server.client, 0
        while client.info("memory")["used_memory"] < STORE_BYTES:
            client.mset({f"key:{index}": value for index in range(keys, keys + 1000)})
            keys += 1000
        for name, setting in EVICTION_SETTINGS.items():
            client.config_set(name, setting)
        can_defragment = True
        try:
            for name, setting in DEFRAG_SETTINGS.items():
                client.config_set(name, setting)
        except redis.ResponseError:
            can_defragment = False
        full_bytes = resident_bytes(pid)
        seconds = _time_giving_back(
            pid, lambda: client.config_set("maxmemory", REDIS_MAXMEMORY_BYTES)
        )
        return {
            "seconds": seconds,
            "version": client.info("server")["redis_version"],
            "can_defragment": can_defragment,
            "given_bytes": full_bytes - resident_bytes(pid),
        }


def measure() -> list[Figure]:
    """Medians of interleaved rounds. If Redis never gets there, the ratio is an upper bound."""
    ours, theirs = [], []
    for _ in range(ROUNDS):
        ours.append(_slabd_seconds())
        theirs.append(_redis_round())
    slabd_seconds = statistics.median(ours)
    typical = sorted(theirs, key=lambda each: each["seconds"])[ROUNDS // 2]
    peer = f"Redis {typical['version']} {typical['seconds']:.2f} s"
    if math.isinf(typical["seconds"]):
        peer = (
            f"Redis {typical['version']} never got there: "
            f"{typical['given_bytes'] // MIB} MiB after {GIVE_UP_SECONDS:g} s"
        )
    if not typical["can_defragment"]:
        peer += "; this build cannot defragment, so it is not Redis at its best"
    ratio = slabd_seconds / min(typical["seconds"], GIVE_UP_SECONDS)
    detail = f"slabd {slabd_seconds * 1000:.1f} ms, {peer}"
    return [Figure("giving back 256 MiB, time over Redis's", ratio, detail, at_most=TARGET_RATIO)]
