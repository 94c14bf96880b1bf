"""How long a full 512 MiB store takes to give 256 MiB back to the kernel: slabd against Redis.

The clock runs from the order to shrink until the resident size in /proc has fallen that far.
Both stores are written in 1 KiB values. Run it with `python -m benchmarks.give_back`.
"""

import contextlib
import math
import os
import shutil
import socket
import statistics
import subprocess
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import redis

from benchmarks.figures import Figure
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
FETCHED_SERVERS = Path(__file__).parents[1] / ".tools/bin"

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
# Evicting a tenth more than is asked for leaves Redis room for what it cannot compact.
REDIS_MAXMEMORY_BYTES = STORE_BYTES - GIVEN_BYTES - GIVEN_BYTES // 10


def _resident_bytes(pid: int) -> int:
    return int(Path(f"/proc/{pid}/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")


def _time_giving_back(pid: int, shrink: Callable[[], object]) -> float:
    """Infinite if the process never gets there."""
    goal_bytes = _resident_bytes(pid) - GIVEN_BYTES + TOLERANCE_BYTES
    order = threading.Thread(target=shrink)
    started = time.perf_counter()
    order.start()
    try:
        while _resident_bytes(pid) > goal_bytes:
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
            assert _resident_bytes(slabd.pid) >= STORE_BYTES
            keep_slabs = (STORE_BYTES - GIVEN_BYTES) // SLAB_BYTES
            return _time_giving_back(slabd.pid, lambda: slabd.shrink(keep_slabs, 0))
    finally:
        slabd.stop()


@contextlib.contextmanager
def _redis_server(executable: str) -> Iterator[tuple[int, Any]]:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = [executable, "--bind", "127.0.0.1", "--port", str(port), "--save", ""]
    # Without this, jemalloc keeps freed pages for ten seconds.
    at_once = "dirty_decay_ms:0,muzzy_decay_ms:0"
    environment = os.environ | {"MALLOC_CONF": at_once, "JE_MALLOC_CONF": at_once}
    with (
        tempfile.TemporaryDirectory() as directory,
        subprocess.Popen(command, cwd=directory, env=environment, stdout=subprocess.DEVNULL) as it,
        redis.Redis("127.0.0.1", port, socket_timeout=60) as client,
    ):
        try:
            deadline = time.monotonic() + GIVE_UP_SECONDS
            while not _answers(client):
                if it.poll() is not None or time.monotonic() > deadline:
                    raise SystemExit(f"{executable} did not start")
                time.sleep(0.05)
            yield it.pid, client
        finally:
            it.kill()


def _answers(client: Any) -> bool:
    try:
        return bool(client.ping())
    except redis.ConnectionError:
        return False


def _redis_round(executable: str) -> dict[str, Any]:
    value = os.urandom(VALUE_BYTES)
    with _redis_server(executable) as (pid, client):
        keys = 0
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
        full_bytes = _resident_bytes(pid)
        seconds = _time_giving_back(
            pid, lambda: client.config_set("maxmemory", REDIS_MAXMEMORY_BYTES)
        )
        return {
            "seconds": seconds,
            "version": client.info("server")["redis_version"],
            "can_defragment": can_defragment,
            "given_bytes": full_bytes - _resident_bytes(pid),
        }


def measure() -> list[Figure]:
    """Medians of interleaved rounds. If Redis never gets there, the ratio is an upper bound."""
    places = os.pathsep.join([str(FETCHED_SERVERS), *os.get_exec_path()])
    executable = shutil.which("redis-server", path=places)
    if executable is None:
        raise SystemExit("redis-server is not in .tools/bin or on PATH; `make bench` fetches one")
    ours, theirs = [], []
    for _ in range(ROUNDS):
        ours.append(_slabd_seconds())
        theirs.append(_redis_round(executable))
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


if __name__ == "__main__":
    for figure in measure():
        print(f"{figure.name}: {figure.value:.2g} (target {figure.target}); {figure.detail}")
