"""What a price policy sees and what it must answer, for the broker and the simulator. No I/O."""

import json
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from numbers import Real
from typing import Any, NamedTuple, Protocol

OPENING_SHARE = 0.25
MEMORY_LIMIT_BYTES = 16_384


class SeenRequest(NamedTuple):
    """A running lease, or a request that was queued or refused in the last interval."""

    slabs: int
    cap_nanousd_per_gib_hour: int | None
    filled_slabs: int


class Supply(NamedTuple):
    """The slabs, leased or free, of the producers that have one floor price."""

    slabs: int
    floor_nanousd_per_gib_hour: int


@dataclass(frozen=True)
class ZoneSnapshot:
    zone: str
    now_us: int
    producers: int
    free_slabs: int
    leased_slabs: int
    price_nanousd_per_gib_hour: int | None
    """None until the zone has had a price. A policy is then shown a quarter of spot."""
    spot_nanousd_per_gib_hour: int = 0
    requests: Sequence[SeenRequest] = ()
    floors: Sequence[Supply] = ()
    """If empty, no producer has a floor."""
    memory: dict[str, Any] = field(default_factory=dict)
    """JSON that the policy may change, and gets back next time on whichever replica it runs."""


class PricePolicy(Protocol):
    def next_price(self, snapshot: ZoneSnapshot) -> int:
        """Nano-dollars per GiB-hour for terms that start from now on."""


@dataclass(frozen=True)
class FixedPrice:
    price_nanousd_per_gib_hour: int

    def next_price(self, snapshot: ZoneSnapshot) -> int:
        return self.price_nanousd_per_gib_hour


class Decision(NamedTuple):
    price: int
    memory: dict[str, Any]
    fault: str | None = None
    """What the policy did wrong. The price and the memory are then the last ones."""


def opening_price(spot_nanousd_per_gib_hour: int) -> int:
    return math.ceil(spot_nanousd_per_gib_hour * OPENING_SHARE)


def decide(policy: PricePolicy, snapshot: ZoneSnapshot) -> Decision:
    """The next price, which is never above spot, whatever the policy does."""
    spot, last = snapshot.spot_nanousd_per_gib_hour, snapshot.price_nanousd_per_gib_hour
    if last is None:
        last = opening_price(spot)
    # A copy, so that a policy that fails half-way leaves nothing behind.
    shown = replace(snapshot, price_nanousd_per_gib_hour=last, memory=_stored(snapshot.memory))
    try:
        answer: object = policy.next_price(shown)
    except (Exception, SystemExit) as error:
        fault = f"raised {type(error).__name__}: {error}"
    else:
        if isinstance(answer, bool) or not isinstance(answer, Real) or not _is_price(answer):
            fault = f"returned {answer!r:.60}, not a number of nano-dollars from 0 up"
        else:
            try:
                return Decision(round(min(float(answer), spot)), _stored(shown.memory))
            except (TypeError, ValueError, RecursionError) as error:
                fault = f"left a memory that cannot be stored: {error}"
    return Decision(min(last, spot), snapshot.memory, " ".join(fault.split())[:300])


def _is_price(answer: Any) -> bool:
    return bool(0 <= answer < 2**63)


def _stored(memory: Mapping[str, Any]) -> dict[str, Any]:
    text = json.dumps(memory, allow_nan=False)
    if len(text) > MEMORY_LIMIT_BYTES:
        raise ValueError(f"its JSON is over {MEMORY_LIMIT_BYTES:,} bytes")
    return dict(json.loads(text))
