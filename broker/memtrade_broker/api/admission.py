"""Checks a request's token, rate and size before any of its body is read.

Plain ASGI, since every heartbeat passes here.
"""

import asyncio

from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from memtrade_broker.api import problems
from memtrade_broker.api.gate import gate_of
from memtrade_broker.api.runner import Runner
from memtrade_broker.errors import Refusal
from memtrade_protocol.units import format_size

CALLER = "memtrade.caller"
"""The key in a request's scope, if it bore a good token."""
SMALL_BODY_BYTES = 64 << 10
BODY_SECONDS = 30


class Admission:
    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self._app(scope, receive, send)
            return
        runner: Runner = scope["app"].state.runner
        headers = dict(scope["headers"])
        secret = bearer_secret(headers.get(b"authorization", b""))
        most_bytes = SMALL_BODY_BYTES
        if scope["path"].endswith("/heartbeat"):
            send = _noting_overload(runner, send)
        try:
            if secret and scope["path"].startswith("/v1/"):
                caller = scope[CALLER] = await gate_of(runner).admit(runner, scope, secret)
                if caller.role != "enrolment":
                    most_bytes = runner.market.settings.max_body_size
                if caller.role == "producer":
                    send = _noting_success(runner, scope, send)
            if int(headers.get(b"content-length", 0)) > most_bytes:
                raise _too_large(most_bytes)
        except (Refusal, HTTPException, *problems.DATABASE_ERRORS) as error:
            await problems.reply_to(error)(scope, receive, send)
        else:
            await self._app(scope, _bounded(receive, most_bytes), send)


def bearer_secret(authorization: bytes) -> str:
    scheme, _, secret = authorization.decode("latin-1").partition(" ")
    return secret.strip() if scheme.lower() == "bearer" else ""


def _noting_overload(runner: Runner, send: Send) -> Send:
    async def noting(message: Message) -> None:
        if message.get("status") == 503:
            runner.market.turned_a_heartbeat_away = True
        await send(message)

    return noting


def _noting_success(runner: Runner, scope: Scope, send: Send) -> Send:
    async def noting(message: Message) -> None:
        if message.get("status") == 200:
            gate_of(runner).note_success(scope[CALLER], scope)
        await send(message)

    return noting


def _bounded(receive: Receive, most_bytes: int) -> Receive:
    """A chunked body does not say how long it is."""
    received_bytes = 0
    deadline: float | None = asyncio.get_running_loop().time() + BODY_SECONDS

    async def bounded() -> Message:
        nonlocal received_bytes, deadline
        try:
            async with asyncio.timeout_at(deadline):
                message = await receive()
        except TimeoutError:
            detail = f"the body took over {BODY_SECONDS} s to arrive"
            raise HTTPException(408, detail, {"Connection": "close"}) from None
        received_bytes += len(message.get("body", b""))
        if received_bytes > most_bytes:
            raise _too_large(most_bytes)
        if not message.get("more_body"):
            deadline = None  # All that can follow is the news that the caller has gone.
        return message

    return bounded


def _too_large(most_bytes: int) -> HTTPException:
    return HTTPException(413, f"the body is over this caller's limit of {format_size(most_bytes)}")
