"""A floor, a failing spot feed and a forecast, in a market of real processes."""

import time
from contextlib import closing

import pytest

import memtrade
from memtrade_broker.forecast.series import Series
from memtrade_broker.forecast.supply import STEP_US
from memtrade_broker.market import Market
from memtrade_broker.settings import BrokerSettings
from memtrade_broker.tables import HistoryRow
from memtrade_protocol.client import BrokerClient
from tests.support.commands import Shell, eventually
from tests.support.consumer import connect


def test_a_running_market_forecasts_and_tells_of_floors_and_outages(start_market, tmp_path):
    feed, database = tmp_path / "spot.csv", str(tmp_path / "broker.db")
    feed.write_text("Timestamp,InstanceType,SpotPrice\n2024-01-01T00:00:00Z,r5.large,0.064\n")
    market = start_market(
        producers=1,
        database=database,
        broker_settings={"spot": feed},
        producer_settings={"floor_price": "$0.002"},
    )
    operator = Shell(MEMTRADE_URL=market.url, MEMTRADE_TOKEN=market.operator_token)
    assert "limited by price: producers' floors" in operator.run("quote", "64MiB")
    with connect(market) as client, pytest.raises(memtrade.NoCapacity, match="their floors"):
        client.cache("auto", budget="$1/h")

    feed.unlink()
    feed.touch()
    market.stop_broker()
    producer_id, step = market.producers[0].id, time.time_ns() // 1000 // STEP_US
    with closing(Market(BrokerSettings(database=database))) as opened, opened.transaction() as tx:
        row = HistoryRow(producer_id=producer_id, extended_us=tx.now_us, due_us=0)
        row.free_mib, row.forecast_mib = Series().append(step - 1, 512), Series()
        tx.session.merge(row)
    market.start_broker()

    report = operator.run("price")
    assert "$0.004 per GiB-hour" in report
    assert "anchor" not in report
    assert "The spot feed is failing" in report
    with BrokerClient(market.url, market.operator_token) as broker:
        eventually(lambda: broker.producer(producer_id).forecast_bytes is not None)
