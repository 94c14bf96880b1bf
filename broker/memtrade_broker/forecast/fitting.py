"""Chooses and fits a machine's ARIMA model, and applies it as a linear filter."""

import warnings
from collections.abc import Iterator, Sequence

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from memtrade_broker.forecast.outlook import DAY_STEPS, Model

Shares = NDArray[np.float64]

ORDERS = ((1, 0, 0), (3, 0, 0), (12, 0, 0), (1, 0, 1), (1, 1, 0), (3, 1, 0), (0, 1, 1))
FILTER_STEPS = 48
"""How far back a forecast looks. A finite filter gives the same answer wherever history starts."""
TUNING_HORIZON_STEPS = 12
TUNING_STEPS = 3 * DAY_STEPS
FEWEST_STEPS = 2 * FILTER_STEPS
CONSTANT_SHARE = 1e-9


def tune_model(filled: Shares) -> Model:
    """The order whose fit to the older three quarters best predicts the newest quarter."""
    gaps = np.flatnonzero(np.isnan(filled))
    filled = filled[gaps[-1] + 1 if len(gaps) else 0 :][-TUNING_STEPS:]
    split = len(filled) * 3 // 4
    if len(filled) < FEWEST_STEPS or np.ptp(filled[:split]) < CONSTANT_SHARE:
        return Model()
    coming = sliding_window_view(filled[split + 1 :], TUNING_HORIZON_STEPS)

    def error(model: Model) -> float:
        paths = forecast_paths(filled, model, range(1, TUNING_HORIZON_STEPS + 1))
        return float(np.mean((paths[split : split + len(coming)] - coming) ** 2))

    return min([Model(), *_fits(filled[:split])], key=error)


def forecast_paths(filled: Shares, model: Model, ahead_steps: Sequence[int]) -> Shares:
    """Row t forecasts each of `ahead_steps` after t, or is NaN without enough steps up to t."""
    padded = np.r_[np.full(FILTER_STEPS - 1, np.nan), filled - model.mean_share]
    one_step = _one_step_weights(model)
    weights = np.eye(FILTER_STEPS + max(ahead_steps), FILTER_STEPS)
    for ahead in range(max(ahead_steps)):
        weights[FILTER_STEPS + ahead] = one_step @ weights[ahead : ahead + FILTER_STEPS]
    paths = [np.correlate(padded, weights[FILTER_STEPS - 1 + ahead]) for ahead in ahead_steps]
    shares: Shares = np.array(paths).T + model.mean_share
    return shares


def _one_step_weights(model: Model) -> Shares:
    """The model as a pure autoregression, oldest lag first."""
    ar = np.r_[1.0, np.negative(model.ar)]
    for _ in range(model.differences):
        ar = np.convolve(ar, [1.0, -1.0])
    series = np.pad(ar, (0, FILTER_STEPS + 1 - len(ar)))
    for lag in range(1, len(series)):
        for back, weight in enumerate(model.ma[:lag], start=1):
            series[lag] -= weight * series[lag - back]
    weights: Shares = -series[:0:-1]
    if model.differences:
        # The oldest lag stands for the tail that was cut off, so that a level stays level.
        weights[0] += 1 - weights.sum()
    return weights


def _fits(filled: Shares) -> Iterator[Model]:
    """Every order that can be estimated and is stable."""
    from statsmodels.tsa.arima.estimators.burg import burg
    from statsmodels.tsa.arima.estimators.hannan_rissanen import hannan_rissanen

    for ar_order, differences, ma_order in ORDERS:
        mean_share = 0.0 if differences else float(filled.mean())
        series = np.diff(filled - mean_share, differences)
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                if ma_order:
                    fit, _ = hannan_rissanen(
                        series, ar_order, ma_order, demean=False, unbiased=False
                    )
                else:
                    fit, _ = burg(series, ar_order, demean=False)
                is_stable = fit.is_stationary and fit.is_invertible
        except (ValueError, np.linalg.LinAlgError):
            continue
        if is_stable:
            ar, ma = tuple(fit.ar_params.tolist()), tuple(fit.ma_params.tolist())
            yield Model(ar, differences, ma, mean_share)
