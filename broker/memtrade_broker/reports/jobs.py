"""Background work for reports."""

from memtrade_broker.market import Market

TICK_SECONDS = 1


def tick(market: Market) -> None:
    pass
