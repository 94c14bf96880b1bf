"""The spot price of memory, which anchors and caps the market's own price."""

from memtrade_broker.pricing.spot.feeds import FileFeed, FixedAnchor, SpotFeed, open_feed
from memtrade_broker.pricing.spot.history import SpotHistory, SpotUnavailable
from memtrade_broker.pricing.spot.reading import read_spot_history

__all__ = [
    "FileFeed",
    "FixedAnchor",
    "SpotFeed",
    "SpotHistory",
    "SpotUnavailable",
    "open_feed",
    "read_spot_history",
]
