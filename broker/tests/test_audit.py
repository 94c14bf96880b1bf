"""The audit log."""

from datetime import UTC, datetime

import pytest

from broker.tests.world import shared_wish
from memtrade_broker.audit import service
from memtrade_protocol import models

on_sqlite = pytest.mark.parametrize("backend", ["sqlite"])


def entries(world, **query):
    return world.call(world.operator, "GET", "/audit", params=query).json()["data"]


def actions(world, **query):
    return [entry["action"] for entry in entries(world, order="asc", **query)]


def test_it_says_who_did_what_keeps_no_secret_and_forgets_in_time(open_world):
    world = open_world(audit_retention="1h")
    operator, consumer = world.operator.own_token(), world.tenant("consumer")
    token = consumer.own_token()
    world.jump(100)
    path, key = f"/accounts/{token.account_id}/deposits", {"Idempotency-Key": "k"}
    deposit = {"amount_nanousd": 7, "memo": f"for {consumer.token}"}
    for _ in range(2):
        world.call(world.operator, "POST", path, key | {"X-Forwarded-For": "::2"}, json=deposit)
    newest, issued, *_ = everything = entries(world)
    assert datetime.fromisoformat(newest.pop("created_at")) == datetime.fromtimestamp(
        1_800_000_100, UTC
    )
    assert newest == {
        "id": 4,
        "action": "record_deposit",
        "outcome": "done",
        "refusal": None,
        "subject_id": token.account_id,
        "details": {"amount_nanousd": 7, "memo": "for mt_[redacted]"},
        "token_id": operator.id,
        "token_name": "broker init",
        "role": "operator",
        "account_id": operator.account_id,
        "account_name": "operator",
        "address": "127.0.0.1",
    }
    assert issued["subject_id"] == token.id
    assert issued["details"] == {"account_id": token.account_id, "role": "consumer"}
    assert (everything[-1]["action"], everything[-1]["token_id"]) == ("broker_init", None)
    to_the_account = ["create_account", "create_token", "record_deposit"]
    assert actions(world, subject_id=token.account_id) == to_the_account
    assert actions(world, subject_id=token.id) == ["create_token"]
    misspelt = world.call(world.operator, "GET", "/audit?action=deposit")
    assert (misspelt.status_code, misspelt.json()["detail"].split()[-1]) == (422, "record_deposit")
    assert actions(world, last_seconds=50) == actions(world, starting_after=3) == ["record_deposit"]
    assert [entry["id"] for entry in entries(world, starting_after=4, limit=2)] == [3, 2]
    world.jump(3550)
    service.prune(world.market)
    assert actions(world) == ["record_deposit"]


@on_sqlite
def test_it_holds_what_tenants_change_and_not_their_routine(world):
    machine, consumer = world.redis_machine(8), world.consumer()
    lease = world.lease(consumer, 1)
    consumer.update_lease(lease.id, models.LeaseUpdate(duration_seconds=900))
    consumer.report(lease.id, models.LeaseReport())
    consumer.update_lease(lease.id, models.LeaseUpdate(slabs=2))
    consumer.release_lease(lease.id)
    for worker in ("one", "two"):
        consumer.attach(consumer.create_lease(shared_wish(1)).id, worker, 60)
    world.run(200)
    life = ["create_lease", "update_lease", "release_lease"]
    assert actions(world, subject_id=lease.id) == life
    assert actions(world, account_id=lease.account_id) == [*life, "create_lease"]
    assert actions(world, token_id=machine.client.own_token().id) == ["register_producer"]


@on_sqlite
def test_a_change_that_cannot_be_audited_is_not_made(world):
    consumer = world.tenant("consumer")
    path = f"/accounts/{consumer.account().id}/deposits"
    with world.market.database.begin(writes=True) as connection:
        connection.exec_driver_sql("DROP TABLE audit")
    assert world.call(world.operator, "POST", path, json={"amount_nanousd": 1}).is_server_error
    assert consumer.account().balance_nanousd == 0


@on_sqlite
def test_refusals_of_operator_routes_are_kept_up_to_a_bound(world):
    consumer = world.tenant("consumer")
    account_id = consumer.account().id
    money = {"amount_nanousd": 1}
    world.call(world.operator, "POST", f"/accounts/{account_id}/payouts", json=money)
    world.call(consumer, "POST", "/accounts/a%00b/deposits", json=money)
    world.call(consumer, "GET", "/producers")
    for _ in range(40):
        assert world.call(consumer, "GET", "/audit").status_code == 403
    payout, deposit, *reads = entries(world, outcome="refused", order="asc")
    assert (payout["refusal"], payout["subject_id"]) == ("insufficient_funds", account_id)
    assert (deposit["refusal"], deposit["subject_id"]) == ("wrong_role", "ab")
    assert {entry["action"] for entry in reads} == {"list_audit_entries"}
    assert 19 <= len(reads) < 25
