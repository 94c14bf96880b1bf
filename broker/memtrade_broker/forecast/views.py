"""A producer's forecasts against what happened, as the API shows them."""

from memtrade_broker.clock import SECOND_US, to_datetime
from memtrade_broker.forecast.outlook import STEP_SECONDS
from memtrade_broker.forecast.service import SHOWN_TERM_SECONDS
from memtrade_broker.forecast.supply import STEP_US
from memtrade_broker.market import Transaction
from memtrade_broker.tables import HistoryRow, ProducerRow
from memtrade_protocol import models
from memtrade_protocol.units import MIB

TERM_STEPS = SHOWN_TERM_SECONDS // STEP_SECONDS


def current_bytes(tx: Transaction, producer: ProducerRow) -> int | None:
    forecast = producer.forecast
    if forecast is None or not forecast.is_fresh(tx.now_us):
        return None
    recent_mib = producer.history.unseen_free_mib
    return _to_bytes(forecast.bound_mib(SHOWN_TERM_SECONDS, tx.settings.risk, recent_mib))


def show(tx: Transaction, producer: ProducerRow, last_seconds: float) -> models.ProducerForecast:
    row = tx.session.get(HistoryRow, producer.id)
    free_mib = row.free_mib.by_step() if row else {}
    forecast_mib = row.forecast_mib.by_step() if row else {}
    first_step = (tx.now_us - last_seconds * SECOND_US) // STEP_US
    points = [
        models.ForecastPoint(
            at=to_datetime((step + 1) * STEP_US),
            free_bytes=round(mib) * MIB,
            forecast_bytes=_to_bytes(forecast_mib.get(step)),
            actual_bytes=_to_bytes(_lowest_after(free_mib, step)),
        )
        for step, mib in free_mib.items()
        if step >= first_step
    ]
    scored = [
        (point.forecast_bytes, point.actual_bytes)
        for point in points
        if point.forecast_bytes is not None and point.actual_bytes is not None
    ]
    offered = sum(forecast for forecast, _ in scored)
    model = producer.forecast.outlook.model if producer.forecast else None
    return models.ProducerForecast(
        producer_id=producer.id,
        risk=tx.settings.risk,
        term_seconds=SHOWN_TERM_SECONDS,
        step_seconds=STEP_SECONDS,
        model=f"ARIMA({len(model.ar)},{model.differences},{len(model.ma)})" if model else None,
        tuned_at=to_datetime(row.tuned_us) if model and row and row.tuned_us else None,
        shortfall=1 - sum(map(min, scored)) / offered if offered else None,
        points=points,
    )


def _lowest_after(free_mib: dict[int, float], step: int) -> float | None:
    """None unless the whole term was seen."""
    term = range(step + 1, step + 1 + TERM_STEPS)
    return min(free_mib[at] for at in term) if all(at in free_mib for at in term) else None


def _to_bytes(mib: float | None) -> int | None:
    return None if mib is None else round(mib) * MIB
