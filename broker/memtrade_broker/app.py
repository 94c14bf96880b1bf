"""The HTTP application."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from importlib.metadata import version
from typing import Any

from fastapi import FastAPI

from memtrade_broker.accounts import endpoints as accounts
from memtrade_broker.api import problems
from memtrade_broker.api.admission import Admission
from memtrade_broker.api.runner import Runner
from memtrade_broker.audit import endpoints as audit
from memtrade_broker.console import site as console
from memtrade_broker.events import endpoints as events
from memtrade_broker.leases import endpoints as leases
from memtrade_broker.ledger import endpoints as ledger
from memtrade_broker.market import Market
from memtrade_broker.metrics import endpoints as metrics
from memtrade_broker.pricing import endpoints as pricing
from memtrade_broker.producers import endpoints as producers
from memtrade_broker.producers import pausing
from memtrade_broker.reports import endpoints as reports
from memtrade_broker.tables import MarketRow
from memtrade_broker.tls import Certificate
from memtrade_protocol.models import Problem


def create_app(market: Market, certificate: Certificate | None = None) -> FastAPI:
    runner = Runner(market)

    @asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[None]:
        yield
        runner.close()

    app = FastAPI(
        title="Memtrade broker",
        version=version("memtrade"),
        lifespan=lifespan,
        # These pages would load scripts from another site.
        docs_url=None,
        redoc_url=None,
        generate_unique_id_function=lambda route: route.name,
    )
    app.state.runner = runner
    problems.install(app)
    app.add_middleware(Admission)
    problem = {"content": {"application/problem+json": {"schema": Problem.model_json_schema()}}}
    failures: dict[int | str, dict[str, Any]] = {"4XX": problem, "5XX": problem}
    # Routes are tried in order, and nearly every request is a heartbeat.
    nouns = (producers, leases, pricing, pausing, accounts, ledger, events, reports, audit)
    for noun in nouns:
        app.include_router(noun.router, prefix="/v1", responses=failures)
    app.state.actions = audit.actions(noun.router for noun in nouns)

    @app.get("/healthz", tags=["health"])
    async def check_alive() -> dict[str, str]:
        """The process answers."""
        return {"status": "ok"}

    @app.get("/readyz", tags=["health"], responses={503: problem})
    async def check_ready() -> dict[str, str]:
        """The process can read its database."""
        await app.state.runner.run("read", lambda tx: tx.session.get_one(MarketRow, 1).revision)
        return {"status": "ok"}

    metrics.install(app, certificate)
    console.install(app)
    return app
