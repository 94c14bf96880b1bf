"""Fixtures that run real local markets."""

from contextlib import ExitStack

import pytest

from memtrade_cli.local_market import LocalMarket

LOG_TAIL_CHARACTERS = 4000


def _markets(tmp_path_factory):
    with ExitStack() as running:

        def start(directory=None, **options):
            market = LocalMarket(directory or tmp_path_factory.mktemp("market"), **options)
            running.callback(_show_logs, market)
            return running.enter_context(market)

        yield start


def _show_logs(market):
    """Pytest shows this output only for a test that failed."""
    for child in market.children:
        print(f"--- {child.log_path}\n{child.output()[-LOG_TAIL_CHARACTERS:]}")


@pytest.fixture
def start_market(tmp_path_factory):
    """`start_market(**options)` gives a running `LocalMarket`, which stops after the test."""
    yield from _markets(tmp_path_factory)


@pytest.fixture(scope="module")
def start_module_market(tmp_path_factory):
    """The same, for a market that the tests of one module share."""
    yield from _markets(tmp_path_factory)
