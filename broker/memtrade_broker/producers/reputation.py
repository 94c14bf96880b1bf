"""The share of a producer's leased slab-time that it did not take back early. No I/O."""

import heapq
from dataclasses import dataclass, replace
from typing import Self

from memtrade_broker.clock import SECOND_US

HALF_LIFE_US = 7 * 86_400 * SECOND_US
# A newcomer counts as having kept nine tenths of a GiB-hour, so one early loss does not sink it.
PRIOR_SLAB_SECONDS = 16 * 3600
PRIOR_KEPT_SHARE = 0.9
# Nobody can check a report, so all that one account says takes at most this share off the score.
MAX_REPORTED_SHARE = 0.1
MAX_REPORTERS = 16
# Of a term that was cut short, this much counts in full and the rest as its account's report.
FULL_WEIGHT_US = 3600 * SECOND_US


@dataclass(frozen=True, slots=True)
class TrackRecord:
    """Slab-time as it weighs at `at_us`."""

    at_us: int = 0
    kept_slab_seconds: float = 0
    revoked_slab_seconds: float = 0
    """What was left of their terms when slabs were taken back."""
    reports: tuple[tuple[str, float], ...] = ()
    """Each account's slab-seconds lost to failures that it reported, or far into a term."""

    def add(
        self, now_us: int, kept_slab_seconds: float = 0, revoked_slab_seconds: float = 0
    ) -> Self:
        aged = self._aged(now_us)
        return replace(
            aged,
            kept_slab_seconds=aged.kept_slab_seconds + kept_slab_seconds,
            revoked_slab_seconds=aged.revoked_slab_seconds + revoked_slab_seconds,
        )

    def report(self, now_us: int, account_id: str, lost_slab_seconds: float) -> Self:
        aged = self._aged(now_us)
        reports = dict(aged.reports)
        reports[account_id] = reports.get(account_id, 0) + lost_slab_seconds
        largest = heapq.nlargest(MAX_REPORTERS, reports.items(), key=lambda report: report[1])
        return replace(aged, reports=tuple(largest))

    def reputation(self, now_us: int) -> float:
        """From 0 to 1. With no new evidence it drifts back to a newcomer's."""
        aged = self._aged(now_us)
        leased = aged.kept_slab_seconds + aged.revoked_slab_seconds + PRIOR_SLAB_SECONDS
        score = (aged.kept_slab_seconds + PRIOR_KEPT_SHARE * PRIOR_SLAB_SECONDS) / leased
        for _, lost in aged.reports:
            score *= 1 - min(lost / (leased + lost), MAX_REPORTED_SHARE)
        return score

    def _aged(self, now_us: int) -> Self:
        if now_us <= self.at_us:
            return self
        weight = 0.5 ** ((now_us - self.at_us) / HALF_LIFE_US)
        return type(self)(
            now_us,
            self.kept_slab_seconds * weight,
            self.revoked_slab_seconds * weight,
            tuple((account_id, lost * weight) for account_id, lost in self.reports),
        )
