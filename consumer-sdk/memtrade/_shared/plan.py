"""Turns a shared cache's options into a lease request and settings."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from memtrade import _options
from memtrade._options import Duration, PlacementOptions, Size
from memtrade_protocol import units
from memtrade_protocol.errors import InvalidInput
from memtrade_protocol.models import LeaseCreate

DEFAULT_LINGER = "1h"
MIN_SECRET_BYTES = 16
_PRIVATE_OPTIONS = {
    "local": "a near cache would not see other workers' writes",
    "policy": "a shared cache's stores always evict by LRU",
}


class SharedCacheOptions(PlacementOptions, total=False):
    timeout: Duration | None
    protection: Literal["encrypt"] | None


@dataclass(frozen=True)
class SharedPlan:
    name: str
    secret: bytes = field(repr=False)
    request: LeaseCreate
    timeout_seconds: float


def plan_shared_cache(
    name: str,
    size: Size,
    duration: Duration,
    secret: str | bytes,
    linger: Duration,
    options: Mapping[str, Any],
    default_zone: str | None,
) -> SharedPlan:
    for option, reason in _PRIVATE_OPTIONS.items():
        if option in options:
            raise TypeError(f"{option!r} is only for a private cache: {reason}")
    _options._refuse_unknown(options, SharedCacheOptions.__annotations__)
    if options.get("protection") not in (None, "encrypt"):
        raise InvalidInput("a shared cache is always encrypted; leave protection out")
    if isinstance(size, str) and size.strip().lower() == "auto":
        raise InvalidInput('a shared cache has no "auto" size; give one, and resize() it later')
    placement = {key: options[key] for key in PlacementOptions.__annotations__ if key in options}
    fields = _options.lease_request(size, duration, placement, default_zone).model_dump()
    linger_seconds = _options._parse("linger", units.parse_duration, linger)
    fields |= {"name": name, "kind": "redis", "shared": True, "linger_seconds": linger_seconds}
    timeout = options.get("timeout")
    return SharedPlan(
        name=name,
        secret=_secret_bytes(secret),
        request=_options._validated(fields),
        timeout_seconds=(
            _options.DEFAULT_TIMEOUT_SECONDS if timeout is None else _options.parse_timeout(timeout)
        ),
    )


def _secret_bytes(secret: str | bytes) -> bytes:
    if isinstance(secret, str):
        secret = secret.encode(errors="surrogatepass")
    if not isinstance(secret, bytes) or len(secret) < MIN_SECRET_BYTES:
        raise InvalidInput(
            f"the secret must be text or bytes, and {MIN_SECRET_BYTES} bytes or longer; "
            "make one with `openssl rand -hex 32` and give it to every worker"
        )
    return secret
