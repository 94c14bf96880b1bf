"""Replays a fleet as a market: its busiest machines lease what the others leave free."""

from memtrade_sim.market.fleet import Fleet, Split, split_fleet
from memtrade_sim.market.replay import Outcome, Rules, replay

__all__ = ["Fleet", "Outcome", "Rules", "Split", "replay", "split_fleet"]
