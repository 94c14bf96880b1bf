"""One real local market and the system's Chromium, shared by all the console's tests."""

import shutil
from contextlib import ExitStack, closing

import pytest
from playwright.sync_api import expect, sync_playwright

from memtrade_cli.local_market import LocalMarket
from memtrade_protocol import models
from memtrade_protocol.client import BrokerClient
from memtrade_protocol.units import NANOUSD_PER_USD
from tests.support.commands import DEADLINE_SECONDS, eventually

pytest.register_assert_rewrite("tests.console.browsing")

from tests.console.browsing import Tab  # noqa: E402

BROWSERS = ("chromium", "chromium-browser", "google-chrome")
BROWSER_FLAGS = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-gpu",
    "--disable-quic",
    "--disable-sync",
    "--no-first-run",
    "--no-proxy-server",
    # The market's own loopback port, under a name that the browser does not know to be local.
    "--host-resolver-rules=MAP broker.test 127.0.0.1",
]
BROKER_SETTINGS = {
    "price": "0.0004",
    "sample_interval": "1s",
    "heartbeat_interval": "1s",
    "heartbeat_timeout": "10m",
}

expect.set_options(timeout=DEADLINE_SECONDS * 1000 / 2)


@pytest.fixture(scope="session")
def market(tmp_path_factory):
    directory = tmp_path_factory.mktemp("console")
    with LocalMarket(directory, producers=2, broker_settings=BROKER_SETTINGS) as running:
        with BrokerClient(running.url, running.operator_token) as operator:
            eventually(lambda: all(each.free_slabs for each in operator.producers()))
        yield running


@pytest.fixture
def connect(market):
    with ExitStack() as clients:
        yield lambda token: clients.enter_context(BrokerClient(market.url, token))


@pytest.fixture
def operator(market, connect):
    return connect(market.operator_token)


@pytest.fixture
def tenant(operator, connect):
    """A client with a new account of its own."""

    def create(role, name="tenant", dollars=0):
        account = operator.create_account(models.AccountCreate(name=name))
        if dollars:
            funds = models.TransferCreate(amount_nanousd=dollars * NANOUSD_PER_USD, memo=name)
            operator.deposit(account.id, funds)
        token = operator.create_token(account.id, models.TokenCreate(role=role, name=name))
        return connect(token.secret)

    return create


@pytest.fixture(scope="session")
def browser():
    path = next(filter(None, map(shutil.which, BROWSERS)), None)
    assert path, "these tests need Chromium on PATH; on Debian: apt-get install chromium"
    with (
        sync_playwright() as playwright,
        closing(playwright.chromium.launch(executable_path=path, args=BROWSER_FLAGS)) as launched,
    ):
        yield launched


@pytest.fixture
def open_console(market, browser):
    """Opens a tab, signed in by link if there is a token, and checks it after the test."""
    with ExitStack() as stack:

        def open_tab(token=None, url=market.url, **options):
            context = stack.enter_context(closing(browser.new_context(**options)))
            tab = Tab(context, url)
            stack.callback(tab.check)
            tab.page.goto(market.sign_in_link(token) if token else url)
            if token:
                tab.wait_for("Market")
            return tab

        yield open_tab
