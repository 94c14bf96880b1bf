"""Bounds what a connection may cost before its request reaches the application.

uvicorn bounds neither a request's head, nor the wait for one, nor the requests queued behind it.
"""

import asyncio
import logging
from http import HTTPStatus
from typing import Any

from starlette.exceptions import HTTPException
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from memtrade_broker.api import problems
from memtrade_broker.api.rates import Buckets
from memtrade_broker.errors import Unavailable
from memtrade_protocol.units import format_size

# Leaves room for the cookies of a sign-in proxy in front of the console.
MAX_HEAD_BYTES = 32 << 10
MAX_HEADERS = 100
MAX_PIPELINED_REQUESTS = 16
# Closing with bytes unread resets the connection, and the caller might never see its refusal.
LINGER_SECONDS = 5
MAX_LINGERING = 128

log = logging.getLogger(__name__)

_full_warnings = Buckets(per_second=1 / 60, burst=1)


class BoundedConnection(HttpToolsProtocol):
    def __init__(self, most_connections: int, **arguments: Any) -> None:
        super().__init__(**arguments)
        self._most_connections = most_connections
        self._timer: asyncio.TimerHandle | None = None
        self._bytes_since_progress = 0
        self._is_in_head = False
        self._is_refused = False

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        excess = len(self.connections) - self._most_connections
        if excess > MAX_LINGERING:
            transport.abort()
        elif excess > 0:
            cause = f"the broker is at its limit of {self._most_connections:,} connections"
            if not _full_warnings.take(None):
                log.warning("%s; add a replica, or raise max_connections and `ulimit -Hn`", cause)
            self._refuse(Unavailable("busy", f"{cause}; try again"))
        else:
            self._await_head()

    def connection_lost(self, exc: Exception | None) -> None:
        self._cancel_timer()
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        if self._is_refused:
            return
        self._bytes_since_progress += len(data)
        super().data_received(data)
        # The parser keeps an unfinished header to itself, whether before a body or after one.
        if self._bytes_since_progress > MAX_HEAD_BYTES:
            self._refuse(_head_too_large())
        elif not self._is_answering():
            self._await_head()

    def on_message_begin(self) -> None:
        self._is_in_head = True
        super().on_message_begin()

    def on_header(self, name: bytes, value: bytes) -> None:
        if len(self.headers) >= MAX_HEADERS:
            self._stop_parsing(_head_too_large())
        super().on_header(name, value)

    def on_headers_complete(self) -> None:
        head_bytes = len(self.url) + sum(len(name) + len(value) for name, value in self.headers)
        if head_bytes > MAX_HEAD_BYTES:
            self._stop_parsing(_head_too_large())
        if len(self.pipeline) >= MAX_PIPELINED_REQUESTS:
            self._stop_parsing(HTTPException(400, "too many requests are pipelined"))
        self._cancel_timer()
        self._is_in_head, self._bytes_since_progress = False, 0
        super().on_headers_complete()

    def on_body(self, body: bytes) -> None:
        self._bytes_since_progress = 0
        super().on_body(body)

    def send_400_response(self, msg: str) -> None:
        self._refuse(HTTPException(400, "the request is not valid HTTP/1.1"))

    def _is_answering(self) -> bool:
        return self.cycle is not None and not self.cycle.response_complete

    def _await_head(self) -> None:
        """Unlike uvicorn's own timer, this one is not put off by a trickle of bytes."""
        if self._timer is None:
            self._timer = self.loop.call_later(self.timeout_keep_alive, self._give_up)

    def _give_up(self) -> None:
        if self._is_in_head:
            detail = f"the headers took over {self.timeout_keep_alive} s to arrive"
            self._refuse(HTTPException(408, detail))
        else:
            self.transport.close()

    def _cancel_timer(self) -> None:
        if self._timer is not None:
            self._timer.cancel()
            self._timer = None

    def _stop_parsing(self, error: HTTPException) -> None:
        self._refuse(error)
        raise error

    def _refuse(self, error: Exception) -> None:
        if self._is_refused or self.transport.is_closing():
            return
        self._is_refused = True
        if self._is_answering():  # A reply now could be taken for that of an earlier request.
            self.transport.abort()
            return
        reply = problems.reply_to(error)
        status = f"HTTP/1.1 {reply.status_code} {HTTPStatus(reply.status_code).phrase}".encode()
        headers = [b": ".join(header) for header in reply.raw_headers]
        self.transport.write(
            b"\r\n".join([status, *headers, b"connection: close", b"", reply.body])
        )
        self._cancel_timer()
        self._timer = self.loop.call_later(LINGER_SECONDS, self.transport.abort)


def _head_too_large() -> HTTPException:
    limit = f"{format_size(MAX_HEAD_BYTES)} or {MAX_HEADERS} headers"
    return HTTPException(431, f"the URL and headers are over the limit of {limit}")
