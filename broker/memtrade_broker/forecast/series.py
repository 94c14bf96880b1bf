"""A bounded run of values on the forecast's grid, packed for the database. No I/O and no NumPy."""

import math
import struct
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

from memtrade_broker.forecast.outlook import HISTORY_STEPS

_LAST_STEP = struct.Struct("<q")
_VALUE = struct.Struct("<f")
_GAP = _VALUE.pack(math.nan)


@dataclass(frozen=True, slots=True)
class Series:
    last_step: int = 0
    packed: bytes = b""

    @property
    def first_step(self) -> int:
        return self.last_step + 1 - len(self.packed) // _VALUE.size

    def values(self) -> Sequence[float]:
        """Oldest first, with NaN in a gap."""
        return struct.unpack(f"<{len(self.packed) // _VALUE.size}f", self.packed)

    def by_step(self) -> dict[int, float]:
        steps = enumerate(self.values(), self.first_step)
        return {step: value for step, value in steps if not math.isnan(value)}

    def append(self, step: int, value: float) -> Self:
        """Steps from `step` on are replaced, as after a clock was set back."""
        kept_steps = step - self.first_step
        if not self.packed or kept_steps <= 0 or step - self.last_step >= HISTORY_STEPS:
            return type(self)(step, _VALUE.pack(value))
        before = self.packed[: kept_steps * _VALUE.size] + _GAP * (step - self.last_step - 1)
        return type(self)(step, (before + _VALUE.pack(value))[-HISTORY_STEPS * _VALUE.size :])

    def to_bytes(self) -> bytes:
        return _LAST_STEP.pack(self.last_step) + self.packed

    @classmethod
    def from_bytes(cls, stored: bytes) -> Self:
        return cls(_LAST_STEP.unpack_from(stored)[0], stored[_LAST_STEP.size :])
