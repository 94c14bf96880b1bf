"""The share of a producer's slabs that it did not take back early. No I/O."""

# A newcomer counts as having kept nine slabs in ten, so one early loss does not sink it.
PRIOR_SLABS = 10
PRIOR_KEPT_SLABS = 9


def reputation(kept_slabs: int, revoked_slabs: int) -> float:
    return (kept_slabs + PRIOR_KEPT_SLABS) / (kept_slabs + revoked_slabs + PRIOR_SLABS)
