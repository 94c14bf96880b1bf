"""An authenticated call. The type that a route asks for says which roles may make it."""

import asyncio
import hashlib
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Annotated, TypeVar, get_args

from fastapi import Depends, Header, Path, Query, Request
from fastapi.security import HTTPAuthorizationCredentials, HTTPBearer
from pydantic import BaseModel

from memtrade_broker.accounts.service import Caller, authenticate
from memtrade_broker.api.runner import Runner
from memtrade_broker.errors import Forbidden, Invalid, Unauthenticated
from memtrade_broker.market import Transaction
from memtrade_broker.tables import ReplyRow
from memtrade_protocol import models
from memtrade_protocol.models.common import MAX_WAIT_SECONDS, Id

MAX_SERIAL = 2**63 - 1

Reply = TypeVar("Reply", bound=BaseModel)
Versioned = TypeVar("Versioned", models.Lease, models.Assignments)

PathId = Annotated[Id, Path()]
AfterVersion = Annotated[
    int | None, Query(ge=-1, le=MAX_SERIAL, description="Wait for a version above this one.")
]
WaitSeconds = Annotated[float, Query(ge=0, le=MAX_WAIT_SECONDS, description="For at most so long.")]


@dataclass(frozen=True)
class Call:
    runner: Runner
    caller: Caller
    route: str
    idempotency_key: str | None

    async def read(self, work: Callable[[Transaction], Reply]) -> Reply:
        return await self.runner.run("read", work)

    async def write(
        self, reply: type[Reply], body: BaseModel | None, work: Callable[[Transaction], Reply]
    ) -> Reply:
        """Do the work once for each Idempotency-Key. A refusal does not use up the key."""
        key, token_id = self.idempotency_key, self.caller.token_id
        if key is None:
            return await self.runner.run("market", work)
        request = f"{self.route} {body.model_dump_json() if body else ''}"
        request_hash = hashlib.sha256(request.encode()).hexdigest()

        def once(tx: Transaction) -> Reply:
            if first := tx.session.get(ReplyRow, (token_id, key)):
                if first.request_hash != request_hash:
                    detail = "this Idempotency-Key was used for a different request; use a new one"
                    raise Invalid("idempotency_key_reused", detail)
                return reply.model_validate_json(first.body)
            result = work(tx)
            row = ReplyRow(token_id=token_id, key=key, request_hash=request_hash)
            row.body, row.created_us = result.model_dump_json(), tx.now_us
            tx.session.add(row)
            return result

        return await self.runner.run("market", once)

    async def poll(
        self,
        row_id: str,
        after_version: int | None,
        wait_seconds: float,
        work: Callable[[Transaction], Versioned],
    ) -> Versioned:
        if after_version is None or not wait_seconds:
            return await self.read(work)
        # Watching starts before the first read, so that no change falls between the two.
        with self.runner.market.watchers.watch(row_id, after_version) as woken:
            found = await self.read(work)
            if found.version > after_version:
                return found
            with suppress(TimeoutError):
                await asyncio.wait_for(woken.wait(), wait_seconds)

        def again(tx: Transaction) -> Versioned:
            authenticate(tx, self.caller.secret)  # It may have been revoked meanwhile.
            return work(tx)

        return await self.read(again)


_bearer = HTTPBearer(auto_error=False)


def _allowing(*roles: models.Role) -> Callable[..., Awaitable[Call]]:
    async def call(
        request: Request,
        bearer: Annotated[HTTPAuthorizationCredentials | None, Depends(_bearer)],
        idempotency_key: Annotated[
            str | None,
            Header(pattern=r"^[ -~]{1,255}$", description="Makes a write safe to retry for a day."),
        ] = None,
    ) -> Call:
        if bearer is None:
            raise Unauthenticated("no_token", "send a token as `Authorization: Bearer TOKEN`")
        runner: Runner = request.app.state.runner
        caller = await runner.run("read", lambda tx: authenticate(tx, bearer.credentials))
        if caller.role not in roles:
            detail = f"the {caller.role} role cannot do this; use the {roles[0]} role's token"
            raise Forbidden("wrong_role", detail)
        return Call(runner, caller, f"{request.method} {request.scope['path']}", idempotency_key)

    return call


AnyCall = Annotated[Call, Depends(_allowing("consumer", "producer", "operator"))]
ConsumerCall = Annotated[Call, Depends(_allowing("consumer", "operator"))]
ProducerCall = Annotated[Call, Depends(_allowing("producer", "machine", "operator"))]
EnrolmentCall = Annotated[Call, Depends(_allowing("enrolment"))]
SignedCall = Annotated[Call, Depends(_allowing(*get_args(models.Role)))]
"""Also for machines and enrolment tokens, which may not see their account."""
OperatorCall = Annotated[Call, Depends(_allowing("operator"))]
