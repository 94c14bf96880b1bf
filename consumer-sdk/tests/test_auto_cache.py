"""Auto caches and advice against a real market."""

import asyncio
import gc
import threading

import pytest

import memtrade
from memtrade import _buyer
from memtrade_protocol.client import BrokerClient
from memtrade_protocol.units import MIB, SLAB_BYTES
from tests.support.consumer import PATIENT, connect, run_program, wait_until

VALUE = bytes(MIB // 4)
LARGE_KEYS = 400
QUICK = {"review_interval": "50ms", "timeout": PATIENT}


def loop(cache, keys=LARGE_KEYS):
    """One pass over 100 MiB, by default. Returns the lease's slabs after it."""
    for key in range(keys):
        cache.get_or_set(str(key), VALUE)
    return cache.stats().slabs


def slab_cost_usd(client):
    return client.price().price_nanousd_per_gib_hour / 16 / 1e9


def test_it_grows_under_a_large_working_set_and_shrinks_after_it(client):
    cache = client.cache("auto", budget="$0.05/h", value_per_hit="$0.01/million", **QUICK)
    assert cache.stats().slabs == 1
    wait_until(lambda: loop(cache) == 2)
    loop(cache)
    misses = cache.stats().misses
    loop(cache)
    assert cache.stats().misses == misses
    assert client.lease(cache.lease_id).max_price_nanousd_per_gib_hour == 50_000_000 * 16 // 2
    wait_until(lambda: loop(cache, keys=20) == 1)
    wait_until(lambda: client.lease(cache.lease_id).slabs == 1)
    assert cache.get("0") == VALUE
    with pytest.raises(memtrade.InvalidInput, match="sets its own size"):
        cache.resize("1GiB")


def test_advice_reports_and_changes_nothing(client, cache):
    for _ in range(3):
        loop(cache)
    advice = cache.advise(value_per_hit="$1/million")
    assert (advice.size_bytes, advice.current_size_bytes) == (2 * SLAB_BYTES, SLAB_BYTES)
    assert advice.curve.miss_ratio("90MiB") > 0.99
    assert advice.curve.miss_ratio("110MiB") == pytest.approx(1 / 3, abs=0.02)
    assert advice.hit_ratio == pytest.approx(2 / 3 * (1 - client.price().risk), abs=0.02)
    assert advice.cost_nanousd_per_hour == pytest.approx(2e9 * slab_cost_usd(client), abs=1)
    assert str(advice).startswith("lease 128 MiB: ")
    assert cache.advise(value_per_hit=1e-15).size_bytes == SLAB_BYTES
    assert cache.advise(budget=1.5 * slab_cost_usd(client)).limited_by == "budget"
    assert client.lease(cache.lease_id).slabs == 1


def test_a_budget_below_one_slab_is_refused(client):
    with pytest.raises(memtrade.NoCapacity, match="does not pay for 64 MiB"):
        client.cache("auto", budget=slab_cost_usd(client) / 2)


def test_a_refused_resize_is_tried_again(client, monkeypatch, caplog):
    wait_until(lambda: client.price().free_slabs == 16)
    rest = client.cache(15 * SLAB_BYTES)
    quote = BrokerClient.quote
    # As when another consumer takes the memory between the quote and the resize.
    monkeypatch.setattr(
        BrokerClient, "quote", lambda *args: quote(*args).model_copy(update={"available_slabs": 9})
    )
    cache = client.cache("auto", budget="$1/day", **QUICK)
    wait_until(lambda: loop(cache) and "keeps its size" in caplog.text)
    rest.close()
    wait_until(lambda: loop(cache) == 2)


def test_it_outlasts_an_outage_and_shrinks_when_the_price_passes_the_budget(start_market):
    settings = {"price": "0.0016", "price_interval": "1s"}
    market = start_market(producers=1, broker_settings=settings)
    with connect(market) as client:
        cache = client.cache("auto", budget="$0.0003/h", value_per_hit=1, **QUICK)
        wait_until(lambda: loop(cache) == 2)
        market.kill_broker()
        wait_until(lambda: loop(cache) == 2 and cache.stats().review_error)
        market._broker_settings["price"] = "0.0032"
        market.start_broker()
        wait_until(lambda: loop(cache) == 1 and cache.stats().review_error is None)
        assert cache.advise().limited_by == "budget"


@pytest.mark.parametrize("is_closed", [True, False])
def test_closing_or_dropping_it_ends_its_lease_and_its_thread(client, is_closed):
    others = set(threading.enumerate())
    cache = client.cache("auto", budget=1)
    (buyer,) = {it for it in threading.enumerate() if it.name == _buyer.THREAD_NAME} - others
    lease_id = cache.lease_id
    if is_closed:
        cache.close()
    else:
        del cache
        gc.collect()
    wait_until(lambda: not buyer.is_alive())
    assert client.lease(lease_id).state == "ended"


def test_a_forked_child_sizes_a_lease_of_its_own(market):
    said = run_program(
        market,
        """
        import warnings
        warnings.filterwarnings("ignore", ".*multi-threaded.*")
        market = memtrade.Client()
        cache = market.cache("auto", budget=1, review_interval="50ms", timeout="30s")
        if not (pid := os.fork()):
            while cache.stats().slabs == 1:
                for key in range(400):
                    cache.get_or_set(str(key), bytes(1 << 18))
            sys.exit()
        print(json.dumps([os.waitpid(pid, 0)[1], [it.slabs for it in market.leases("active")]]))
        """,
    )
    assert said == [[0, [1]]]


def test_the_async_client_has_both(market):
    async def program():
        async with memtrade.AsyncClient(market.url, market.consumer_token) as client:
            cache = await client.cache("auto", value_per_hit="$1/million", **QUICK)
            async with asyncio.timeout(30):
                while (await cache.stats()).slabs == 1:
                    for key in range(LARGE_KEYS):
                        await cache.get_or_set(str(key), VALUE)
            return await cache.advise()

    assert asyncio.run(program()).size_bytes == 2 * SLAB_BYTES
