"""How much the kernel has moved between tiers, by its own counters."""

from pathlib import Path
from typing import Self

from pydantic import BaseModel, computed_field

from memtrade_producer.kernel import PAGE_BYTES, read_counters


class Movement(BaseModel, frozen=True):
    demoted_bytes: int
    promoted_bytes: int

    @computed_field  # type: ignore[prop-decorator]
    @property
    def ping_pong_bytes(self) -> int:
        """The most that can have gone both ways. Linux does not mark the pages that it demotes."""
        return min(self.demoted_bytes, self.promoted_bytes)

    def since(self, earlier: Self) -> "Movement":
        return Movement(
            demoted_bytes=max(self.demoted_bytes - earlier.demoted_bytes, 0),
            promoted_bytes=max(self.promoted_bytes - earlier.promoted_bytes, 0),
        )


def read_movement(root: Path) -> Movement:
    """Since boot."""
    counters = read_counters(root / "proc/vmstat")
    # There is one for each kind of reclaimer, and newer kernels have more kinds.
    demoted_pages = sum(count for name, count in counters.items() if name.startswith("pgdemote_"))
    return Movement(
        demoted_bytes=demoted_pages * PAGE_BYTES,
        promoted_bytes=counters.get("pgpromote_success", 0) * PAGE_BYTES,
    )
