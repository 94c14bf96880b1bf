"""How leased pages survive the loss of a producer, as people write it."""

import re
from dataclasses import dataclass
from typing import Literal

from memtrade_protocol.errors import InvalidInput

MAX_WIDTH = 16

_CODED = re.compile(r"\s*(\d{1,9})\s*\+\s*(\d{1,9})\s*", re.ASCII)
_COPIES = re.compile(r"\s*(\d{1,9})\s*", re.ASCII)


@dataclass(frozen=True)
class Durability:
    """Any `data_splits` of a stripe's slabs give its pages back. A replica is a whole split."""

    scheme: Literal["ec", "replicas", "disk"]
    data_splits: int
    parity_splits: int
    path: str | None = None
    """Where `disk` keeps its copy."""

    @property
    def width(self) -> int:
        """The slabs in a stripe, each on a producer of its own."""
        return self.data_splits + self.parity_splits

    @property
    def overhead(self) -> float:
        """Bytes leased for each byte stored."""
        return self.width / self.data_splits

    @property
    def for_broker(self) -> str:
        """Without the path, which is the consumer's own business."""
        return "disk" if self.scheme == "disk" else str(self)

    def check_whole_stripes(self, slabs: int) -> None:
        if slabs % self.width:
            raise InvalidInput(
                f"slabs must be a multiple of {self.width}, the width of a stripe of {self}; "
                f"ask for {slabs + -slabs % self.width}"
            )

    def __str__(self) -> str:
        if self.scheme == "ec":
            return f"ec:{self.data_splits}+{self.parity_splits}"
        if self.scheme == "replicas":
            return f"replicas:{self.width}"
        return "disk" if self.path is None else f"disk:{self.path}"


def parse_durability(text: str) -> Durability:
    """Read `ec:K+R`, `replicas:N` (N copies in all), `disk:PATH` or `disk`."""
    scheme, colon, rest = text.partition(":") if isinstance(text, str) else ("", "", "")
    scheme = scheme.strip().lower()
    if scheme == "ec" and (coded := _CODED.fullmatch(rest)):
        data_splits, parity_splits = map(int, coded.groups())
        if min(data_splits, parity_splits) < 1 or data_splits + parity_splits > MAX_WIDTH:
            raise InvalidInput(
                f"{text!r} is out of range: in ec:K+R, K and R are at least 1 "
                f"and add up to at most {MAX_WIDTH}"
            )
        return Durability("ec", data_splits, parity_splits)
    if scheme == "replicas" and (copies := _COPIES.fullmatch(rest)):
        if not 1 <= int(copies[1]) <= MAX_WIDTH:
            raise InvalidInput(
                f"{text!r} is out of range: replicas:N keeps 1 to {MAX_WIDTH} copies in all"
            )
        return Durability("replicas", 1, int(copies[1]) - 1)
    if scheme == "disk" and (not colon or (rest.strip() and "\0" not in rest)):
        return Durability("disk", 1, 0, rest or None)
    raise InvalidInput(
        f"{text!r} is not a durability; write ec:K+R (such as ec:4+2), replicas:N or disk:PATH"
    )
