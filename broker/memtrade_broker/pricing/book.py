"""One zone's requests and supply as arrays, so that a policy can weigh many prices at once."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Self, overload

import numpy as np
from numpy.typing import NDArray

from memtrade_broker.pricing.policy import SeenRequest, Supply, ZoneSnapshot

Floats = NDArray[np.float64]


@dataclass(frozen=True, eq=False)
class Requests(Sequence[SeenRequest]):
    """Requests by column. A request without a cap has an infinite one."""

    slabs: Floats
    caps: Floats
    filled_slabs: Floats

    @classmethod
    def of(cls, requests: Sequence[SeenRequest]) -> Self:
        if isinstance(requests, cls):
            return requests
        rows = [(slabs, np.inf if cap is None else cap, filled) for slabs, cap, filled in requests]
        return cls(*np.array(rows, dtype=np.float64).reshape(-1, 3).T)

    def wanted_at(self, prices: Any) -> Floats:
        """The slabs of the requests whose caps allow each price."""
        priced_out = _total_below(self.caps, self.slabs, prices, inclusive=False)
        return float(self.slabs.sum()) - priced_out

    def __len__(self) -> int:
        return len(self.slabs)

    def __iter__(self) -> Iterator[SeenRequest]:
        slabs, filled = self.slabs.astype(int).tolist(), self.filled_slabs.astype(int).tolist()
        caps = [None if cap == np.inf else int(cap) for cap in self.caps.tolist()]
        return map(SeenRequest._make, zip(slabs, caps, filled, strict=True))

    @overload
    def __getitem__(self, index: int) -> SeenRequest: ...
    @overload
    def __getitem__(self, index: slice) -> "Requests": ...
    def __getitem__(self, index: int | slice) -> "SeenRequest | Requests":
        rows = index if isinstance(index, slice) else [index]
        part = Requests(self.slabs[rows], self.caps[rows], self.filled_slabs[rows])
        return part if isinstance(index, slice) else next(iter(part))


def supply_of(snapshot: ZoneSnapshot) -> Sequence[Supply]:
    return snapshot.floors or [Supply(snapshot.free_slabs + snapshot.leased_slabs, 0)]


def offered_at(supply: Sequence[Supply], prices: Any) -> Floats:
    """The slabs of the producers whose floors allow each price."""
    slabs, floors = np.array(supply, dtype=np.float64).T
    return _total_below(floors, slabs, prices, inclusive=True)


def _total_below(limits: Floats, slabs: Floats, prices: Any, *, inclusive: bool) -> Floats:
    order = np.argsort(limits)
    totals = np.concatenate(([0.0], np.cumsum(slabs[order])))
    return np.asarray(
        totals[np.searchsorted(limits[order], prices, "right" if inclusive else "left")]
    )
