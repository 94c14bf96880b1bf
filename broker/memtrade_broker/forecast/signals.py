"""Rival estimates of the lowest free share over a lease, and the blend of them that did best.

Element t of every series here uses the steps up to t and no later one, except `coming_lows`.
"""

from collections.abc import Sequence
from functools import cached_property

import numpy as np

from memtrade_broker.forecast.fitting import Shares, forecast_paths
from memtrade_broker.forecast.outlook import (
    CALIBRATION_STEPS,
    CARRY_STEPS,
    DAY_STEPS,
    HORIZONS_STEPS,
    LOOKBACK_STEPS,
    Model,
)

BLEND_QUANTILE = 0.2
BLEND_ROUNDS = 40
PROFILE_DAYS = LOOKBACK_STEPS // DAY_STEPS - 1
RECENT_STEPS = 36


class History:
    """A machine's free share, and the series derived from it that no horizon changes."""

    def __init__(self, free_share: Shares) -> None:
        self.seen = np.where(np.isfinite(free_share), np.clip(free_share, 0.0, 1.0), np.nan)
        steps = np.arange(len(free_share))
        last_seen = np.maximum.accumulate(np.where(np.isnan(self.seen), 0, steps))
        self.filled = np.where(steps - last_seen <= CARRY_STEPS, self.seen[last_seen], np.nan)

    @cached_property
    def day_low(self) -> Shares:
        return lows(self.filled, DAY_STEPS)

    @cached_property
    def week_low(self) -> Shares:
        return lows(self.filled, LOOKBACK_STEPS)

    @cached_property
    def week_mean(self) -> Shares:
        return _means(self.filled, LOOKBACK_STEPS)

    @cached_property
    def known_steps(self) -> Shares:
        """How long the machine has been watched, within the last week."""
        watched = ~np.isnan(lows(self.seen, RECENT_STEPS))
        return sums(watched.astype(np.float64), LOOKBACK_STEPS)

    def model_lows(self, model: Model, horizons: int = len(HORIZONS_STEPS)) -> Shares:
        """A row for each of the first horizons: the lowest point of the model's path to it."""
        paths = forecast_paths(self.filled, model, HORIZONS_STEPS[:horizons])
        return np.minimum.accumulate(np.minimum(paths.T, self.filled))

    def signals(self, model_low: Shares, horizon_steps: int) -> Shares:
        """A row for each signal. One that lacks the history it needs is the week's low."""
        lease_low = lows(self.filled, horizon_steps)
        # A step to spare on either side, since daily jobs do not start on the dot.
        around = lows(self.filled, horizon_steps + 2)
        same_time = np.array(
            [
                _delayed(around, max(days * DAY_STEPS - horizon_steps - 1, 0))
                for days in range(1, PROFILE_DAYS + 1)
            ]
        )
        usual = _ratio(np.nansum(same_time, axis=0), np.isfinite(same_time).sum(axis=0))
        rows = np.array(
            [
                model_low,
                np.fmin(model_low, same_time[0]),
                np.fmin(model_low, self._over_week_low(usual)),
                np.minimum(model_low, self._over_week_low(_means(lease_low, DAY_STEPS))),
                self._over_week_low(_means(lease_low, RECENT_STEPS)),
                lease_low,
                lows(self.filled, 4 * horizon_steps),
                self.day_low,
                self.week_low,
            ]
        )
        return np.where(np.isnan(rows), self.week_low, rows)

    def _over_week_low(self, means: Shares) -> Shares:
        """Rounding must not put a mean under everything that went into it."""
        return np.maximum(means, self.week_low)

    def actuals(self, horizon_steps: int) -> Shares:
        """The lowest share in the lease after each step. NaN if unknown, or if none was offered."""
        after = np.r_[coming_lows(self.seen, horizon_steps)[1:], np.nan]
        return np.where(np.isnan(self.filled), np.nan, after)


def tune_blend(signals: Shares, actuals: Shares) -> tuple[float, ...]:
    """Weights that sum to one, by quantile regression with exponentiated gradient steps."""
    signals, actuals = signals[:, -CALIBRATION_STEPS:], actuals[-CALIBRATION_STEPS:]
    is_known = ~np.isnan(actuals)
    middle = signals[:, is_known].mean(axis=0)
    spread, wanted = signals[:, is_known] - middle, actuals[is_known] - middle
    weights = np.full(len(signals), 1 / len(signals))
    for done in range(BLEND_ROUNDS):
        # einsum stays on one thread, where BLAS would start a pool in every worker.
        is_over = np.einsum("s,st->t", weights, spread) > wanted
        slopes = np.einsum("st,t->s", spread, BLEND_QUANTILE - is_over)
        steepest = np.abs(slopes).max()
        if steepest < 1e-9:
            break
        weights *= np.exp(slopes / steepest / np.sqrt(done + 1))
        weights /= weights.sum()
    return tuple(weights.tolist())


def blended(signals: Shares, blend: Sequence[float]) -> Shares:
    """With no blend yet, every signal counts the same."""
    weights = np.array(blend) if blend else np.full(len(signals), 1 / len(signals))
    # Measured from one of the signals, so that rounding leaves a constant as it is.
    mixed: Shares = signals[-1] + np.einsum("s,st->t", weights, signals - signals[-1])
    return mixed


def lows(shares: Shares, window_steps: int) -> Shares:
    """The lowest of the last `window_steps`, passing over gaps. NaN if there is nothing else."""
    found, covered = shares.copy(), 1
    while covered < min(window_steps, len(shares)):
        reach = min(covered, window_steps - covered)
        found[reach:] = np.fmin(found[reach:], found[:-reach])
        covered += reach
    return found


def coming_lows(shares: Shares, window_steps: int) -> Shares:
    """The lowest of the `window_steps` that start with each step. NaN where they run out."""
    whole = lows(shares, window_steps)[window_steps - 1 :]
    found: Shares = np.r_[whole, np.full(len(shares) - len(whole), np.nan)]
    return found


def sums(values: Shares, window_steps: int) -> Shares:
    totals = np.cumsum(values)
    totals[window_steps:] -= totals[:-window_steps].copy()
    return totals


def _means(shares: Shares, window_steps: int) -> Shares:
    is_known = ~np.isnan(shares)
    counts = sums(is_known.astype(np.float64), window_steps)
    return _ratio(sums(np.where(is_known, shares, 0.0), window_steps), counts)


def _ratio(totals: Shares, counts: Shares) -> Shares:
    return totals / np.where(counts > 0, counts, np.nan)


def _delayed(shares: Shares, steps: int) -> Shares:
    return np.concatenate([np.full(steps, np.nan), shares])[: len(shares)]
