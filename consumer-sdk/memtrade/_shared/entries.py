"""Reads and writes of sealed values. Whatever a store does, the worst result is a miss."""

import contextlib
import functools
import math
import random
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

from memtrade._shared.attachment import Attachment, Route
from memtrade._shared.deadline import Deadline
from memtrade._shared.link import Command, Link, Moved, StoreFailed, checked
from memtrade._shared.router import Answer, Request, Router
from memtrade._shared.seal import (
    CLEAR_BYTES,
    MAX_HEAD_BYTES,
    NEVER,
    PIECE_BYTES,
    SALT_BYTES,
    TAG_BYTES,
    Forged,
    Head,
    Name,
    Pieces,
    Seal,
    claimed_pieces,
    content_for,
)
from memtrade._shared.stats import Counts
from memtrade._shared.store import Store
from memtrade._shared.unsettled import Unsettled
from memtrade_protocol.models import PARTITIONS

LONGEST_TTL_SECONDS = 1 << 32
# A store may claim pieces that never were, so one call tidies only so many. The rest get evicted.
MAX_TIDIED_PIECES = 4096
SETTLED_AT_ONCE = 1024
MAX_BACKOFF_SECONDS = 0.02
# No entry has this name, so asking for it shows only whether the store serves the partition.
PROBE_SUFFIX = b"?"

_jitter = random.SystemRandom()


class Entry(NamedTuple):
    value: bytes
    expires_at_ms: int


class Entries:
    def __init__(self, seal: Seal, attachment: Attachment, alert: Callable[[], None]) -> None:
        self.seal = seal
        self.counts = Counts()
        self.unsettled = Unsettled()
        self.router = Router(attachment, self.counts, alert)
        self._attachment = attachment
        self._alert = alert

    def read(self, names: Sequence[Name], deadline: Deadline) -> list[bytes | None]:
        trusted = [name for name in dict.fromkeys(names) if name not in self.unsettled]
        deadline.allow_for(keys=len(trusted))
        requests = [_get(name, MAX_HEAD_BYTES) for name in trusted]
        answers = self.router.run(requests, deadline, is_repeatable=True)
        values = {}
        for name, answer in zip(trusted, answers, strict=True):
            if answer and (head := self._open(name, answer.route, answer.replies[0])):
                with contextlib.suppress(StoreFailed):
                    values[name] = self._value(head, deadline)
        return [values.get(name) for name in names]

    def _open(self, name: Name, route: Route, stored: object) -> Head | None:
        if stored is None:
            return None
        try:
            head = self.seal.open_head(_place(route, name), stored)
        except Forged:
            self.router.condemn(route.store)
            return None
        has_expired = head.expires_at_ms != NEVER and head.expires_at_ms <= _now_ms()
        return None if has_expired or self.unsettled.is_disowned(head.salt) else head

    def _value(self, head: Head, deadline: Deadline) -> bytes | None:
        """None if a piece is gone for good, and `StoreFailed` if one is out of reach."""
        if not isinstance(pieces := head.content, Pieces):
            return pieces
        deadline.allow_for(size_bytes=pieces.length_bytes)
        requests = [_get(name, PIECE_BYTES + TAG_BYTES) for name in pieces.names()]
        answers = self.router.run(requests, deadline, is_repeatable=True)
        if any(answer and answer.replies[0] is None for answer in answers):
            return None
        parts = []
        for index, answer in enumerate(answers):
            if answer is None:
                raise StoreFailed
            try:
                parts.append(self.seal.open_piece(pieces, index, answer.replies.pop()))
            except Forged:
                self.router.condemn(answer.route.store)
                return None
        return b"".join(parts)

    def write(
        self, values: dict[Name, bytes], expires_at_ms: int, deadline: Deadline, ticket: int
    ) -> set[Name]:
        """Returns the names that were stored. This process misses the others from now on."""
        deadline.allow_for(size_bytes=sum(map(len, values.values())), keys=len(values))
        stored: set[Name] = set()
        salts: dict[Name, list[bytes]] = {name: [] for name in values}

        def put(name: Name, content: bytes | Pieces) -> Request:
            def commands(route: Route) -> list[Command]:
                # Sealed anew for each route, since a salt must never be used twice.
                head = self.seal.seal_head(_place(route, name), content, expires_at_ms)
                salts[name].append(head[:SALT_BYTES])
                key = route.prefix + name.suffix
                return [_peek(key), _set(key, head, expires_at_ms)]

            sent_bytes = 0 if isinstance(content, Pieces) else len(content)
            return Request(name.partition, commands, sent_bytes, CLEAR_BYTES)

        try:
            with contextlib.suppress(StoreFailed), self._after_settling(values, deadline):
                contents = {
                    name: content
                    for name, value in values.items()
                    if (content := self._write_pieces(value, expires_at_ms, deadline)) is not None
                }
                requests = [put(name, content) for name, content in contents.items()]
                answers = self.router.run(requests, deadline, awaits_handover=True)
                stored = {name for name, it in zip(contents, answers, strict=True) if _is_ok(it)}
                # A write made in a partition that is yet to be cleared will not last.
                stored = {it for it in stored if not self.unsettled.hides_partition(it.partition)}
                self.unsettled.settle(stored, ticket)
                self._tidy(_replaced_pieces(answers), deadline)
        finally:
            if failed := values.keys() - stored:
                self.unsettled.disown(salt for name in failed for salt in salts[name])
                self.distrust(failed, ticket)
        return stored

    def _write_pieces(
        self, value: bytes, expires_at_ms: int, deadline: Deadline
    ) -> bytes | Pieces | None:
        """What the value's head is to hold, or None if a piece could not be stored."""
        if not isinstance(pieces := content_for(value), Pieces):
            return pieces

        def put(index: int, name: Name, route: Route) -> list[Command]:
            sealed = self.seal.seal_piece(pieces, index, value)
            return [_set(route.prefix + name.suffix, sealed, expires_at_ms)]

        requests = [
            Request(name.partition, functools.partial(put, index, name), PIECE_BYTES)
            for index, name in enumerate(pieces.names())
        ]
        answers = self.router.run(requests, deadline, awaits_handover=True, is_repeatable=True)
        if all(map(_is_ok, answers)):
            return pieces
        self._tidy([pieces], deadline)
        return None

    def _tidy(self, unused: Iterable[object], deadline: Deadline) -> None:
        names: list[Name] = []
        for pieces in unused:
            if isinstance(pieces, Pieces) and len(names) < MAX_TIDIED_PIECES:
                names += pieces.names()
        self.router.run([_simple(name, "DEL") for name in names], deadline, is_repeatable=True)

    def delete(self, names: Iterable[Name], deadline: Deadline, ticket: int) -> int | None:
        """How many were there, or None if any may still be."""
        asked = list(dict.fromkeys(names))
        was_hidden = {name for name in asked if name in self.unsettled}
        deadline.allow_for(keys=len(asked))
        existed: dict[Name, bool] = {}
        try:
            existed = self._remove(asked, deadline, ticket, awaits_handover=True)
        finally:
            self.distrust([name for name in asked if name not in existed], ticket)
        if len(existed) < len(asked):
            return None
        return sum(existed[name] for name in asked if name not in was_hidden)

    def _remove(
        self, names: list[Name], deadline: Deadline, ticket: int, *, awaits_handover: bool
    ) -> dict[Name, bool]:
        def commands(name: Name, route: Route) -> list[Command]:
            return [_peek(route.prefix + name.suffix), ("DEL", route.prefix + name.suffix)]

        requests = [
            Request(name.partition, functools.partial(commands, name), 0, CLEAR_BYTES)
            for name in names
        ]
        answers = self.router.run(
            requests, deadline, awaits_handover=awaits_handover, is_repeatable=True
        )
        existed = {
            name: answer.replies[1] == 1
            for name, answer in zip(names, answers, strict=True)
            if answer and answer.replies[1] in (0, 1)
        }
        self.unsettled.settle(existed, ticket)
        self._tidy(_replaced_pieces(answers), deadline)
        return existed

    def clear(self, deadline: Deadline, ticket: int) -> bool:
        left = set(range(PARTITIONS))
        try:
            left -= self._flush(list(left), deadline, ticket, awaits_handover=True)
        finally:
            self.distrust_partitions(left, ticket)
        return not left

    def _flush(
        self, partitions: list[int], deadline: Deadline, ticket: int, *, awaits_handover: bool
    ) -> set[int]:
        """A store obeys FLUSHALL even if the map is stale, so first ask who serves what."""
        probes = [_simple(Name(partition, PROBE_SUFFIX), "EXISTS") for partition in partitions]
        answers = self.router.run(probes, deadline, awaits_handover=awaits_handover)
        served: dict[Store, set[int]] = {}
        for partition, answer in zip(partitions, answers, strict=True):
            if answer:
                served.setdefault(answer.route.store, set()).add(partition)
        cleared: set[int] = set()
        for store, own in served.items():
            try:
                if store.ask([("FLUSHALL", "ASYNC")], 0, deadline) == [b"OK"]:
                    cleared |= own
            except (StoreFailed, Moved):
                self.router.suspect(store)
        self.unsettled.settle_partitions(cleared, ticket)
        return cleared

    def update(
        self, name: Name, change: Callable[[Entry | None], Entry | None], deadline: Deadline
    ) -> Entry | None:
        """Store and return `change(entry)`, with no other write between. None changes nothing.

        `change` is called again if another worker wins. Failure is `StoreFailed`.
        """
        if name in self.unsettled:
            with self._after_settling([name], deadline):
                if name in self.unsettled:
                    self._remove([name], deadline, self.unsettled.ticket(), awaits_handover=True)
            if name in self.unsettled:
                raise StoreFailed
        talk = functools.partial(self._try_update, name, change, deadline)
        backoff_seconds = 0.001
        while True:
            has_won, entry = self.router.converse(name.partition, talk, deadline)
            if has_won:
                return entry
            time.sleep(min(_jitter.uniform(0, backoff_seconds), deadline.seconds_left))
            backoff_seconds = min(2 * backoff_seconds, MAX_BACKOFF_SECONDS)

    def _try_update(
        self,
        name: Name,
        change: Callable[[Entry | None], Entry | None],
        deadline: Deadline,
        route: Route,
        link: Link,
    ) -> tuple[bool, Entry | None]:
        key = route.prefix + name.suffix
        _, stored = link.ask([("WATCH", key), ("GET", key)], MAX_HEAD_BYTES, deadline)
        head = self._open(name, route, stored)
        value = head and self._value(head, deadline)
        entry = change(Entry(value, head.expires_at_ms) if head and value is not None else None)
        if entry is None:
            link.ask([("UNWATCH",)], 0, deadline)
            return True, None
        deadline.allow_for(size_bytes=len(entry.value))
        if (content := self._write_pieces(entry.value, entry.expires_at_ms, deadline)) is None:
            raise StoreFailed
        sealed = self.seal.seal_head(_place(route, name), content, entry.expires_at_ms)
        commands: list[Command] = [("MULTI",), _set(key, sealed, entry.expires_at_ms), ("EXEC",)]
        *_, outcome = link.ask(commands, 0, deadline)
        if outcome is None:
            self._tidy([content], deadline)
            return False, None
        if not isinstance(outcome, list) or checked(outcome) != [b"OK"]:
            raise StoreFailed
        self._tidy([head and head.content], deadline)
        return True, entry

    def distrust(self, names: Iterable[Name], ticket: int) -> None:
        self.unsettled.add(names, ticket)
        if self.unsettled:
            self._alert()

    def distrust_partitions(self, partitions: Iterable[int], ticket: int) -> None:
        self.unsettled.add_partitions(partitions, ticket)
        if self.unsettled:
            self._alert()

    @contextlib.contextmanager
    def _after_settling(self, names: Iterable[Name], deadline: Deadline) -> Iterator[None]:
        if not (self.unsettled and any(name in self.unsettled for name in names)):
            yield
            return
        with _held(self.unsettled, deadline):
            yield

    def settle(self, deadline: Deadline) -> bool:
        """Remove what failed writes left in stores that are in reach. True if nothing is left."""
        with contextlib.suppress(StoreFailed):
            while self.unsettled and self._settle_some(deadline):
                pass
        return not self.unsettled

    def _settle_some(self, deadline: Deadline) -> bool:
        routes = self._attachment.map.routes
        in_reach = {number for number, it in enumerate(routes) if it and not it.store.is_down}
        if not in_reach:
            return False
        with _held(self.unsettled, deadline):
            names, partitions, ticket = self.unsettled.due()
            if partitions := [number for number in partitions if number in in_reach]:
                return bool(self._flush(partitions, deadline, ticket, awaits_handover=False))
            names = [name for name in names if name.partition in in_reach][:SETTLED_AT_ONCE]
            return bool(self._remove(names, deadline, ticket, awaits_handover=False))


@contextlib.contextmanager
def _held(unsettled: Unsettled, deadline: Deadline) -> Iterator[None]:
    lock = unsettled.settling
    if not lock.acquire(timeout=deadline.seconds_left):
        raise StoreFailed
    try:
        yield
    finally:
        lock.release()


def expiry_ms(ttl_seconds: float | None) -> int:
    if ttl_seconds is None:
        return NEVER
    return _now_ms() + math.ceil(min(ttl_seconds, LONGEST_TTL_SECONDS) * 1000)


def _now_ms() -> int:
    return time.time_ns() // 1_000_000


def _place(route: Route, name: Name) -> bytes:
    return b"%s/%s%s" % (route.lease_id, route.prefix, name.suffix)


def _simple(name: Name, command: str, reply_bytes: int = 0) -> Request:
    return Request(
        name.partition, lambda route: [(command, route.prefix + name.suffix)], 0, reply_bytes
    )


def _get(name: Name, reply_bytes: int) -> Request:
    return _simple(name, "GET", reply_bytes)


def _peek(key: bytes) -> Command:
    return ("GETRANGE", key, 0, CLEAR_BYTES - 1)


def _set(key: bytes, sealed: bytes, expires_at_ms: int) -> Command:
    if expires_at_ms == NEVER:
        return ("SET", key, sealed)
    # Relative, so that the producer's clock does not matter.
    return ("SET", key, sealed, "PX", max(expires_at_ms - _now_ms(), 1))


def _is_ok(answer: Answer | None) -> bool:
    return answer is not None and answer.replies[-1] == b"OK"


def _replaced_pieces(answers: list[Answer | None]) -> list[Pieces | None]:
    return [claimed_pieces(answer.replies[0]) for answer in answers if answer]
