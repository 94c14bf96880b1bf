"""The operator's switch for all the producers of an account."""

from fastapi import APIRouter
from sqlalchemy import select, update

from memtrade_broker.accounts import service as accounts
from memtrade_broker.api.calls import OperatorCall, PathId
from memtrade_broker.leases import filling
from memtrade_broker.market import Transaction
from memtrade_broker.producers import service
from memtrade_broker.tables import GrantRow, ProducerRow
from memtrade_protocol.models import Account, ProducerDrain

router = APIRouter(prefix="/accounts/{account_id}", tags=["producers"])


@router.post("/pause")
async def pause_producers(
    call: OperatorCall, account_id: PathId, body: ProducerDrain | None = None
) -> Account:
    """Sell nothing on the account's machines, even new ones, and put their slabs under notice."""

    def pause(tx: Transaction) -> Account:
        account = accounts.find(tx, call.caller, account_id)
        account.producers_paused = True
        theirs = ProducerRow.account_id == account.id
        # All stop selling before any slab is replaced, so that none goes to another of them.
        stop = update(ProducerRow).values(is_paused=True, selling_zone=None, free_slabs=0)
        tx.session.execute(stop.where(theirs))
        lending = select(GrantRow.producer_id).join(ProducerRow).where(theirs).distinct()
        for producer_id in tx.session.scalars(lending).all():
            notice_seconds = (body or ProducerDrain()).notice_seconds
            service.give_notice(tx, tx.producer(producer_id), notice_seconds)
        filling.serve_queue(tx)
        return accounts.show(account)

    return await call.write(Account, body, pause)


@router.post("/resume")
async def resume_producers(call: OperatorCall, account_id: PathId) -> Account:
    """Each machine sells again from its next heartbeat."""

    def resume(tx: Transaction) -> Account:
        account = accounts.find(tx, call.caller, account_id)
        account.producers_paused = False
        theirs = ProducerRow.account_id == account.id
        tx.session.execute(update(ProducerRow).values(is_paused=False).where(theirs))
        return accounts.show(account)

    return await call.write(Account, None, resume)
