"""Finds the price policy that a setting or a flag names."""

import hashlib
import sys
import threading
from collections.abc import Callable
from concurrent.futures import Future
from importlib.metadata import entry_points
from pathlib import Path
from types import ModuleType
from typing import Any

from memtrade_broker.pricing.policies import FixedShare, MaxRevenue, MaxVolume
from memtrade_broker.pricing.policy import PricePolicy, ZoneSnapshot
from memtrade_protocol.errors import InvalidInput
from memtrade_protocol.units import parse_share

ENTRY_POINT_GROUP = "memtrade.price_policies"
DEADLINE_SECONDS = 5.0
_BUILT_IN: dict[str, Callable[[], PricePolicy]] = {
    "fixed": FixedShare,
    "revenue": MaxRevenue,
    "volume": MaxVolume,
}


def load_policy(spec: str) -> PricePolicy:
    """`fixed[:SHARE]`, `revenue`, `volume`, the name of an entry point, or `file.py:Class`."""
    spec = spec.strip()
    source, _, detail = spec.rpartition(":")
    if built_in := _BUILT_IN.get(spec.lower()):
        return built_in()
    if source.lower() == "fixed":
        return FixedShare(parse_share(detail))
    if source.lower().endswith(".py"):
        return _adopt(spec, lambda: _from_file(Path(source).expanduser(), detail.strip()))
    if spec.lower().endswith(".py"):
        raise InvalidInput(f"the price policy {spec} names no class; write {spec}:ClassName")
    installed = entry_points(group=ENTRY_POINT_GROUP)
    if spec in installed.names:
        return _adopt(spec, installed[spec].load)
    known = ", ".join([*_BUILT_IN, "fixed:SHARE", *sorted(installed.names)])
    raise InvalidInput(f"there is no price policy {spec!r}; use {known} or file.py:Class")


class TimeLimited:
    """A user's policy. One that hangs costs a thread, and not the broker's upkeep."""

    def __init__(self, policy: PricePolicy, deadline_seconds: float = DEADLINE_SECONDS) -> None:
        self.objective = getattr(policy, "objective", "revenue")
        self._policy = policy
        self._deadline_seconds = deadline_seconds
        self._overdue: Future[int] | None = None

    def next_price(self, snapshot: ZoneSnapshot) -> int:
        if self._overdue and not self._overdue.done():
            raise TimeoutError("an earlier call has still not returned")
        answer: Future[int] = Future()
        thread = threading.Thread(target=self._ask, args=(snapshot, answer), daemon=True)
        thread.start()
        thread.join(self._deadline_seconds)
        if not answer.done():
            self._overdue = answer
            raise TimeoutError(f"no answer within {self._deadline_seconds:g} s")
        return answer.result()

    def _ask(self, snapshot: ZoneSnapshot, answer: Future[int]) -> None:
        try:
            answer.set_result(self._policy.next_price(snapshot))
        except BaseException as error:
            answer.set_exception(error)


def _adopt(spec: str, find: Callable[[], Any]) -> PricePolicy:
    try:
        found = find()
        policy = found() if callable(found) else found
    except (Exception, SystemExit) as error:
        cause = error if isinstance(error, InvalidInput) else f"{type(error).__name__}: {error}"
        raise InvalidInput(f"cannot load the price policy {spec}: {cause}") from error
    if not callable(getattr(policy, "next_price", None)):
        raise InvalidInput(f"the price policy {spec} needs a method next_price(self, snapshot)")
    return TimeLimited(policy)


def _from_file(path: Path, name: str) -> object:
    if not path.is_file():
        raise InvalidInput(f"there is no file {path.absolute()}")
    # Its own name, so that a file called random.py replaces no module. Dataclasses look it up.
    digest = hashlib.sha256(bytes(path.resolve())).hexdigest()[:12]
    module = ModuleType(f"memtrade_price_policy_{digest}")
    module.__file__ = str(path)
    sys.modules[module.__name__] = module
    exec(compile(path.read_bytes(), path, "exec"), vars(module))
    if not hasattr(module, name):
        policies = [key for key, value in vars(module).items() if hasattr(value, "next_price")]
        raise InvalidInput(
            f"the file has no {name!r}; its policies: {', '.join(policies) or 'none'}"
        )
    return getattr(module, name)
