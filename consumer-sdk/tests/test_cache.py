import random
import time
from datetime import timedelta

import pytest

import memtrade
from memtrade_protocol.units import KIB, MIB
from tests.support.consumer import PATIENT, connect, count_hits, fill, wait_until


class TestEachProtection:
    @pytest.fixture(scope="class", params=["encrypt", "integrity", "none"])
    @staticmethod
    def shared_cache(market, request):
        with connect(market) as client:
            yield client.cache("64MiB", protection=request.param, timeout=PATIENT)

    @pytest.fixture
    def cache(self, shared_cache):
        shared_cache.clear()
        return shared_cache

    @pytest.mark.parametrize("size_bytes", [0, 1, 15, 16, 17, KIB, 64 * KIB, MIB, 3 * MIB + 5])
    def test_a_value_reads_back_before_and_after_it_is_remote(self, cache, size_bytes):
        value = random.Random(size_bytes).randbytes(size_bytes)
        assert cache.set("key", value) is True
        assert cache.get("key") == value
        assert cache.sync() is True
        assert cache.get("key") == value

    def test_the_latest_write_wins(self, cache):
        for value in [b"first", b"second, and longer" * 100, b"", b"last"]:
            cache.set("key", value)
            assert cache.get("key") == value
        assert len(cache) == 1

    def test_a_miss_gives_the_default_and_an_empty_value_does_not(self, cache):
        cache.set("empty", b"")
        assert cache.get("absent") is None
        assert cache.get("absent", "default") == "default"
        assert cache.get("empty", "default") == b""

    def test_delete_says_whether_the_key_was_there(self, cache):
        cache.set("key", b"value")
        assert "key" in cache
        assert (cache.delete("key"), cache.delete("key")) == (True, False)
        assert "key" not in cache
        assert cache.get("key") is None

    def test_batches_keep_the_order_asked(self, cache):
        assert cache.set_many({"a": b"1", "b": b"2"}) == 2
        assert cache.set_many((key, b"3") for key in "cd") == 2
        assert cache.get_many(iter(["c", "absent", "a", "c"])) == [b"3", None, b"1", b"3"]
        assert cache.get_many([]) == []
        assert cache.delete_many(["a", "absent", "b"]) == 2
        assert sorted(cache) == ["c", "d"]

    def test_a_batch_may_be_larger_than_a_frame(self, cache):
        assert count_hits(cache, fill(cache, 5000)) == 5000

    def test_clear_forgets_everything(self, cache):
        values = fill(cache, 100)
        cache.clear()
        assert (len(cache), list(cache), count_hits(cache, values)) == (0, [], 0)
        assert cache


def test_text_and_its_utf8_bytes_are_one_key(cache):
    cache.set("clé", b"1")
    cache.set("clé".encode(), b"2")
    cache.set("", b"3")
    cache.set(b"\xff\x00", b"4")
    assert cache.get("clé") == b"2"
    assert set(cache.keys()) == {"clé".encode(), "", b"\xff\x00"}


def test_any_buffer_is_a_value_and_is_copied_at_once(cache):
    buffer = bytearray(b"before")
    cache.set("whole", buffer)
    cache.set("strided", memoryview(buffer)[::2])
    buffer[:] = b"after!"
    assert cache.get_many(["whole", "strided"]) == [b"before", b"bfr"]


def test_iteration_gives_each_key_once_even_while_they_are_deleted(cache):
    values = fill(cache, 20_000, size_bytes=8)
    assert sorted(cache) == sorted(values)
    assert sum(cache.delete(key) for key in cache) == len(values)
    assert len(cache) == 0


def test_iteration_misses_no_key_that_is_overwritten_or_moved_meanwhile(client):
    cache = client.cache("128MiB", timeout=PATIENT)
    cache.set("filler", bytes(61 * MIB))  # So that the values lie on both slabs.
    values = fill(cache, 5000)
    cache.delete("filler")
    keys = cache.keys()
    seen = [next(keys)]
    fill(cache, 2500, seed=1)
    cache.resize("64MiB")
    assert sorted([*seen, *keys]) == sorted(values)


def test_get_or_set_computes_only_after_a_miss(cache):
    assert cache.get_or_set("key", lambda: b"computed") == b"computed"
    assert cache.get_or_set("key", lambda: pytest.fail("computed twice")) == b"computed"
    assert cache.get_or_set("other", bytearray(b"given")) == b"given"


def test_entries_expire_however_their_ttl_was_written(cache):
    cache.set("rewritten", b"short", ttl=0.2)
    cache.set("rewritten", b"forever")
    before = cache.stats().expirations
    short = {"float": 0.2, "text": "200ms", "timedelta": timedelta(milliseconds=200)}
    for key, ttl in short.items():
        assert cache.set(key, b"short", ttl)
    assert cache.set_many({"batch": b"short"}, ttl="200ms") == 1
    cache.set("long", b"long", ttl="1h")
    time.sleep(0.5)
    assert sorted(cache) == ["long", "rewritten"]
    assert "float" not in cache
    assert cache.get_many([*short, "batch"]) == [None] * 4
    assert cache.get_many(["long", "rewritten"]) == [b"long", b"forever"]
    assert len(cache) == 2
    assert cache.stats().expirations == before + 4


def test_a_full_cache_evicts_cold_entries_and_keeps_one_that_is_read(cache):
    values = {f"key:{index}": index.to_bytes(4) * 16 * KIB for index in range(2500)}
    cache.set("hot", b"hot" * 20 * KIB)
    for index, (key, value) in enumerate(values.items()):
        assert cache.set(key, value)
        if index % 50 == 0:
            assert cache.get("hot") == b"hot" * 20 * KIB
    stats = cache.stats()
    assert count_hits(cache, values) == stats.entries - 1
    assert stats.evictions == len(values) + 1 - stats.entries
    assert 0.8 * stats.capacity_bytes < stats.payload_bytes <= stats.capacity_bytes == 64 * MIB
    assert cache.get("key:0") is None
    assert "key:2499" in cache


def test_the_largest_value_spans_slabs_and_producers_with_default_settings(client):
    cache = client.cache("320MiB", spread=2)
    value = random.Random(0).randbytes(MIB + 1) * 256
    with pytest.raises(memtrade.InvalidInput):
        cache.set("large", value)
    value = value[: 256 * MIB]
    assert cache.set("large", value)
    assert cache.sync(PATIENT)
    is_intact = cache.get("large") == value  # Kept apart, or a failure would print both values.
    assert is_intact


def test_stats_count_what_happened(cache):
    fill(cache, 10, size_bytes=100)
    cache.get_many(["key:0", "key:1", "key:2", "absent"])
    stats = cache.stats()
    assert (stats.writes, stats.hits, stats.misses, stats.hit_ratio) == (10, 3, 1, 0.75)
    assert (stats.entries, stats.payload_bytes, stats.slabs, stats.producers) == (10, 1000, 1, 1)
    assert (stats.lease_state, stats.lease_error) == ("active", None)


def test_resizing_changes_the_lease_and_keeps_what_fits(client, cache):
    cache.resize("192MiB")
    wait_until(lambda: cache.stats().slabs == 3)
    values = fill(cache, 600, size_bytes=256 * KIB)
    kept = dict(list(values.items())[::5])
    cache.delete_many(values.keys() - kept.keys())
    cache.resize("64MiB")
    assert client.lease(cache.lease_id).granted_slabs == cache.stats().slabs == 1
    assert count_hits(cache, kept) == len(kept)


def test_shrinking_below_the_spread_is_refused_before_anything_is_evicted(client):
    cache = client.cache("128MiB", spread=2, timeout=PATIENT)
    values = fill(cache, 80, size_bytes=MIB)
    with pytest.raises(memtrade.InvalidInput, match="2 or more slabs"):
        cache.resize("64MiB")
    assert count_hits(cache, values) == 80


def test_a_closed_cache_says_so(cache):
    cache.close()
    cache.close()
    assert cache.closed
    for call in [lambda: cache.get("a"), lambda: cache.set("a", b""), cache.sync, cache.clear]:
        with pytest.raises(memtrade.CacheClosed):
            call()
