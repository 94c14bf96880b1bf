"""A store's life under a real agent and a real broker."""

import os
import signal

import redis

from memtrade_producer.control import Order, ask
from memtrade_protocol.client import BrokerClient
from memtrade_protocol.models import LeaseCreate
from memtrade_protocol.units import MIB
from tests.support.certificates import write_certificate
from tests.support.commands import Shell, is_running
from tests.support.consumer import wait_until
from tests.support.signals import freeze


def test_stores_are_leased_counted_reclaimed_and_die_with_the_agent(
    start_market, machine, tmp_path
):
    certificate, key = write_certificate(tmp_path)
    settings = {"store_tls_certificate": certificate, "store_tls_key": key}
    market = start_market(producers=1, producer_settings=settings | {"kernel_root": machine.root})
    [producer] = market.producers

    def order(action="status", **fields):
        return ask(producer.state_dir, Order(action=action, **fields))

    with BrokerClient(market.url, market.consumer_token) as broker:
        lease = broker.create_lease(LeaseCreate(kind="redis", slabs=2, duration_seconds=600))
        [grant] = wait_until(lambda: [it for it in broker.lease(lease.id).grants if it.url])
    with redis.Redis.from_url(grant.url, ssl_ca_data=grant.certificate) as client:
        for index in range(70):
            client.set(index, bytes(MIB))
    status = order()
    [full] = status.stores
    assert (status.kinds, status.leased_slabs) == (["slabs", "redis"], 2)
    assert status.resident_bytes > 70 * MIB
    assert grant.id in Shell().run("producer", "status", "--state-dir", producer.state_dir)

    market.kill_broker()
    # Left running, it may evict fast enough to be spared.
    freeze(full.pid)
    assert (
        order("reclaim", size_bytes=448 * MIB, notice_seconds=0, for_seconds=60).leased_slabs == 1
    )
    assert not is_running(full.pid)
    with redis.Redis.from_url(grant.url, ssl_ca_data=grant.certificate) as client:
        assert client.dbsize() == 0
    [empty] = order().stores

    # Stopped, it could not even notice that its parent has gone.
    freeze(empty.pid)
    os.kill(producer.pid, signal.SIGKILL)
    wait_until(lambda: not is_running(empty.pid))
    assert grant.secret not in producer.child.output()
