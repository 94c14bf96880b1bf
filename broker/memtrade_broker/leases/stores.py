"""Where the Redis store of a grant listens."""

from typing import NamedTuple

from memtrade_broker.tables import GrantRow


class Endpoint(NamedTuple):
    port: int | None
    tls: bool
    certificate: str | None


def address(grant: GrantRow) -> str:
    """The host is the one checked at registration. The port is 0 until the store has started."""
    return f"{grant.address.rpartition(':')[0]}:{grant.port or 0}"


def url(grant: GrantRow) -> str | None:
    if grant.port is None or not any(slab.acknowledged for slab in grant.meter.slabs):
        return None
    return f"{'rediss' if grant.tls else 'redis'}://default:{grant.secret}@{address(grant)}"
