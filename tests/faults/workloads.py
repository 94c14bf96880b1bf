"""`python -m tests.faults.workloads NAME BOARDS SEED`: a consumer that checks all that it reads."""

import mmap
import os
import random
import signal
import sys
import tempfile
import threading
import time
import uuid
from contextlib import suppress
from pathlib import Path

import redis

import memtrade
from memtrade_protocol import models
from memtrade_protocol.client import BrokerClient
from tests.faults.boards import KEYS, Tally, Versions

TERM_SECONDS = 30
# A producer counts as gone after two of these, which is well beyond a stall of the machine.
TIMEOUT_SECONDS = 3
GATEWAY_PORT = 6379
SHARERS = ("shared-1", "shared-2")
WITNESSES = range(16)
MISSES_UNTIL_LOST = 3
PAUSE_SECONDS = 0.15
PAGE_BYTES = mmap.PAGESIZE
REGION_PAGES = 1024
# With the other pages of a sweep they overflow local memory, so each read of one is remote.
WITNESS_PAGES = range(64)
VALUE_BYTES = (0, 30, 300, 300, 1000, 1000, 4000, 40_000)


def value_of(writer, key, version):
    label = f"{writer}:{key}:{version}:".encode()
    generator = random.Random(label)
    return label + generator.randbytes(generator.choice(VALUE_BYTES))


class Workload:
    def __init__(self, name, boards, generator):
        self.name, self.boards, self.random = name, boards, generator
        self.tally = Tally(boards, name)
        self.rejected = 0

    def note_rejected(self, total):
        """The damaged values that the product has noticed. Its count restarts with its process."""
        self.tally.add("rejected", max(total - self.rejected, 0))
        self.rejected = total


class CacheWorkload(Workload):
    """Witnesses are written once and only read. The other keys change all the time."""

    writers = ()

    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.versions = {it: Versions(self.boards, it) for it in self.writers or [self.name]}
        self.own = self.versions[self.name]
        self.misses = dict.fromkeys(WITNESSES, MISSES_UNTIL_LOST)
        for key in range(KEYS):
            self.own.abandon(key)

    def sweep(self):
        changing = range(len(WITNESSES), KEYS)
        written = [key for key in self.random.sample(changing, 6) if self.write(key)]
        is_fresh = len(written) == 6 and self.sync() and all(self.read(self.name, written))
        self.write(self.random.choice(changing), delete=True)
        for writer in self.versions:
            self.read(writer, self.random.sample(changing, 24))
        found = self.read(self.name, WITNESSES)
        for key in WITNESSES:
            self.misses[key] = 0 if found[key] else self.misses[key] + 1
            if self.misses[key] >= MISSES_UNTIL_LOST:
                self.tally.add("lost_witnesses")
                self.write(key)
        self.note_rejected(self.count_rejected())
        return is_fresh and all(found)

    def write(self, key, delete=False):
        version = self.own.begin(key)
        value = None if delete else value_of(self.name, key, version)
        is_stored = self.store(key, f"{self.name}:{key}", value)
        self.tally.add("writes" if is_stored else "errors")
        return is_stored

    def read(self, writer, keys):
        versions = self.versions[writer]
        oldest = [versions.oldest[key] for key in keys]
        values = self.fetch([f"{writer}:{key}" for key in keys])
        for key, floor, value in zip(keys, oldest, values, strict=True):
            self.tally.add("misses" if value is None else "hits")
            allowed = versions.allowed(key, floor)
            if value is not None and all(value != value_of(writer, key, it) for it in allowed):
                self.tally.report_wrong(
                    f"{writer}:{key} should be version {floor} to {versions.newest[key]}, "
                    f"but is {len(value)} other bytes that start {value[:24]!r}"
                )
        return [value is not None for value in values]

    def fetch(self, names):
        return self.cache.get_many(names)

    def sync(self):
        return self.cache.sync()

    def count_rejected(self):
        return self.cache.stats().integrity_failures


class PrivateCache(CacheWorkload):
    def open(self, client):
        protection = os.environ.get("FAULTS_PROTECTION", "encrypt")
        options = {"name": self.name, "spread": 2, "timeout": TIMEOUT_SECONDS}
        self.cache = client.cache("128MiB", TERM_SECONDS, protection=protection, **options)

    def store(self, key, name, value):
        self.own.confirm(key)  # The old value must go even if the write fails.
        if value is None:
            self.cache.delete(name)
            return True
        return self.cache.set(name, value)


class SharedCache(CacheWorkload):
    writers = SHARERS

    def open(self, client):
        options = {"secret": "known to both workers", "spread": 2, "timeout": TIMEOUT_SECONDS}
        self.cache = client.shared_cache("shared", "128MiB", TERM_SECONDS, linger="20s", **options)

    def store(self, key, name, value):
        if value is None:
            is_stored = self.cache.delete(name) is not None
        else:
            is_stored = self.cache.set(name, value)
        if is_stored:
            self.own.confirm(key)
        return is_stored


class GatewayClient(CacheWorkload):
    def open(self, _):
        self.redis = redis.Redis("127.0.0.1", GATEWAY_PORT, socket_timeout=120, retry=None)

    def store(self, key, name, value):
        try:
            self.redis.delete(name) if value is None else self.redis.set(name, value)
        except redis.RedisError as error:
            # A refused SET drops the old value.
            if isinstance(error, redis.ResponseError) and value is not None:
                self.own.confirm(key)
            else:
                self.own.abandon(key)
            return False
        self.own.confirm(key)
        return True

    def fetch(self, names):
        try:
            return self.redis.mget(names)
        except redis.RedisError:
            self.tally.add("errors")
            return [None] * len(names)

    def sync(self):
        return True

    def count_rejected(self):
        with suppress(redis.RedisError):
            return self.redis.info("memtrade")["integrity_failures"]
        return self.rejected


class Region(Workload):
    """Pages are copied by system calls, which fail with EFAULT where a touch would be fatal."""

    def open(self, client):
        self.region = client.region(
            REGION_PAGES * PAGE_BYTES,
            TERM_SECONDS,
            local="256KiB",
            name=self.name,
            durability="ec:2+1",
            spill=tempfile.gettempdir(),
            timeout=TIMEOUT_SECONDS,
            patience=2 * TIMEOUT_SECONDS,
        )
        self.scratch = os.memfd_create("page")
        self.pages = [bytes(PAGE_BYTES)] * REGION_PAGES
        for page in range(REGION_PAGES):
            self.attempt(self.write, page)

    def sweep(self):
        # An earlier loss shows only when its page is read, so only the witnesses can judge a sweep.
        lost = [page for page in WITNESS_PAGES if not self.attempt(self.read, page)]
        self.tally.add("lost_witnesses", len(lost))
        pages = self.random.sample(range(len(WITNESS_PAGES), REGION_PAGES), 16)
        for page in pages:
            self.attempt(self.read, page)
        is_written = [self.attempt(self.write, page) for page in lost + pages[:8]]
        self.note_rejected(self.region.stats().corrupt_splits)
        return all(is_written) and not lost

    def attempt(self, access, page):
        try:
            with self.region.buffer[page * PAGE_BYTES : (page + 1) * PAGE_BYTES] as view:
                access(page, view)
        except OSError:
            self.tally.add("errors")
            self.region.discard(page * PAGE_BYTES, PAGE_BYTES)
            self.pages[page] = bytes(PAGE_BYTES)
            return False
        return True

    def read(self, page, view):
        _whole(os.pwrite(self.scratch, view, 0))
        self.tally.add("hits")
        if os.pread(self.scratch, PAGE_BYTES, 0) != self.pages[page]:
            self.tally.report_wrong(f"page {page} is not what was last written")

    def write(self, page, view):
        random_bytes = self.random.choice((64, PAGE_BYTES, PAGE_BYTES))
        self.pages[page] = self.random.randbytes(random_bytes).ljust(PAGE_BYTES, b".")
        os.pwrite(self.scratch, self.pages[page], 0)
        _whole(os.preadv(self.scratch, [view], 0))
        self.tally.add("writes")


def _whole(copied_bytes):
    if copied_bytes != PAGE_BYTES:
        raise OSError("part of the page could not be copied")


class Trader(Workload):
    """Takes short leases, at times of every last slab, and sends each request twice."""

    def open(self, _):
        self.broker = BrokerClient()

    def sweep(self):
        slabs = self.random.choice((1, 1, 2, 3, 64))
        request = models.LeaseCreate(slabs=slabs, min_slabs=1, duration_seconds=3, name=self.name)
        key = uuid.uuid4().hex
        try:
            ids = {self.broker.create_lease(request, idempotency_key=key).id for _ in range(2)}
            self.tally.add("hits")
            if len(ids) > 1:
                self.tally.report_wrong(f"one request made the leases {sorted(ids)}")
            time.sleep(self.random.uniform(0, 1.5))
            if slabs != 2:  # Those are left to expire.
                self.broker.release_lease(ids.pop())
        except memtrade.MemtradeError:
            self.tally.add("errors")
            return False
        finally:
            time.sleep(1)
        return True


KINDS = {
    "private": PrivateCache,
    "shared": SharedCache,
    "redis": GatewayClient,
    "region": Region,
    "trader": Trader,
}


def main(name, boards, seed):
    stopping = threading.Event()
    signal.signal(signal.SIGTERM, lambda *_: stopping.set())
    workload = KINDS[name.partition("-")[0]](name, Path(boards), random.Random(f"{name}{seed}"))
    with memtrade.Client() as client:
        while not stopping.is_set():
            try:
                workload.open(client)
                break
            except memtrade.MemtradeError as error:
                with suppress(OSError):  # The disk may be full.
                    os.write(2, f"not open yet: {error}\n".encode())
                time.sleep(0.5)
        while not stopping.is_set():
            workload.tally.add("clean_sweeps", workload.sweep())
            time.sleep(PAUSE_SECONDS)


if __name__ == "__main__":
    main(*sys.argv[1:])
