"""Data that does not fit in local memory, read from a lease or from disk; and what sealing costs.

After figure 4.14 of the Memtrade paper, on generated reads. Both contenders keep the most popular
records in the same dict. The rest come from an encrypted lease over loopback TCP, or from a file
with O_DIRECT, as a machine with no memory to spare has no page cache either. The file is made in
TMPDIR, or else in /var/tmp. The contenders take turns in short rounds on the same keys.
"""

import errno
import mmap
import os
import random
import resource
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from itertools import accumulate

import memtrade
from benchmarks.figures import Figure
from benchmarks.peers import one_producer_market
from memtrade_protocol.units import KIB

VALUE_BYTES = KIB
BLOCK_BYTES = 4 * KIB
RECORDS = 200_000
ZIPF_EXPONENT = 0.7
SHARES_BEYOND = (0.1, 0.3, 0.5)
ROUNDS = 15
READS_PER_ROUND = 10_000
SEALED_RECORDS = 50_000
# The difference is small beside the noise of a round trip, so the rounds are many and short.
SEALING_ROUNDS = 301
SEALING_READS_PER_ROUND = 300

Reader = Callable[[str], bytes | None]


@contextmanager
def _on_disk(records: Mapping[str, bytes]) -> Iterator[Reader]:
    folder = os.environ.get("TMPDIR") or "/var/tmp"
    no_disk = SystemExit(f"direct reads in {folder} reach no disk; set TMPDIR to a folder on one")
    offsets = {key: number * VALUE_BYTES for number, key in enumerate(records)}
    with ExitStack() as stack:
        file = stack.enter_context(tempfile.NamedTemporaryFile(dir=folder))
        file.writelines(records.values())
        file.flush()
        os.fsync(file.fileno())
        try:
            direct = os.open(file.name, os.O_RDONLY | os.O_DIRECT)
        except OSError as error:
            raise (no_disk if error.errno == errno.EINVAL else error) from None
        stack.callback(os.close, direct)
        block = stack.enter_context(mmap.mmap(-1, BLOCK_BYTES))  # Aligned, as O_DIRECT needs.

        def read(key: str) -> bytes:
            within = offsets[key] % BLOCK_BYTES
            os.preadv(direct, [block], offsets[key] - within)
            return block[within : within + VALUE_BYTES]

        # A tmpfs may accept the flag and still answer from memory.
        blocks_before = resource.getrusage(resource.RUSAGE_SELF).ru_inblock
        read(next(iter(records)))
        if resource.getrusage(resource.RUSAGE_SELF).ru_inblock == blocks_before:
            raise no_disk
        yield read


def _store(cache: memtrade.Cache, records: Mapping[str, bytes]) -> None:
    assert cache.set_many(records, timeout="1m") == len(records)
    assert cache.sync("1m")


def _latencies_us(
    keys: Sequence[str], local: Mapping[str, bytes], beyond: Reader, records: Mapping[str, bytes]
) -> tuple[float, float]:
    """The mean and the 99th percentile."""
    latencies = []
    for key in keys:
        started = time.perf_counter()
        value = local.get(key) or beyond(key)
        latencies.append((time.perf_counter() - started) * 1e6)
        assert value == records[key]
    return statistics.fmean(latencies), statistics.quantiles(latencies, n=100)[-1]


def _against_disk(client: memtrade.Client, records: Mapping[str, bytes]) -> Iterator[Figure]:
    chance = random.Random(0)
    by_rank = chance.sample(list(records), RECORDS)
    popularity = list(accumulate(rank**-ZIPF_EXPONENT for rank in range(1, RECORDS + 1)))
    with _on_disk(records) as from_disk, client.cache("128MiB", transport="tcp") as cache:
        readers: list[tuple[str, Reader]] = [("disk", from_disk), ("lease", cache.get)]
        for share in SHARES_BEYOND:
            fitting = round(RECORDS * (1 - share))
            local = {key: records[key] for key in by_rank[:fitting]}
            _store(cache, {key: records[key] for key in by_rank[fitting:]})
            rounds = []
            for _ in range(ROUNDS):
                keys = chance.choices(by_rank, cum_weights=popularity, k=READS_PER_ROUND)
                chance.shuffle(readers)
                rounds.append(
                    {name: _latencies_us(keys, local, it, records) for name, it in readers}
                )
            for column, measure_name in enumerate(("mean", "p99")):
                disk, lease = ([one[name][column] for one in rounds] for name in ("disk", "lease"))
                yield Figure(
                    f"{share:.0%} beyond memory: {measure_name} latency, disk / lease",
                    statistics.median(a / b for a, b in zip(disk, lease, strict=True)),
                    f"disk {statistics.median(disk):.1f} us, "
                    f"lease {statistics.median(lease):.1f} us",
                )


def _us_per_get(cache: memtrade.Cache, keys: Sequence[str]) -> float:
    started = time.perf_counter()
    for key in keys:
        cache.get(key)
    return (time.perf_counter() - started) / len(keys) * 1e6


def _cost_of_sealing(client: memtrade.Client, records: Mapping[str, bytes]) -> Iterator[Figure]:
    chance, all_keys, rounds = random.Random(0), list(records)[:SEALED_RECORDS], []
    with (
        client.cache("64MiB", transport="tcp", protection="none") as plain,
        client.cache("64MiB", transport="tcp", protection="integrity") as tagged,
        client.cache("64MiB", transport="tcp", protection="encrypt") as encrypted,
    ):
        caches = [("none", plain), ("integrity", tagged), ("encrypt", encrypted)]
        for _, cache in caches:
            _store(cache, {key: records[key] for key in all_keys})
        for _ in range(SEALING_ROUNDS):
            keys = chance.choices(all_keys, k=SEALING_READS_PER_ROUND)
            chance.shuffle(caches)
            rounds.append({name: _us_per_get(cache, keys) for name, cache in caches})
        assert not any(cache.stats().misses for _, cache in caches)
    for mode in ("integrity", "encrypt"):
        times = (
            f"{name} {statistics.median(one[name] for one in rounds):.1f} us"
            for name in (mode, "none")
        )
        extra = statistics.median(one[mode] / one["none"] - 1 for one in rounds)
        yield Figure(f"get with {mode} over none, %", 100 * extra, ", ".join(times), at_most=10)


def measure() -> list[Figure]:
    records = {f"key:{number:07}": os.urandom(VALUE_BYTES) for number in range(RECORDS)}
    with (
        one_producer_market() as market,
        memtrade.Client(market.url, market.consumer_token) as client,
    ):
        return [*_against_disk(client, records), *_cost_of_sealing(client, records)]
