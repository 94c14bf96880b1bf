"""Everything that a broker does in the background."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial

from memtrade_broker import interpreter
from memtrade_broker.background import repeating
from memtrade_broker.changes import ChangeFeed
from memtrade_broker.forecast.refresher import Refresher
from memtrade_broker.market import Market
from memtrade_broker.pricing.pricer import Pricer
from memtrade_broker.reports import jobs as reports
from memtrade_broker.upkeep import Upkeep


@contextmanager
def running(market: Market, pricer: Pricer) -> Iterator[None]:
    interpreter.tune()
    with ExitStack() as stack:
        for part in (ChangeFeed(market), pricer, Upkeep(market), Refresher(market)):
            stack.enter_context(part.running())
        stack.enter_context(
            repeating("reports", partial(reports.tick, market), reports.TICK_SECONDS)
        )
        yield
