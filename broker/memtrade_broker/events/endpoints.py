"""The route for events."""

from fastapi import APIRouter
from sqlalchemy import select

from memtrade_broker.api.calls import AnyCall
from memtrade_broker.api.paging import DEFAULT_LIMIT, AfterSerial, Limit, page
from memtrade_broker.clock import to_datetime
from memtrade_broker.tables import EventRow
from memtrade_protocol.models import Event, Page
from memtrade_protocol.models.common import Id

router = APIRouter(tags=["events"])


@router.get("/events")
async def list_events(
    call: AnyCall,
    lease_id: Id | None = None,
    starting_after: AfterSerial = None,
    limit: Limit = DEFAULT_LIMIT,
) -> Page[Event]:
    """A consumer sees its leases' events, a producer its machines', and an operator all."""
    rows = select(EventRow)
    if call.caller.role == "consumer":
        rows = rows.where(EventRow.consumer_account_id == call.caller.account_id)
    elif call.caller.role == "producer":
        rows = rows.where(EventRow.producer_account_id == call.caller.account_id)
    if lease_id:
        rows = rows.where(EventRow.lease_id == lease_id)
    return await call.read(lambda tx: page(tx, rows, starting_after, limit, _show))


def _show(event: EventRow) -> Event:
    return Event.model_validate(vars(event) | {"created_at": to_datetime(event.created_us)})
