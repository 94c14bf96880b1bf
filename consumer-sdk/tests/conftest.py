from contextlib import closing

import pytest

from memtrade_cli.local_market import LocalMarket
from tests.support.consumer import PATIENT, connect
from tests.support.proxy import MarketProxy


@pytest.fixture(scope="session")
def market(tmp_path_factory):
    """Two producers of eight slabs each, which no test here harms."""
    with LocalMarket(tmp_path_factory.mktemp("market"), producers=2) as running:
        yield running


@pytest.fixture
def client(market):
    with connect(market) as connected:
        yield connected


@pytest.fixture
def cache(client):
    return client.cache("64MiB", timeout=PATIENT)


@pytest.fixture
def proxy(market):
    with closing(MarketProxy(market.url)) as running:
        yield running
