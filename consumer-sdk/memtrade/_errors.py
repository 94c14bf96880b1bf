"""The SDK's own branch of the tree in `memtrade_protocol.errors`.

MemtradeError
└── CacheClosed    a cache was used after it, or its client, was closed
"""

from memtrade_protocol.errors import MemtradeError


class CacheClosed(MemtradeError):
    pass
