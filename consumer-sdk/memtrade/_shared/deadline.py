"""When a call is due."""

import time

BYTES_PER_EXTRA_SECOND = 32 << 20
# A key of a batch takes as long as moving this much.
BYTES_PER_KEY = 8 << 10


class Deadline:
    """An elastic one, which the caller did not choose, grows with the work to be done."""

    def __init__(self, seconds: float, *, is_elastic: bool = False) -> None:
        self._at = time.monotonic() + seconds
        self._is_elastic = is_elastic

    def allow_for(self, *, size_bytes: int = 0, keys: int = 0) -> None:
        if self._is_elastic:
            self._at += (size_bytes + keys * BYTES_PER_KEY) / BYTES_PER_EXTRA_SECOND

    @property
    def seconds_left(self) -> float:
        return max(self._at - time.monotonic(), 0.0)

    @property
    def has_passed(self) -> bool:
        return time.monotonic() >= self._at
