"""The miss-ratio curve of a shared cache, as one worker's reads show it."""

import dataclasses
import threading
import time

from memtrade import _core
from memtrade._curve import MissRatioCurve

# The estimator takes one size for all values. Large, so that scaling it loses no precision.
NOMINAL_VALUE_BYTES = 1 << 16
# The name, the seal, and the store's own bookkeeping.
ENTRY_OVERHEAD_BYTES = 160


class Demand:
    """Takes every worker to read much as this one does, as they do behind a load balancer."""

    def __init__(self) -> None:
        self.forget_parent()

    def forget_parent(self) -> None:
        self._lock = threading.RLock()
        self._estimator = _core.TraceEstimator(seed=0, value_bytes=NOMINAL_VALUE_BYTES)
        self._since = time.monotonic()
        self._reads = self._hits = self._hit_bytes = 0

    def observe(self, keys: list[bytes], values: list[bytes | None]) -> None:
        sizes = [len(value) for value in values if value is not None]
        with self._lock:
            self._estimator.replay(keys)
            self._reads += len(keys)
            self._hits += len(sizes)
            self._hit_bytes += sum(sizes)

    @property
    def value_bytes(self) -> float:
        return self._hit_bytes / max(self._hits, 1)

    def curve(self, workers: int) -> MissRatioCurve:
        with self._lock:
            nominal = MissRatioCurve(**self._estimator.curve())
        scale = (self.value_bytes + ENTRY_OVERHEAD_BYTES) / NOMINAL_VALUE_BYTES
        return dataclasses.replace(
            nominal,
            sizes_bytes=tuple(round(size * scale) for size in nominal.sizes_bytes),
            requests_per_second=max(workers, 1) * self._reads / (time.monotonic() - self._since),
        )
