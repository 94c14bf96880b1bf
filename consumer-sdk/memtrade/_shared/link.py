"""One connection to a store, which may be slow, dead or dishonest.

redis-py encodes the commands, but its connections time each read alone and take a reply of any
size. Replies are therefore read here, within one deadline and one budget of bytes for each call.
"""

import contextlib
import os
import select
import socket
import ssl
import struct
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import redis

from memtrade._shared.deadline import Deadline

# For framing, and for the error that any command may get in place of its reply.
REPLY_OVERHEAD_BYTES = 512
RECEIVE_BYTES = 64 << 10
# SCAN's reply is the deepest.
MAX_NESTING = 2
# Past the deadline, what has already arrived may still be read.
LAST_LOOK_SECONDS = 0.001

Command = tuple[bytes | str | int, ...]

# It never connects.
_encoder: Any = redis.Connection()  # type: ignore[no-untyped-call]


class StoreFailed(Exception):
    """A command that was sent may or may not have been carried out."""


class Dropped(StoreFailed):
    """The store hung up, as it does when its clients' buffers are full."""


class Moved(Exception):
    """The store no longer serves the partition, and changed nothing."""


class ErrorReply(NamedTuple):
    code: bytes


class Link:
    """After `StoreFailed` its replies may be out of step, so it must be closed."""

    def __init__(self, dial: Callable[[Deadline], socket.socket], password: str) -> None:
        self._dial, self._password = dial, password
        self._pid = os.getpid()
        self._socket: socket.socket | None = None
        self._unread = bytearray()
        self._deadline = Deadline(0)
        self._allowed_bytes = self._awaited = 0

    def connect(self, deadline: Deadline) -> None:
        """If this fails, no command has been sent."""
        if self._socket is None:
            try:
                self._socket = self._dial(deadline)
            except (OSError, ValueError, OverflowError) as error:
                raise StoreFailed(type(error).__name__) from error
            self.send([("AUTH", self._password)], 0, deadline)
            if self.receive() != [b"OK"]:
                raise StoreFailed("the password was refused")

    def send(self, commands: Sequence[Command], reply_bytes: int, deadline: Deadline) -> None:
        self.connect(deadline)
        self._deadline, self._awaited = deadline, len(commands)
        self._allowed_bytes = reply_bytes + len(commands) * REPLY_OVERHEAD_BYTES
        try:
            for packed in _encoder.pack_commands(commands):
                unsent = memoryview(packed)
                while unsent:
                    if deadline.has_passed:
                        raise TimeoutError
                    unsent = unsent[self._timed_socket().send(unsent) :]
        except OSError as error:
            raise _failure(error) from error

    def receive(self) -> list[Any]:
        """A reply for each command sent. Error replies are returned, not raised."""
        try:
            return [self._reply(MAX_NESTING) for _ in range(self._awaited)]
        except (OSError, ValueError) as error:
            raise _failure(error) from error

    def ask(self, commands: Sequence[Command], reply_bytes: int, deadline: Deadline) -> list[Any]:
        self.send(commands, reply_bytes, deadline)
        return checked(self.receive())

    def _reply(self, nesting: int) -> Any:
        while (end := self._unread.find(b"\r\n", 0, REPLY_OVERHEAD_BYTES)) < 0:
            if len(self._unread) >= REPLY_OVERHEAD_BYTES:
                raise ValueError("the line is too long")
            self._read_more()
        line = self._take(end)
        kind, text = line[:1], line[1:]
        if kind == b"+":
            return text
        if kind == b"-":
            return ErrorReply(text.partition(b" ")[0])
        number = int(text)
        if kind == b":":
            return number
        if kind in (b"$", b"*") and number == -1:
            return None
        if kind == b"$" and number >= 0:
            return self._take(number)
        if kind == b"*" and nesting:
            return [self._reply(nesting - 1) for _ in range(number)]
        raise ValueError("this is not the protocol")

    def _take(self, size_bytes: int) -> bytes:
        """So many bytes, without the line ending that follows them."""
        while len(self._unread) < size_bytes + 2:
            self._read_more()
        taken = bytes(self._unread[:size_bytes])
        del self._unread[: size_bytes + 2]
        return taken

    def _read_more(self) -> None:
        if self._allowed_bytes <= 0:
            raise ValueError("the reply is late, or longer than any that was asked for")
        is_late = self._deadline.has_passed
        size_bytes = self._allowed_bytes if is_late else min(self._allowed_bytes, RECEIVE_BYTES)
        if not (received := self._timed_socket().recv(size_bytes)):
            raise ConnectionResetError
        self._unread += received
        self._allowed_bytes = 0 if is_late else self._allowed_bytes - len(received)

    def _timed_socket(self) -> socket.socket:
        assert self._socket is not None
        self._socket.settimeout(wait_seconds(self._deadline))
        return self._socket

    def is_quiet(self) -> bool:
        """An idle connection has nothing to read, unless the store has hung up."""
        if self._socket is None or self._unread:
            return False
        poll = select.poll()
        poll.register(self._socket, select.POLLIN)
        return not poll.poll(0)

    def close(self) -> None:
        if self._socket is None:
            return
        if self._pid == os.getpid():
            # A reset, so that the kernel does not go on delivering a write that was given up.
            with contextlib.suppress(OSError):
                self._socket.setsockopt(
                    socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0)
                )
        self._socket.close()


def checked(replies: list[Any]) -> list[Any]:
    if codes := [reply.code for reply in replies if isinstance(reply, ErrorReply)]:
        raise Moved if b"NOPERM" in codes else StoreFailed(repr(codes[0]))
    return replies


def wait_seconds(deadline: Deadline) -> float:
    return max(deadline.seconds_left, LAST_LOOK_SECONDS)


def _failure(error: Exception) -> StoreFailed:
    kind = Dropped if isinstance(error, ConnectionError | ssl.SSLEOFError) else StoreFailed
    return kind(type(error).__name__)
