"""The SDK's own branch of the tree in `memtrade_protocol.errors`.

MemtradeError
├── CacheClosed          a cache was used after it, or its client, was closed
├── RegionClosed         so was a region, or it was used in a forked child
├── RegionUnavailable    this process may not use userfaultfd, or the kernel lacks it
└── PagingError          a region's pages could not be stored; they are still resident
"""

from memtrade_protocol.errors import MemtradeError


class CacheClosed(MemtradeError):
    pass


class RegionClosed(MemtradeError):
    pass


class RegionUnavailable(MemtradeError):
    pass


class PagingError(MemtradeError):
    pass
