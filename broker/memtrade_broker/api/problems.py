"""Turns every failure into an RFC 9457 reply."""

import json
import logging
from collections.abc import Mapping
from http import HTTPStatus

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from sqlalchemy import exc
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from memtrade_broker.database import first_line
from memtrade_broker.errors import Refusal
from memtrade_protocol.models import Problem

MAX_BODY_BYTES = 8 << 20
MAX_FAULTS_NAMED = 5

log = logging.getLogger(__name__)

_HEADERS_BY_STATUS = {401: {"WWW-Authenticate": "Bearer"}, 503: {"Retry-After": "1"}}


def install(app: FastAPI) -> None:
    app.add_middleware(_BoundedBody)
    app.exception_handler(Refusal)(_refused)
    app.exception_handler(RequestValidationError)(_invalid)
    app.exception_handler(HTTPException)(_unroutable)
    for error in (exc.OperationalError, exc.InterfaceError, exc.TimeoutError):
        app.exception_handler(error)(_database_down)
    app.exception_handler(Exception)(_broken)


def _problem(
    status: int,
    code: str,
    detail: str,
    constraint: str | None = None,
    headers: Mapping[str, str] | None = None,
) -> Response:
    title = HTTPStatus(status).phrase
    problem = Problem(title=title, status=status, detail=detail, code=code, constraint=constraint)
    headers = headers or _HEADERS_BY_STATUS.get(status)
    return Response(json.dumps(problem.model_dump()), status, headers, "application/problem+json")


async def _refused(_: Request, error: Refusal) -> Response:
    return _problem(error.status, error.code, error.detail, error.constraint)


async def _invalid(_: Request, error: RequestValidationError) -> Response:
    faults = []
    for fault in error.errors()[:MAX_FAULTS_NAMED]:
        source, *path = fault["loc"]
        if source == "path":
            return _problem(404, "not_found", "nothing has that id; check it")
        if fault["type"] == "json_invalid" or (not path and fault["type"] != "value_error"):
            faults.append("the body must be a JSON object, sent as application/json")
        else:
            # A field's name is the caller's text, and may be long or unprintable.
            name = ascii(".".join(map(str, path))[:80])[1:-1]
            message = fault["msg"].removeprefix("Value error, ")
            faults.append(f"{name}: {message}" if name else message)
    return _problem(422, "invalid_request", "; ".join(faults))


async def _unroutable(_: Request, error: HTTPException) -> Response:
    code = {404: "not_found", 405: "method_not_allowed", 413: "too_large"}.get(error.status_code)
    detail = f"{error.detail}; /openapi.json describes the API"
    return _problem(error.status_code, code or "invalid_request", detail, headers=error.headers)


async def _database_down(_: Request, error: Exception) -> Response:
    log.warning("a request cannot use the database: %s", first_line(error))
    return _problem(503, "database_unavailable", "the broker cannot use its database; try again")


async def _broken(_: Request, error: Exception) -> Response:
    return _problem(500, "internal_error", "the broker failed; its log has the cause")


class _BoundedBody:
    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        received_bytes = 0

        async def bounded() -> Message:
            nonlocal received_bytes
            message = await receive()
            received_bytes += len(message.get("body", b""))
            if received_bytes > MAX_BODY_BYTES:
                raise HTTPException(413, f"the body is over {MAX_BODY_BYTES >> 20} MiB")
            return message

        await self._app(scope, bounded, send)
