import gc
import socket
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

import memtrade
from memtrade_protocol import models
from memtrade_protocol.client import BrokerClient
from memtrade_protocol.units import MIB
from tests.support.consumer import PATIENT, connect, count_hits, fill, run_program, wait_until


def test_the_url_token_and_zone_come_from_the_environment(market, monkeypatch):
    with pytest.raises(memtrade.InvalidInput, match="MEMTRADE_URL"):
        memtrade.Client()
    monkeypatch.setenv("MEMTRADE_URL", market.url)
    monkeypatch.setenv("MEMTRADE_TOKEN", market.consumer_token)
    monkeypatch.setenv("MEMTRADE_ZONE", "elsewhere")
    with memtrade.Client() as client:
        assert market.consumer_token not in repr(client)
        with pytest.raises(memtrade.BrokerError, match="elsewhere"):
            client.cache("64MiB")
        assert client.cache("64MiB", zone="any").stats().slabs == 1


def test_options_reach_the_lease(client):
    cache = client.cache(
        "100 MB",
        "1h30m",
        name="sessions",
        spread=2,
        max_price="$2.50",
        max_latency="5s",
        bandwidth="20MiB/s",
        weights={"latency": 5},
        risk="1%",
        transport="tcp",
        local="0",
    )
    lease = client.lease(cache.lease_id)
    assert (lease.name, lease.slabs, lease.duration_seconds) == ("sessions", 2, 5400)
    assert lease.max_price_nanousd_per_gib_hour == 2_500_000_000
    assert len({grant.producer_id for grant in lease.grants}) == cache.stats().producers == 2
    assert sum(grant.bandwidth_bytes_per_second for grant in lease.grants) == 20 * MIB


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        ({"size": "lots"}, "size: 'lots' is not a size"),
        ({"size": 0}, "smallest lease"),
        ({"duration": "ever"}, "duration: 'ever'"),
        ({"min_size": "1GiB"}, "cannot exceed"),
        ({"protection": "encrypted"}, "encrypt, integrity or none"),
        ({"transport": "udp"}, "not a transport"),
        ({"local": "64"}, "too small to hold values"),
        ({"timeout": 0}, "above zero"),
        ({"weights": {"latancy": 1}}, "latancy"),
    ],
)
def test_a_bad_option_is_named_in_one_line(client, options, complaint):
    with pytest.raises(memtrade.InvalidInput, match=complaint) as raised:
        client.cache(**{"size": "64MiB", **options})
    assert "\n" not in str(raised.value)


def test_a_misspelt_option_is_not_ignored(client):
    with pytest.raises(TypeError, match="did you mean max_price"):
        client.cache("64MiB", maxprice=1)


def test_refusals_arrive_as_the_matching_errors(market, client):
    with pytest.raises(memtrade.NoCapacity) as raised:
        client.cache("64MiB", max_price="0.000000001")
    assert "price" in raised.value.constraint
    with pytest.raises(memtrade.NoCapacity):
        client.cache("100GiB")
    with memtrade.Client(market.url, "wrong") as stranger, pytest.raises(memtrade.Unauthorized):
        stranger.cache("64MiB")
    with BrokerClient(market.url, market.operator_token) as operator:
        account = operator.create_account(models.AccountCreate(name="unfunded"))
        token = operator.create_token(account.id, models.TokenCreate(role="consumer"))
    with memtrade.Client(market.url, token.secret) as unfunded:
        with pytest.raises(memtrade.InsufficientFunds):
            unfunded.cache("64MiB")
        assert unfunded.leases("active") == []


def test_a_missing_broker_is_named():
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{reserved.getsockname()[1]}"
        with (
            memtrade.Client(url, "token") as client,
            pytest.raises(memtrade.BrokerUnavailable, match=url),
        ):
            client.cache("64MiB")


def test_a_partial_fill_is_accepted_and_a_queued_cache_opens_when_supply_returns(client):
    wait_until(lambda: client.price().free_slabs == 16)
    everything = client.cache("2GiB", min_size="1GiB")
    assert everything.stats().slabs == 16
    with ThreadPoolExecutor(1) as pool:
        opening = pool.submit(client.cache, "64MiB", queue="1m", timeout=PATIENT)
        wait_until(lambda: client.leases("pending"))
        everything.close()
        assert opening.result().set("key", b"value")


def test_a_quote_is_what_the_lease_then_holds(client):
    quote = client.quote("1GiB", "1h")
    assert quote.total_nanousd == client.price().price_nanousd_per_gib_hour
    quote = client.quote("64MiB", "1h")
    with client.cache("64MiB", "1h") as cache:
        lease = client.lease(cache.lease_id)
    assert lease.held_nanousd + lease.spent_nanousd == pytest.approx(quote.total_nanousd, rel=0.01)
    assert client.events(lease.id)


def test_a_cache_outlives_its_term_by_renewing(client):
    cache = client.cache("64MiB", "8s", timeout=PATIENT)
    first_expiry = time.monotonic() + 8
    lease_id, values = cache.lease_id, fill(cache, 100)
    wait_until(lambda: cache.stats().renewals >= 2 and time.monotonic() > first_expiry)
    assert (cache.lease_id, count_hits(cache, values)) == (lease_id, 100)
    assert "lease.renewed" in {event.type for event in client.events(lease_id)}


def test_a_lease_released_from_outside_is_not_taken_again(market, client, cache):
    values = fill(cache, 10)
    with BrokerClient(market.url, market.consumer_token) as broker:
        broker.release_lease(cache.lease_id)
    wait_until(lambda: cache.stats().lease_state == "ended")
    assert count_hits(cache, values) == 0
    assert cache.set("key", b"value") is False
    assert client.leases("active") == []


def test_closing_a_client_releases_its_caches(market, client):
    with connect(market) as other:
        caches = [other.cache("64MiB"), other.cache("64MiB")]
        lease_ids = [cache.lease_id for cache in caches]
    assert [client.lease(lease_id).state for lease_id in lease_ids] == ["ended", "ended"]
    with pytest.raises(memtrade.MemtradeError, match="closed"):
        other.cache("64MiB")


def test_a_cache_outlives_a_dropped_client_and_is_released_when_collected(market, client):
    cache = connect(market).cache("64MiB", timeout=PATIENT)
    gc.collect()
    assert cache.set("key", b"value")
    lease_id = cache.lease_id
    del cache
    gc.collect()
    assert client.lease(lease_id).state == "ended"


def test_a_cache_left_open_is_released_at_exit(market, client):
    (lease_id,) = run_program(
        market,
        """
        import threading
        cache = memtrade.Client().cache("64MiB")
        threading.Thread(target=lambda held: threading.Event().wait(), args=[cache], daemon=True
        ).start()
        print(json.dumps(cache.lease_id))
        """,
    )
    assert client.lease(lease_id).state == "ended"
