"""What to ask a monitoring service for, and how to be let in."""

import math
import time
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from memtrade_protocol.errors import InvalidInput
from memtrade_sim.memory_trace.model import STEP_SECONDS, STEPS_PER_DAY

DEFAULT_DAYS = 7
MAX_DAYS = 3660


@dataclass(frozen=True)
class Query:
    # Unix time; by default, now.
    until_seconds: float | None = None
    # Label matchers, such as job="node", or CloudWatch dimensions, such as InstanceType=r5.large.
    select: str = ""
    token: str | None = field(default=None, repr=False)
    password: str | None = field(default=None, repr=False)
    headers: Mapping[str, str] = field(default_factory=dict, repr=False)
    ca_file: Path | None = None
    allow_http: bool = False

    def span_seconds(self, days: float | None) -> tuple[int, int]:
        """The start and end of the last whole steps."""
        if not 0 < (days := days or DEFAULT_DAYS) <= MAX_DAYS:
            raise InvalidInput(f"cannot ask for {days:g} days; give --days of at most {MAX_DAYS}")
        end = int((self.until_seconds or time.time()) // STEP_SECONDS * STEP_SECONDS)
        return end - math.ceil(days * STEPS_PER_DAY) * STEP_SECONDS, end
