from contextlib import closing

import pytest

from memtrade_cli.local_market import LocalMarket
from tests.support.consumer import PATIENT, connect
from tests.support.proxy import MarketProxy


@pytest.fixture(scope="session")
def market(new_market_directory):
    """Two producers of eight slabs each, which no test here harms."""
    with LocalMarket(new_market_directory(), producers=2) as running:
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
