"""Records events, each for the accounts that it concerns."""

from typing import Any

from memtrade_broker.market import Transaction
from memtrade_broker.tables import EventRow, LeaseRow, ProducerRow


def record(
    tx: Transaction,
    event_type: str,
    lease: LeaseRow | None = None,
    producer: ProducerRow | None = None,
    **data: Any,
) -> None:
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
