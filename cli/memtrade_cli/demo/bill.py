"""Adds up a finished lease from the broker's books."""

from dataclasses import dataclass

from memtrade_cli.demo.workload import DemoFailed
from memtrade_cli.local_market import LocalMarket
from memtrade_protocol.client import BrokerClient


@dataclass(frozen=True)
class Bill:
    price_nanousd_per_gib_hour: int
    spent_nanousd: int
    earned_nanousd: dict[str, int]
    commission_nanousd: int
    ledger_entries: int
    ledger_sum_nanousd: int


def settle(market: LocalMarket, lease_id: str) -> Bill:
    with BrokerClient(market.url, market.operator_token) as operator:
        lease = operator.lease(lease_id)
        consumer = operator.account(lease.account_id)
        entries = list(operator.ledger())
        earned_nanousd = {
            producer.name: operator.account(producer.account_id).balance_nanousd
            for producer in operator.producers()
        }
    bill = Bill(
        price_nanousd_per_gib_hour=lease.price_nanousd_per_gib_hour,
        spent_nanousd=consumer.spent_nanousd,
        earned_nanousd=dict(sorted(earned_nanousd.items())),
        commission_nanousd=sum(
            each.amount_nanousd for each in entries if each.book == "commission"
        ),
        ledger_entries=len(entries),
        ledger_sum_nanousd=sum(entry.amount_nanousd for entry in entries),
    )
    received_nanousd = sum(earned_nanousd.values()) + bill.commission_nanousd
    if bill.ledger_sum_nanousd or consumer.held_nanousd or received_nanousd != bill.spent_nanousd:
        raise DemoFailed(f"the money does not add up; this is a bug, please report it: {bill}")
    return bill
