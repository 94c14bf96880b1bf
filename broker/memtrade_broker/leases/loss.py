"""The chance that producers failing together cost a lease some of its pages. No I/O."""

import functools
import math
from collections.abc import Collection, Iterable


def loss_probability(
    stripes: Iterable[Collection[str]], data_splits: int, failure_share: float
) -> float:
    """At most this, if each producer fails independently. A stripe is given as its producers.

    Stripes that share no producer are independent. Those that do are bounded twice: by the sum of
    their own chances, and by the chance that enough of all their producers fail to lose any one.
    That is exact unless stripes overlap in part.
    """
    log_survival = 0.0
    for cluster in _clusters({frozenset(stripe) for stripe in stripes}):
        tolerated = min(map(len, cluster)) - data_splits
        chance = min(
            sum(_more_fail(len(it) - data_splits, len(it), failure_share) for it in cluster),
            _more_fail(tolerated, len(frozenset().union(*cluster)), failure_share),
        )
        if chance >= 1:
            return 1.0
        log_survival += math.log1p(-chance)
    return abs(math.expm1(log_survival))


@functools.lru_cache(maxsize=1024)
def _more_fail(tolerated: int, producers: int, share: float) -> float:
    def exactly(count: int) -> float:
        return math.comb(producers, count) * share**count * (1 - share) ** (producers - count)

    if tolerated < 0:
        return 1.0
    if (complement := 1 - sum(map(exactly, range(tolerated + 1)))) > 1e-6:
        return complement
    # Rounding swamps so small a difference. Here the terms fall so fast that 32 are enough.
    return sum(map(exactly, range(tolerated + 1, min(producers, tolerated + 32) + 1)))


def _clusters(stripes: Collection[frozenset[str]]) -> Iterable[list[frozenset[str]]]:
    """Sets of stripes that are linked by the producers that they share."""
    parents = {name: name for stripe in stripes for name in stripe}

    def root(name: str) -> str:
        while parents[name] != name:
            parents[name] = parents[parents[name]]
            name = parents[name]
        return name

    for first, *others in stripes:
        for name in others:
            parents[root(name)] = root(first)
    clusters: dict[str, list[frozenset[str]]] = {}
    for stripe in stripes:
        clusters.setdefault(root(min(stripe)), []).append(stripe)
    return clusters.values()
