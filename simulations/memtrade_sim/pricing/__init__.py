"""Price policies compared on the same consumers, supply and spot prices."""

from memtrade_sim.pricing.comparison import Comparison, Outcome, compare
from memtrade_sim.pricing.conditions import Conditions, replay_conditions

__all__ = ["Comparison", "Conditions", "Outcome", "compare", "replay_conditions"]
