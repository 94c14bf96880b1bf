"""Tests for whether a service is being hurt. No I/O. docs/harvest-rules.md states each rule."""

import bisect
import math
import statistics
from collections import deque
from dataclasses import dataclass
from typing import Protocol

# Neighbouring epochs are alike, so the metric is judged on means of this many.
BLOCK_EPOCHS = 10
LEAST_BASELINE_BLOCKS = 8
# In standard deviations of a block: what counts as noise, and how much evidence makes an alarm.
METRIC_SLACK = 2.0
METRIC_ALARM = 4.0
SEVERE_STALL_THRESHOLDS = 10


@dataclass(frozen=True, slots=True)
class Epoch:
    """What happened between two observations."""

    at_seconds: float
    seconds: float
    stall_seconds: float | None
    refaulted_bytes: int
    metric: float | None


@dataclass(frozen=True, slots=True)
class Harm:
    reason: str
    is_severe: bool = False


class Detector(Protocol):
    @property
    def is_ready(self) -> bool:
        """Whether it could tell of harm now."""

    def judge(self, epoch: Epoch) -> Harm | None: ...


class Excess:
    """A one-sided cumulative sum. It is capped, so that an alarm ends soon after its cause."""

    def __init__(self, limit: float) -> None:
        self._limit = limit
        self._total = 0.0

    def passes_limit(self, excess: float) -> bool:
        self._total = min(max(self._total + excess, 0), 2 * self._limit)
        return excess > 0 and self._total > self._limit


class StallAbove:
    """Tasks wait for memory for more than `threshold` of the time."""

    def __init__(self, threshold: float, patience_seconds: float) -> None:
        self._threshold = threshold
        self._excess = Excess(threshold * patience_seconds)
        self.is_ready = False

    def judge(self, epoch: Epoch) -> Harm | None:
        self.is_ready = epoch.stall_seconds is not None
        if epoch.stall_seconds is None:
            return None
        if not self._excess.passes_limit(epoch.stall_seconds - self._threshold * epoch.seconds):
            return None
        share = epoch.stall_seconds / epoch.seconds
        is_severe = share > SEVERE_STALL_THRESHOLDS * self._threshold
        return Harm(f"stalled on memory {share:.1%} of the time", is_severe)


class RefaultsAbove:
    """Pages come back much faster than they are taken, which fast swap may hide from the stall."""

    is_ready = False  # It says nothing of how much each refault hurts, so it is not enough alone.

    def __init__(self, allowed_bytes_per_second: float, limit_bytes: int) -> None:
        self._allowed = allowed_bytes_per_second
        self._excess = Excess(limit_bytes)

    def judge(self, epoch: Epoch) -> Harm | None:
        excess_bytes = epoch.refaulted_bytes - self._allowed * epoch.seconds
        return Harm("pages are coming back") if self._excess.passes_limit(excess_bytes) else None


class Window:
    """The values of the last so many seconds, in order of size."""

    def __init__(self, seconds: float) -> None:
        self._seconds = seconds
        self._arrivals: deque[tuple[float, float]] = deque()
        self.values: list[float] = []

    def add(self, at_seconds: float, value: float) -> None:
        self._arrivals.append((at_seconds, value))
        bisect.insort(self.values, value)

    def expire(self, now_seconds: float) -> None:
        while self._arrivals and self._arrivals[0][0] <= now_seconds - self._seconds:
            del self.values[bisect.bisect_left(self.values, self._arrivals.popleft()[1])]

    def quantile(self, share: float) -> float:
        return self.values[int(share * len(self.values))]


class MetricBelow:
    """While pages come back, the metric is worse than `threshold` and its own noise explain."""

    def __init__(self, threshold: float, window_seconds: float) -> None:
        self._threshold = threshold
        self._baseline = Window(window_seconds)
        self._baseline_blocks = Window(window_seconds)
        self._clean: list[float] = []
        self._paging: list[float] = []
        self._excess = Excess(METRIC_ALARM)
        self.is_ready = False

    def judge(self, epoch: Epoch) -> Harm | None:
        self._baseline.expire(epoch.at_seconds)
        self._baseline_blocks.expire(epoch.at_seconds)
        has_baseline = len(self._baseline_blocks.values) >= LEAST_BASELINE_BLOCKS
        self.is_ready = has_baseline and epoch.metric is not None
        if epoch.metric is None:
            return None
        if not epoch.refaulted_bytes:
            self._baseline.add(epoch.at_seconds, epoch.metric)
            if (mean := _gather(self._clean, epoch.metric)) is not None:
                self._baseline_blocks.add(epoch.at_seconds, mean)
            return None
        if not has_baseline:
            return None
        usual, noise = self._usual_and_noise()
        tolerated = usual - self._threshold * abs(usual)
        # One epoch is noisier than a block, by at most this much.
        if epoch.metric < min(self._baseline.values[0], tolerated - 4 * noise * BLOCK_EPOCHS**0.5):
            return Harm("the metric is far below its baseline", is_severe=True)
        mean = _gather(self._paging, epoch.metric)
        if mean is not None and self._excess.passes_limit(
            (tolerated - mean) / noise - METRIC_SLACK
        ):
            return Harm("the metric is below its baseline")
        return None

    def _usual_and_noise(self) -> tuple[float, float]:
        """The median block, and the spread of the worse half as a normal's standard deviation."""
        blocks = self._baseline_blocks
        usual = blocks.quantile(0.5)
        spread = max((usual - blocks.quantile(0.05)) / 1.645, (blocks.quantile(0.84) - usual) / 2)
        # A short baseline may look calmer than it is.
        spread *= 1 + 2 / math.sqrt(len(blocks.values))
        return usual, max(spread, self._threshold * abs(usual) / 4, 1e-12)


class P99Below:
    """The paper's rule: the worst percentile of all epochs against that of those with no page-in.

    Without a metric, the rate of page-ins stands in for one.
    """

    def __init__(self, threshold: float, window_seconds: float) -> None:
        self._threshold = threshold
        self._baseline = Window(window_seconds)
        self._recent = Window(window_seconds)
        self._has_metric = False

    @property
    def is_ready(self) -> bool:
        return bool(self._baseline.values)

    def judge(self, epoch: Epoch) -> Harm | None:
        if epoch.metric is not None and not self._has_metric:
            self._has_metric = True
            for window in (self._baseline, self._recent):
                window.expire(math.inf)
        value = epoch.metric if self._has_metric else -epoch.refaulted_bytes / epoch.seconds
        self._baseline.expire(epoch.at_seconds)
        self._recent.expire(epoch.at_seconds)
        if value is None:
            return None
        self._recent.add(epoch.at_seconds, value)
        if not epoch.refaulted_bytes:
            self._baseline.add(epoch.at_seconds, value)
        if not self.is_ready:
            return None
        if value < self._baseline.values[0]:
            return Harm("worse than every point of the baseline", is_severe=True)
        usual = self._baseline.quantile(0.01)
        if self._recent.quantile(0.01) < usual - self._threshold * abs(usual):
            return Harm("the p99 is worse than its baseline")
        return None


def _gather(block: list[float], value: float) -> float | None:
    """Add to a block; once it is full, empty it and give its mean."""
    block.append(value)
    if len(block) < BLOCK_EPOCHS:
        return None
    mean = statistics.fmean(block)
    block.clear()
    return mean
