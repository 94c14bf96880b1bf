"""The workers that use a shared lease, and how long it lasts without them."""

from sqlalchemy import delete, func, select

from memtrade_broker.clock import to_us
from memtrade_broker.errors import Conflict
from memtrade_broker.market import Transaction
from memtrade_broker.tables import AttachmentRow, LeaseRow

MAX_ATTACHMENTS = 10_000


def count(tx: Transaction, lease: LeaseRow) -> int:
    live = select(func.count()).where(
        AttachmentRow.lease_id == lease.id, AttachmentRow.until_us > tx.now_us
    )
    return tx.session.execute(live).scalar_one()


def put(tx: Transaction, lease: LeaseRow, attachment_id: str, seconds: float) -> None:
    row = tx.session.get(AttachmentRow, (lease.id, attachment_id))
    if row is None:
        lapsed = (AttachmentRow.lease_id == lease.id, AttachmentRow.until_us <= tx.now_us)
        tx.session.execute(delete(AttachmentRow).where(*lapsed))
        if count(tx, lease) >= MAX_ATTACHMENTS:
            detail = (
                f"lease {lease.id} has {MAX_ATTACHMENTS} attachments; "
                "have each worker keep one id, and detach when it stops"
            )
            raise Conflict("too_many_attachments", detail)
        row = AttachmentRow(lease_id=lease.id, id=attachment_id)
        tx.session.add(row)
    row.until_us = tx.now_us + to_us(seconds)
    _attend(tx, lease)


def remove(tx: Transaction, lease: LeaseRow, attachment_id: str) -> None:
    row = tx.session.get(AttachmentRow, (lease.id, attachment_id))
    if row is not None and row.until_us > tx.now_us:
        tx.session.delete(row)
        _attend(tx, lease)


def remove_all(tx: Transaction, lease: LeaseRow) -> None:
    tx.session.execute(delete(AttachmentRow).where(AttachmentRow.lease_id == lease.id))


def idle_us(tx: Transaction, lease: LeaseRow) -> int:
    """When the lease ends unless a worker is heard from."""
    assert lease.linger_us is not None
    last = select(func.max(AttachmentRow.until_us)).where(AttachmentRow.lease_id == lease.id)
    attached_until_us = max(tx.session.scalar(last) or 0, lease.attended_us)
    ends_us = attached_until_us + lease.linger_us
    if lease.attended_us >= tx.state.up_since_us:
        return ends_us
    # No worker could attach while the broker was down, so each gets its usual time to do so.
    usual_us = max(attached_until_us - lease.attended_us, to_us(tx.settings.heartbeat_timeout))
    return max(ends_us, tx.state.up_since_us + usual_us)


def _attend(tx: Transaction, lease: LeaseRow) -> None:
    """The version stays, or each worker that came or went would wake all the others."""
    lease.attended_us = tx.now_us
    assert lease.due_us is not None
    lease.due_us = min(lease.due_us, idle_us(tx, lease))
