"""Records events, each for the accounts that it concerns."""

from typing import Any

from memtrade_broker.ledger import totals
from memtrade_broker.market import Transaction
from memtrade_broker.tables import EventRow, LeaseRow, ProducerRow


def record(
    tx: Transaction,
    event_type: str,
    lease: LeaseRow | None = None,
    producer: ProducerRow | None = None,
    **data: Any,
) -> None:
    if event_type == "grant.revoked" and lease and producer:
        totals.count_revocation(tx, lease, producer)  # Statements outlive events.
    tx.session.add(
        EventRow(
            type=event_type,
            consumer_account_id=lease and lease.account_id,
            producer_account_id=producer and producer.account_id,
            lease_id=lease and lease.id,
            producer_id=producer and producer.id,
            data=data,
            created_us=tx.now_us,
        )
    )


def record_for_account(tx: Transaction, event_type: str, account_id: str, **data: Any) -> None:
    """Both its consumer and its producer tokens see it."""
    tx.session.add(
        EventRow(
            type=event_type,
            consumer_account_id=account_id,
            producer_account_id=account_id,
            data={"account_id": account_id, **data},
            created_us=tx.now_us,
        )
    )
