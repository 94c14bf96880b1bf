"""Connections to one producer's Redis store, which may be slow, dead or dishonest."""

import contextlib
import os
import select
import socket
import ssl
import struct
from collections.abc import Sequence
from typing import Any

import redis
from redis._parsers import _RESP2Parser
from redis.exceptions import NoPermissionError, RedisError, ResponseError

from memtrade._shared.deadline import Deadline
from memtrade_protocol.models import Grant

MAX_IDLE_CONNECTIONS = 8
# For framing, and for the error that any command may get in place of its reply.
REPLY_OVERHEAD_BYTES = 512
HANDSHAKE_BYTES = 4096
# Past the deadline, what has already arrived may still be read.
LAST_LOOK_SECONDS = 0.001

Command = tuple[bytes | str | int, ...]
# What the network can cause, and what bytes that are not the protocol cause in the parser.
_FAULTS = (RedisError, OSError, ValueError, LookupError, OverflowError, RecursionError)


class StoreFailed(Exception):
    """A command that was sent may or may not have been carried out."""


class Moved(Exception):
    """The store no longer serves the partition, and changed nothing."""


class Store:
    def __init__(self, grant: Grant) -> None:
        self.grant = grant
        self._idle: list[Link] = []
        self._tls: ssl.SSLContext | None = None
        self._is_retired = False
        # Calls raise suspicion. Only the warden's probes confirm or clear it.
        self.is_suspect = False
        self.is_down = False
        self.is_corrupt = False
        self.failing_since: float | None = None

    def is_reached_like(self, grant: Grant) -> bool:
        fields = ("address", "secret", "tls", "certificate")
        return all(getattr(grant, field) == getattr(self.grant, field) for field in fields)

    def take(self) -> "Link":
        """A connection for one caller. One that is not given back is never used again."""
        with contextlib.suppress(IndexError):
            while not (link := self._idle.pop()).is_quiet():
                link.close()
            return link
        return Link(self)

    def give_back(self, link: "Link") -> None:
        if len(self._idle) >= MAX_IDLE_CONNECTIONS:
            link.close()
            return
        self._idle.append(link)
        if self._is_retired:
            self.disconnect()

    def ask(self, commands: Sequence[Command], reply_bytes: int, deadline: Deadline) -> list[Any]:
        link = self.take()
        try:
            replies = link.ask(commands, reply_bytes, deadline)
        except BaseException:
            link.close()
            raise
        self.give_back(link)
        return replies

    def disconnect(self) -> None:
        with contextlib.suppress(IndexError):
            while True:
                self._idle.pop().close()

    def retire(self) -> None:
        self._is_retired = True
        self.disconnect()

    def dial(self, deadline: Deadline) -> socket.socket:
        host, _, port = self.grant.address.rpartition(":")
        host = host.strip("[]")
        connected = socket.create_connection((host, int(port)), _wait_seconds(deadline))
        try:
            connected.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            if not self.grant.tls:
                return connected
            if self._tls is None:
                context = ssl.create_default_context(cadata=self.grant.certificate)
                # What the producer names as trusted need not be a root.
                context.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN
                self._tls = context
            connected.settimeout(_wait_seconds(deadline))
            return self._tls.wrap_socket(connected, server_hostname=host)
        except BaseException:
            connected.close()
            raise


class Link:
    """One connection. After `StoreFailed` its replies may be out of step, so it must be closed."""

    def __init__(self, store: Store) -> None:
        self._socket = _BoundedSocket(store)
        # hiredis makes room for as many elements as an array claims to have, before any arrives.
        self._connection: Any = _Connection(  # type: ignore[no-untyped-call]
            password=store.grant.secret, protocol=2, parser_class=_RESP2Parser
        )
        self._connection.bounded_socket = self._socket
        self._awaited = 0

    def send(self, commands: Sequence[Command], reply_bytes: int, deadline: Deadline) -> None:
        self._socket.deadline = deadline
        self._socket.allowed_bytes = (
            reply_bytes + len(commands) * REPLY_OVERHEAD_BYTES + HANDSHAKE_BYTES
        )
        self._awaited = len(commands)
        try:
            self._connection.send_packed_command(self._connection.pack_commands(commands))
        except _FAULTS as error:
            raise StoreFailed(type(error).__name__) from error

    def receive(self) -> list[Any]:
        """A reply for each command sent. Error replies are returned, not raised."""
        replies: list[Any] = []
        try:
            while len(replies) < self._awaited:
                try:
                    replies.append(self._connection.read_response())
                except ResponseError as error:
                    replies.append(error.with_traceback(None))
        except _FAULTS as error:
            raise StoreFailed(type(error).__name__) from error
        return replies

    def ask(self, commands: Sequence[Command], reply_bytes: int, deadline: Deadline) -> list[Any]:
        self.send(commands, reply_bytes, deadline)
        return checked(self.receive())

    def is_quiet(self) -> bool:
        """An idle connection has nothing to read, unless the store has hung up."""
        poll = select.poll()
        poll.register(self._socket.raw, select.POLLIN)
        return not poll.poll(0)

    def close(self) -> None:
        self._connection.disconnect()


def checked(replies: list[Any]) -> list[Any]:
    for reply in replies:
        if isinstance(reply, ResponseError):
            if any(isinstance(each, NoPermissionError) for each in replies):
                raise Moved
            raise StoreFailed(type(reply).__name__)
    return replies


class _Connection(redis.Connection):
    bounded_socket: "_BoundedSocket"

    def _connect(self) -> "_BoundedSocket":
        return self.bounded_socket.connect()


class _BoundedSocket:
    """redis-py times each read alone and takes a reply of any size. This bounds the whole call."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self.deadline = Deadline(0)
        self.allowed_bytes = 0

    def connect(self) -> "_BoundedSocket":
        self.raw = self._store.dial(self.deadline)
        self._pid = os.getpid()
        return self

    def sendall(self, data: bytes) -> None:
        unsent = memoryview(data)
        while unsent:
            if self.deadline.has_passed:
                raise TimeoutError
            self.raw.settimeout(_wait_seconds(self.deadline))
            unsent = unsent[self.raw.send(unsent) :]

    def recv(self, size_bytes: int) -> bytes:
        if self.allowed_bytes <= 0:
            raise ConnectionAbortedError("the reply is longer than any that was asked for")
        if is_late := self.deadline.has_passed:
            size_bytes = self.allowed_bytes
        self.raw.settimeout(_wait_seconds(self.deadline))
        received = self.raw.recv(size_bytes)
        self.allowed_bytes = 0 if is_late else self.allowed_bytes - len(received)
        return received

    def settimeout(self, seconds: float | None) -> None:
        """The deadline decides."""

    def shutdown(self, how: int) -> None:
        """Closing is enough, and leaves a parent's or a child's copy alone."""

    def close(self) -> None:
        if self._pid == os.getpid():
            # A reset, so that the kernel does not go on delivering a write that was given up.
            with contextlib.suppress(OSError):
                self.raw.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        self.raw.close()

    def __getattr__(self, name: str) -> Any:
        if name == "raw":
            raise AttributeError(name)
        return getattr(self.raw, name)


def _wait_seconds(deadline: Deadline) -> float:
    return max(deadline.seconds_left, LAST_LOOK_SECONDS)
