"""Counts and times requests. Plain ASGI, since every heartbeat passes here."""

import functools
import time
from http import HTTPMethod

from prometheus_client import CollectorRegistry, Counter, Histogram
from starlette.types import ASGIApp, Message, Receive, Scope, Send

LATENCY_BUCKETS_SECONDS = (0.002, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10)
UNROUTED = "unrouted"
LONG_POLL = "memtrade.long_poll"
"""A key in the scope of a request that waited on purpose, whose time says nothing."""

_METHODS = frozenset(map(str, HTTPMethod))


class RequestMetrics:
    """Labels come from the routes' templates and never from the caller's text."""

    def __init__(self, registry: CollectorRegistry) -> None:
        requests = Counter(
            "memtrade_broker_requests",
            "Requests that this replica has answered.",
            ["method", "route", "status"],
            registry=registry,
        )
        durations = Histogram(
            "memtrade_broker_request_duration_seconds",
            "The time to answer a request, long polls left out.",
            ["method", "route"],
            buckets=LATENCY_BUCKETS_SECONDS,
            registry=registry,
        )
        self.requests = functools.cache(requests.labels)
        self.durations = functools.cache(durations.labels)


class Measured:
    def __init__(self, app: ASGIApp, metrics: RequestMetrics) -> None:
        self._app = app
        self._metrics = metrics

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self._app(scope, receive, send)
            return
        started_at = time.perf_counter()
        status = 500  # The reply to an exception is made further out.

        async def noting_status(message: Message) -> None:
            nonlocal status
            status = message.get("status", status)
            await send(message)

        try:
            await self._app(scope, receive, noting_status)
        finally:
            method = scope["method"] if scope["method"] in _METHODS else "other"
            route = _template(scope)
            self._metrics.requests(method, route, status).inc()
            if LONG_POLL not in scope:
                self._metrics.durations(method, route).observe(time.perf_counter() - started_at)


def _template(scope: Scope) -> str:
    template: str | None = getattr(scope.get("route"), "path", None)
    if template is None:
        return UNROUTED
    # Newer versions of FastAPI leave out the prefix under which a router was included.
    if scope["path"].startswith("/v1/") and not template.startswith("/v1/"):
        return f"/v1{template}"
    return template
