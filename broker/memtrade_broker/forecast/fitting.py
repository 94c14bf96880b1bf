"""Chooses and fits a machine's ARIMA model, and applies it as a linear filter."""

import warnings
from collections.abc import Iterator

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from memtrade_broker.forecast.outlook import Model

Shares = NDArray[np.float64]

ORDERS = ((1, 0, 0), (3, 0, 0), (12, 0, 0), (1, 0, 1), (1, 1, 0), (3, 1, 0), (0, 1, 1))
FILTER_STEPS = 48
"""How far back a forecast looks. A finite filter gives the same answer wherever history starts."""
TUNING_HORIZON_STEPS = 12
FEWEST_STEPS = 4 * TUNING_HORIZON_STEPS
CONSTANT_SHARE = 1e-9


def tune_model(filled: Shares) -> Model:
    """The order whose fit to the older three quarters best predicts the newest quarter."""
    split = len(filled) * 3 // 4
    if len(filled) < FEWEST_STEPS or np.ptp(filled[:split]) < CONSTANT_SHARE:
        return Model()
    coming = sliding_window_view(filled[split + 1 :], min(TUNING_HORIZON_STEPS, split // 4))

    def error(model: Model) -> float:
        paths = forecast_paths(filled, model, coming.shape[1])[split : split + len(coming)]
        return float(np.mean((paths - coming) ** 2))

    return min([Model(), *_fits(filled[:split])], key=error)


def forecast_paths(filled: Shares, model: Model, horizon_steps: int) -> Shares:
    """Row t is the forecast of the steps after t, from the steps up to t."""
    padded = np.pad(filled - model.mean_share, (FILTER_STEPS - 1, 0), mode="edge")
    windows = np.ascontiguousarray(sliding_window_view(padded, FILTER_STEPS))
    one_step = _one_step_weights(model)
    weights = np.zeros((FILTER_STEPS + horizon_steps, FILTER_STEPS))
    weights[:FILTER_STEPS] = np.eye(FILTER_STEPS)
    for ahead in range(horizon_steps):
        weights[FILTER_STEPS + ahead] = one_step @ weights[ahead : ahead + FILTER_STEPS]
    # einsum stays on one thread, where BLAS would start a pool in every worker.
    paths: Shares = np.einsum("tl,hl->th", windows, weights[FILTER_STEPS:])
    return paths + model.mean_share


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
