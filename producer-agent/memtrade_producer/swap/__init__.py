"""The swap that harvested memory goes to: what is there, and what the agent sets up if told to."""

from memtrade_producer.swap.settings import SwapSettings
from memtrade_producer.swap.setup import managed_swap, set_up_swap
from memtrade_producer.swap.state import SwapArea, SwapState, inspect_swap

__all__ = ["SwapArea", "SwapSettings", "SwapState", "inspect_swap", "managed_swap", "set_up_swap"]
