"""Token buckets, in bounded memory. Used from the event loop alone."""

import time
from collections import OrderedDict
from collections.abc import Callable, Hashable

MAX_BUCKETS = 200_000


class Buckets:
    """One number a key: the time at which its bucket will be full again."""

    def __init__(
        self,
        per_second: float,
        burst: float,
        most_keys: int = MAX_BUCKETS,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self._step_seconds = 1 / per_second
        self._slack_seconds = (max(burst, 1) - 1) / per_second
        self._most_keys = most_keys
        self._clock = clock
        self._full_at: OrderedDict[Hashable, float] = OrderedDict()

    def __contains__(self, key: Hashable) -> bool:
        return key in self._full_at

    def wait_seconds(self, key: Hashable) -> float:
        """Zero if the key may take one now."""
        return max(self._full_at.get(key, 0) - self._slack_seconds - self._clock(), 0)

    def take(self, key: Hashable) -> float:
        """Take one and return zero, or take none and return how long to wait."""
        wait_seconds = self.wait_seconds(key)
        if not wait_seconds:
            self._full_at[key] = max(self._full_at.get(key, 0), self._clock()) + self._step_seconds
        self._full_at.move_to_end(key)
        if len(self._full_at) > self._most_keys:
            self._full_at.popitem(last=False)
        return wait_seconds
