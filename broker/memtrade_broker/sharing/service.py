"""What workers do with a shared lease: create or find it, attach and detach."""

from sqlalchemy import select

from memtrade_broker.errors import Conflict
from memtrade_broker.leases import lifecycle
from memtrade_broker.leases import service as leases
from memtrade_broker.market import Transaction
from memtrade_broker.sharing import attachments
from memtrade_broker.sharing.partitions import PartitionMap
from memtrade_broker.tables import LeaseRow
from memtrade_protocol import models


def create_or_find(
    tx: Transaction, account_id: str, request: models.LeaseCreate
) -> tuple[LeaseRow, bool]:
    """The account's live lease of that name, and whether it is new. Needs the market's lock."""
    named = (LeaseRow.account_id == account_id, LeaseRow.shared_name == request.name)
    last = tx.session.scalar(select(LeaseRow).where(*named))
    if last is None:
        return leases.create(tx, account_id, request, PartitionMap()), True
    _catch_up_if_due(tx, last)
    if last.state != "ended":
        last.attended_us = tx.now_us
        return last, False
    # The last lease's stores may not have heard of its end, and its workers may still be reading
    # there. Taking over its map makes the new stores wait for them.
    last.shared_name = None
    tx.session.flush()
    return leases.create(tx, account_id, request, last.partitions), True


def attach(tx: Transaction, lease: LeaseRow, attachment_id: str, seconds: float) -> None:
    _check_is_shared(lease)
    _catch_up_if_due(tx, lease)
    leases.check_is_live(lease)
    attachments.put(tx, lease, attachment_id, seconds)


def detach(tx: Transaction, lease: LeaseRow, attachment_id: str) -> None:
    _check_is_shared(lease)
    attachments.remove(tx, lease, attachment_id)


def _check_is_shared(lease: LeaseRow) -> None:
    if not lease.is_shared:
        detail = f"lease {lease.id} is not shared, so it has no attachments; renew it with PATCH"
        raise Conflict("not_shared", detail)


def _catch_up_if_due(tx: Transaction, lease: LeaseRow) -> None:
    """Workers call often, and catching up locks the row of each of the lease's producers."""
    if lease.due_us is not None and lease.due_us <= tx.now_us:
        lifecycle.catch_up(tx, lease)
