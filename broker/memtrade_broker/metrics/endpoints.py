"""`/metrics`. Prices, supply and money are the operator's business, so it takes a token."""

import hmac
from collections.abc import Iterable
from dataclasses import dataclass
from importlib.metadata import version
from weakref import WeakKeyDictionary

from fastapi import FastAPI, Request, Response
from prometheus_client import CollectorRegistry, Info, Metric, ProcessCollector, generate_latest

from memtrade_broker.api.admission import bearer_secret
from memtrade_broker.api.gate import gate_of
from memtrade_broker.api.problems import DATABASE_ERRORS
from memtrade_broker.api.runner import Runner
from memtrade_broker.errors import Forbidden, Unauthenticated, Unavailable
from memtrade_broker.metrics import market
from memtrade_broker.metrics.ledger_check import LedgerCheck
from memtrade_broker.metrics.requests import Measured, RequestMetrics
from memtrade_broker.tls import Certificate

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"


@dataclass(frozen=True)
class _Scrape:
    metrics: list[Metric]

    def collect(self) -> Iterable[Metric]:
        return self.metrics


def install(app: FastAPI, certificate: Certificate | None) -> None:
    """After the other middleware, so that their refusals are counted too."""
    registry = CollectorRegistry()
    ProcessCollector(registry=registry)
    build = Info("memtrade_broker_build", "This replica's version.", registry=registry)
    build.info({"version": version("memtrade")})
    app.add_middleware(Measured, metrics=RequestMetrics(registry))
    checks: WeakKeyDictionary[Runner, LedgerCheck] = WeakKeyDictionary()

    @app.get("/metrics", tags=["health"], response_class=Response)
    async def read_metrics(request: Request) -> Response:
        """For Prometheus, with `metrics_token` or an operator's token."""
        runner: Runner = app.state.runner
        await _authorise(runner, request)
        ledger = checks.setdefault(runner, LedgerCheck())
        try:
            found = await runner.run("read", lambda tx: market.read(tx, ledger))
        except (Unavailable, *DATABASE_ERRORS):
            found = []
        found += [
            market.gauge("database_up", "1 if this scrape could read the database.", bool(found)),
            market.gauge("long_polls", "Open on this replica.", runner.market.watchers.count),
        ]
        if certificate:
            name, expiry = "certificate_expiry_timestamp_seconds", certificate.expires_at
            found.append(market.gauge(name, "Of the certificate in use.", expiry.timestamp()))
        text = generate_latest(_Scrape([*found, *registry.collect()]))
        return Response(text, media_type=CONTENT_TYPE)


async def _authorise(runner: Runner, request: Request) -> None:
    secret = bearer_secret(dict(request.headers.raw).get(b"authorization", b""))
    remedy = "send metrics_token, or an operator's token, as `Authorization: Bearer TOKEN`"
    if not secret:
        raise Unauthenticated("no_token", remedy)
    expected = runner.market.settings.metrics_token
    if expected and hmac.compare_digest(secret.encode(), expected.get_secret_value().encode()):
        return
    caller = await gate_of(runner).admit(runner, request.scope, secret)
    if caller.role != "operator":
        raise Forbidden("wrong_role", f"the {caller.role} role cannot read metrics; {remedy}")
