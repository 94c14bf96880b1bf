"""How the broker's immutable values are stored in one column each."""

import json
import struct
from dataclasses import astuple
from itertools import accumulate, pairwise
from typing import Any

from sqlalchemy import Dialect, LargeBinary, Text, TypeDecorator

from memtrade_broker.forecast.outlook import Model, Outlook
from memtrade_broker.forecast.series import Series
from memtrade_broker.forecast.supply import Forecast, SupplyHistory
from memtrade_broker.ledger.meter import Meter, Slab
from memtrade_broker.producers.reputation import TrackRecord
from memtrade_broker.sharing.partitions import Holder, PartitionMap, Slot


class MeterText(TypeDecorator[Meter]):
    impl = Text
    cache_ok = True

    def process_bind_param(self, value: Meter | None, dialect: Dialect) -> str:
        assert value is not None
        return json.dumps([value.rates, value.slabs, value.next_slab_id, value.accrued_units])

    def process_result_value(self, value: Any, dialect: Dialect) -> Meter:
        rates, slabs, *counts = json.loads(value)
        return Meter(tuple(map(tuple, rates)), tuple(Slab(*slab) for slab in slabs), *counts)


class HistoryText(TypeDecorator[SupplyHistory]):
    impl = Text
    cache_ok = True

    def process_bind_param(self, value: SupplyHistory | None, dialect: Dialect) -> str:
        assert value is not None
        counts = value.step, value.step_free_mib, value.unseen_free_mib
        return json.dumps([value.lows, value.ended, counts])

    def process_result_value(self, value: Any, dialect: Dialect) -> SupplyHistory:
        lows, ended, (step, step_mib, unseen_mib) = json.loads(value)
        lows, ended = tuple(map(tuple, lows)), ended and tuple(ended)
        return SupplyHistory(lows, step, step_mib, unseen_mib, ended)


class TrackRecordText(TypeDecorator[TrackRecord]):
    impl = Text
    cache_ok = True

    def process_bind_param(self, value: TrackRecord | None, dialect: Dialect) -> str:
        assert value is not None
        return json.dumps(astuple(value))

    def process_result_value(self, value: Any, dialect: Dialect) -> TrackRecord:
        at_us, kept, revoked, reports = json.loads(value)
        return TrackRecord(at_us, kept, revoked, tuple(map(tuple, reports)))


class ForecastBytes(TypeDecorator[Forecast]):
    """A line of JSON, then the tables packed: every heartbeat reads hundreds of numbers."""

    impl = LargeBinary
    cache_ok = True

    def process_bind_param(self, value: Forecast | None, dialect: Dialect) -> bytes | None:
        if value is None:
            return None
        outlook = value.outlook
        rows = (*outlook.bounds, *outlook.blends)
        head = [
            outlook.model and astuple(outlook.model),
            outlook.latest_share,
            (value.step, value.capacity_mib, len(outlook.bounds)),
            [len(row) for row in rows],
        ]
        numbers = [number for row in rows for number in row]
        return json.dumps(head).encode() + b"\n" + struct.pack(f"<{len(numbers)}d", *numbers)

    def process_result_value(self, value: Any, dialect: Dialect) -> Forecast | None:
        if value is None:
            return None
        head, _, packed = bytes(value).partition(b"\n")
        model, latest_share, (step, capacity_mib, horizons), lengths = json.loads(head.decode())
        if model is not None:
            ar, differences, ma, mean_share = model
            model = Model(tuple(ar), differences, tuple(ma), mean_share)
        numbers = struct.unpack(f"<{sum(lengths)}d", packed)
        rows = tuple([numbers[start:end] for start, end in pairwise([0, *accumulate(lengths)])])
        outlook = Outlook(model, latest_share, rows[:horizons], rows[horizons:])
        return Forecast(outlook, step, capacity_mib)


class PartitionMapText(TypeDecorator[PartitionMap]):
    impl = Text
    cache_ok = True

    def process_bind_param(self, value: PartitionMap | None, dialect: Dialect) -> str | None:
        return None if value is None else json.dumps([value.slots, value.holders])

    def process_result_value(self, value: Any, dialect: Dialect) -> PartitionMap | None:
        if value is None:
            return None
        slots, holders = json.loads(value)
        return PartitionMap(
            tuple(map(Slot._make, slots)), {name: Holder(*it) for name, it in holders.items()}
        )


class SeriesBytes(TypeDecorator[Series]):
    impl = LargeBinary
    cache_ok = True

    def process_bind_param(self, value: Series | None, dialect: Dialect) -> bytes:
        assert value is not None
        return value.to_bytes()

    def process_result_value(self, value: Any, dialect: Dialect) -> Series:
        return Series.from_bytes(bytes(value))
