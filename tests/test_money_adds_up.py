"""What a real consumer pays is what real producers delivered, and the ledger sums to zero."""

import time
from collections import Counter

from memtrade_protocol.client import BrokerClient
from memtrade_protocol.units import GIB, MIB, SLAB_BYTES
from tests.support.consumer import PATIENT, connect, count_hits, fill, wait_until

UNDELIVERED_SECONDS = 4
ROUNDING_NANOUSD = 2


def test_only_delivered_time_is_billed_and_every_nanodollar_is_accounted_for(start_market):
    market = start_market(producers=1, lend_bytes=128 * MIB)
    with connect(market) as client, BrokerClient(market.url, market.operator_token) as operator:
        funds_nanousd, price = client.account().balance_nanousd, client.price()
        before_open = time.monotonic()
        cache = client.cache("128MiB", "1h", timeout=PATIENT)
        after_open = time.monotonic()
        lease_id = cache.lease_id
        assert count_hits(cache, fill(cache, 100)) == 100
        assert client.account().held_nanousd > 0
        time.sleep(1)

        before_reclaim = time.monotonic()
        market.reclaim(0, 128 * MIB, notice="0s")
        wait_until(lambda: cache.stats().slabs == 0)
        # The consumer may hear of it before the broker, whose meter it stops.
        wait_until(lambda: not any(grant.slab_ids for grant in client.lease(lease_id).grants))
        after_reclaim = time.monotonic()
        # The lease runs on, but there is no other producer to replace its slabs.
        time.sleep(UNDELIVERED_SECONDS)
        cache.close()

        spent_nanousd = client.lease(lease_id).spent_nanousd
        nanousd_per_second = price.price_nanousd_per_gib_hour * 2 * SLAB_BYTES / GIB / 3600
        least = (before_reclaim - after_open) * nanousd_per_second - ROUNDING_NANOUSD
        most = (after_reclaim - before_open) * nanousd_per_second + ROUNDING_NANOUSD
        assert 0 < least <= spent_nanousd <= most

        account = client.account()
        assert (account.held_nanousd, account.balance_nanousd) == (0, funds_nanousd - spent_nanousd)
        by_transfer, by_book = Counter(), Counter()
        for entry in operator.ledger():
            by_transfer[entry.transfer_id] += entry.amount_nanousd
            by_book[entry.book] += entry.amount_nanousd
        assert set(by_transfer.values()) == {0}
        (producer,) = operator.producers()
        assert producer.earned_nanousd + by_book["commission"] == spent_nanousd
        assert abs(by_book["commission"] - price.commission * spent_nanousd) <= ROUNDING_NANOUSD
