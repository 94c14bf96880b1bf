import asyncio
import datetime
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest
from django.core.cache import CacheHandler
from django.core.exceptions import ImproperlyConfigured

from memtrade_protocol.units import MIB
from tests.support.consumer import PATIENT, run_program, wait_until
from tests.support.shared_cache import SECRET, StoreProxy, store_client, unique_name


class FailsWhenUnpickled:
    def __reduce__(self):
        return pytest.fail, ("bytes from a plain set were unpickled",)


def configuration(market, name, **options):
    usual = {"url": market.url, "token": market.consumer_token, "secret": SECRET}
    return {
        "BACKEND": "memtrade.django.Cache",
        "LOCATION": name,
        "OPTIONS": usual | {"size": "64MiB", "timeout": PATIENT} | options,
    }


def backend(settings):
    return CacheHandler({"default": settings})["default"]


@pytest.fixture(scope="module")
def site(market):
    settings = configuration(market, unique_name())
    wait_until(lambda: backend(settings).shared_cache.stats().served_share == 1)
    yield settings
    backend(settings).shared_cache.release()


@pytest.fixture
def cache(site):
    cache = backend(site)
    assert cache.clear()
    return cache


def test_any_value_reads_back_and_none_is_not_a_miss(cache):
    values = {"none": None, "zero": 0, 7: {"day": datetime.date(2020, 1, 1)}, "long": "é" * MIB}
    assert cache.set_many(values) == []
    assert cache.get_many([*values, "absent"]) == values
    assert (cache.get("none", "default"), cache.get("absent", "default")) == (None, "default")
    assert ("none" in cache, cache.get_or_set("none", 1), cache.get_or_set("new", int)) == (
        1,
        None,
        0,
    )
    assert (cache.delete("none"), cache.delete("none")) == (True, False)
    cache.delete_many(["zero", 7, "absent"])
    assert list(cache.get_many(values)) == ["long"]


def test_add_stores_only_where_a_read_would_miss(cache, client):
    assert (cache.add("key", 1), cache.add("key", 2), cache.get("key")) == (True, False, 1)
    cache.set("large", bytes(MIB))
    assert cache.add("large", 1) is False
    with store_client(*client.lease(cache.shared_cache.lease_id).grants) as store:
        store.delete(store.keys("*:p*")[0])
    assert (cache.add("large", 2), cache.get("large")) == (True, 2)


def test_a_timeout_of_zero_removes_and_none_overrides_the_default(site, cache):
    brief = backend(site | {"TIMEOUT": 0})
    cache.set_many(dict.fromkeys(["zero", "negative", "default", "touched"], 1))
    cache.set("zero", 2, 0)
    cache.set_many({"negative": 2}, -1)
    brief.set("default", 2)
    assert (cache.add("added", 2, 0), cache.touch("touched", 0)) == (True, True)
    assert cache.get_many(["zero", "negative", "default", "added", "touched"]) == {}
    assert (brief.set("forever", 3, None), brief.get("forever")) == (True, 3)


def test_touch_changes_the_expiry_and_incr_keeps_it(cache, monkeypatch):
    cache.set_many(dict.fromkeys(["prolonged", "endless", "counted", "shortened"], 1), 100)
    cache.set("default", 1)
    assert (cache.touch("prolonged", 1000), cache.touch("endless", None)) == (True, True)
    assert (cache.touch("shortened", 50), cache.touch("absent")) == (True, False)
    assert (cache.incr("counted", 10), cache.decr("counted", 14)) == (11, -3)
    now_ns = time.time_ns()

    def left_after(seconds):
        monkeypatch.setattr(time, "time_ns", lambda: now_ns + seconds * 10**9)
        return list(cache.get_many(["shortened", "counted", "default", "prolonged", "endless"]))

    assert [len(left_after(seconds)) for seconds in (0, 60, 110, 310, 1010)] == [5, 4, 3, 2, 1]
    assert left_after(10**8) == ["endless"]
    with pytest.raises(ValueError, match="not found"):
        cache.incr("counted")


def test_versions_and_prefixes_keep_values_apart(site, cache):
    other = backend(site | {"KEY_PREFIX": "other", "VERSION": 2})
    cache.set("key", "one")
    cache.set("key", "two", version=2)
    assert (other.get("key"), other.add("key", "other")) == (None, True)
    assert cache.incr_version("key", version=2) == 3
    assert [cache.get("key", version=it) for it in (1, 2, 3)] == ["one", None, "two"]


def test_a_value_too_large_is_reported_and_removes_the_old_one(cache):
    cache.set("large", "old")
    assert cache.set_many({"large": bytes(33 * MIB), "small": 1}) == ["large"]
    assert cache.get_many(["large", "small"]) == {"small": 1}


def test_bytes_from_a_plain_set_are_not_unpickled(cache):
    cache.set("source", FailsWhenUnpickled())
    planted = cache.shared_cache.get(cache.make_key("source"))
    for stored in (planted, planted[32:], b""):
        cache.shared_cache.set(cache.make_key("key"), stored)
        assert cache.get("key", "miss") == "miss"


def test_the_async_calls_are_the_same_and_as_atomic(cache):
    async def main():
        assert sorted(await asyncio.gather(*(cache.aadd("n", 0) for _ in range(5))))[-2:] == [0, 1]
        assert sorted(await asyncio.gather(*(cache.aincr("n") for _ in range(20)))) == [
            *range(1, 21)
        ]
        assert (await cache.adecr("n", 5), await cache.atouch("n", None)) == (15, True)
        assert (await cache.aset("a", 1), await cache.aset_many({"b": 2, "c": 3})) == (True, [])
        assert (await cache.adelete("a"), await cache.adelete_many(["b"])) == (True, None)
        assert await cache.aget_many("abc") == {"c": 3}
        assert (await cache.aget_or_set("d", 4), await cache.aincr_version("d")) == (4, 2)
        await cache.aclear()
        await cache.aclose()
        assert (await cache.aget("n", "miss"), await cache.ahas_key("c")) == ("miss", False)

    asyncio.run(main())


def test_threads_and_requests_share_one_attachment(site, cache, client):
    handler = CacheHandler({"default": site})

    def request(number):
        own = handler["default"]
        own.set(number, number)
        handler.close_all()
        return own.shared_cache

    with ThreadPoolExecutor(4) as pool:
        assert set(pool.map(request, range(20))) == {cache.shared_cache}
    assert len(cache.get_many(range(20))) == 20
    assert client.lease(cache.shared_cache.lease_id).attachments == 1


def test_forked_workers_connect_for_themselves_and_count_atomically(market, site, cache, client):
    cache.set("count", 0)
    from_environment = site | {"OPTIONS": {"size": "64MiB", "timeout": PATIENT}}
    (outcome,) = run_program(
        market,
        f"""
        import gc, threading, time
        from django.conf import settings
        settings.configure(SECRET_KEY={SECRET!r}, CACHES={{"default": {from_environment!r}}})
        from django.core.cache import cache
        cache.close()
        threads = threading.active_count()
        memtrade.Client().account(), gc.freeze()  # Children start and exit sooner.
        children = []
        for child in range(4):
            if not (pid := os.fork()):
                while cache.get("count") is None:
                    time.sleep(0.05)
                counts = [cache.incr("count") for _ in range(50)]
                sys.exit(10 + cache.add("lock", child))
            children.append(pid)
        codes = [os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]) for pid in children]
        print(json.dumps([threads, sorted(codes)]))
        """,
    )
    assert (outcome, cache.get("count")) == ([1, [10, 10, 10, 11]], 200)
    wait_until(lambda: client.lease(cache.shared_cache.lease_id).attachments == 1)


def test_it_misses_while_the_market_is_down_and_then_catches_up(market, site, cache):
    cache.set_many({"kept": 1, "changed": 1, "deleted": 1})
    with closing(StoreProxy(market.url)) as network:
        network.has_broker = False
        cut_off = backend(configuration(market, site["LOCATION"], url=network.url))
        with cut_off.shared_cache:
            assert (cut_off.get("kept"), cut_off.get_or_set("new", 5)) == (None, 5)
            assert (cut_off.set("changed", 2), cut_off.delete("deleted")) == (False, False)
            assert (cut_off.touch("kept"), cut_off.set_many({"a": 1})) == (False, ["a"])
            with pytest.raises(ValueError, match="not found"):
                cut_off.incr("kept")
            network.has_broker = True
            assert wait_until(lambda: cut_off.get_many(["kept", "changed", "deleted"])) == {
                "kept": 1
            }
            wait_until(lambda: cache.get_many(["changed", "deleted"]) == {})


@pytest.mark.parametrize(
    ("options", "complaint"),
    [({"size": "much"}, "size"), ({"secret": ""}, "secret"), ({"timout": 5}, "mean timeout")],
)
def test_a_wrong_setting_is_an_error_and_not_a_miss(market, options, complaint):
    with pytest.raises(ImproperlyConfigured, match=complaint):
        backend(configuration(market, "wrong", **options)).get("key")
