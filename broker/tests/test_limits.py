"""Limits on rate and size, and how soon a revoked token stops."""

import asyncio
import http.client
import json
from contextlib import closing

import pytest
from sqlalchemy import event, update

from broker.tests.world import Machine
from memtrade_broker.accounts import known_tokens
from memtrade_broker.accounts.service import hash_secret
from memtrade_broker.api import bodies, gate
from memtrade_broker.api.rates import Buckets
from memtrade_broker.api.runner import Runner
from memtrade_broker.tables import TokenRow

# So slow that no bucket refills during a test.
HOURLY = 1 / 3600
BEAT = dict.fromkeys(
    ["capacity_bytes", "owner_bytes", "lendable_slabs", "bandwidth_bytes_per_second"], 1
)


@pytest.fixture
def backend():
    return "sqlite"


def statuses(world, client, count, method="GET", path="/token", **options):
    return [world.call(client, method, path, **options).status_code for _ in range(count)]


def test_a_bucket_allows_its_burst_then_its_rate_and_forgets_the_idlest_key():
    now = 100
    buckets = Buckets(per_second=2, burst=3, most_keys=2, clock=lambda: now)
    assert [buckets.take("a") for _ in range(5)] == [0, 0, 0, 0.5, 0.5]
    now += 1
    assert [buckets.take("a") for _ in range(3)] == [0, 0, 0.5]
    now += 1000
    assert [buckets.take("a") for _ in range(4)] == [0, 0, 0, 0.5]
    for key in "bac":
        buckets.take(key)
    assert [key in buckets for key in "abc"] == [True, False, True]


def test_each_token_has_its_own_rate_and_so_has_each_machine_that_shares_one(open_world, caplog):
    world = open_world(rate_limit=HOURLY, rate_burst=10)
    consumer, producer = world.tenant("consumer"), world.tenant("producer")
    assert statuses(world, consumer, 12) == [200] * 10 + [429] * 2
    reply = world.call(consumer, "GET", "/token")
    assert reply.json()["code"] == "rate_limited"
    assert 3000 < int(reply.headers["Retry-After"]) <= 3600
    assert caplog.text.count("is over rate_limit") == 1

    machines = [Machine(producer, 1) for _ in range(2)]  # Two requests each.
    made_up = [f"/producers/prod_{number}/heartbeat" for number in range(7)]
    replies = [world.call(producer, "POST", path, json=BEAT) for path in made_up]
    assert [reply.status_code for reply in replies] == [404] * 6 + [429]
    for machine in machines:
        path = f"/producers/{machine.id}/heartbeat"
        assert statuses(world, producer, 10, "POST", path, json=BEAT) == [200] * 9 + [429]


def test_unknown_tokens_are_limited_by_address_and_tokens_in_use_go_on(open_world, monkeypatch):
    monkeypatch.setattr(gate, "UNKNOWN_TOKENS_PER_SECOND", HOURLY)
    monkeypatch.setattr(gate, "UNKNOWN_TOKENS_BURST", 3)
    world = open_world(rate_limit=0)
    consumer, retired = world.consumer(), world.tenant("producer")
    retired.revoke_token(retired.own_token().id)
    assert statuses(world, retired, 5) == [401] * 5
    # No proxy is trusted, so a new address in the header earns no new allowance.
    mistyped = [
        {"Authorization": f"Bearer mt_{number}", "X-Forwarded-For": f"192.0.2.{number}"}
        for number in range(5)
    ]
    replies = [world.call(None, "GET", "/token", headers) for headers in mistyped]
    assert [reply.status_code for reply in replies] == [401] * 3 + [429] * 2
    assert statuses(world, consumer, 1) == [200]


def unfinished_post(world, token, headers, start=b""):
    """The reply to a request whose body never ends."""
    address = world.url.removeprefix("http://")
    with closing(http.client.HTTPConnection(address, timeout=60)) as connection:
        connection.putrequest("POST", "/v1/quotes")
        for name, value in (headers | {"Authorization": f"Bearer {token}"}).items():
            connection.putheader(name, value)
        connection.endheaders(start)
        return json.load(connection.getresponse())["code"]


def test_a_body_is_refused_before_it_has_arrived(open_world, monkeypatch):
    world = open_world(max_body_size="128KiB")
    consumer, enrolment = world.tenant("consumer"), world.tenant("enrolment")
    most = 128 << 10
    full = b'{"slabs": 1, "duration_seconds": 60}'.ljust(most)
    as_json = {"Content-Type": "application/json"}
    for content in (full, iter([full[:100], full[100:]])):
        assert world.call(consumer, "POST", "/quotes", as_json, content=content).is_success

    assert unfinished_post(world, consumer.token, {"Content-Length": most + 1}) == "too_large"
    chunks = b"%x\r\n%s\r\n1\r\n \r\n" % (most, full)
    chunked = {"Transfer-Encoding": "chunked"}
    assert unfinished_post(world, consumer.token, chunked, chunks) == "too_large"
    for token, code in [(enrolment.token, "too_large"), ("", "too_large"), ("mt_0", "bad_token")]:
        assert unfinished_post(world, token, {"Content-Length": most}) == code
    monkeypatch.setattr(bodies, "BODY_SECONDS", 0.05)
    assert unfinished_post(world, consumer.token, {"Content-Length": 10}) == "too_slow"


def revoke_as_another_replica_does(world, token):
    with world.market.transaction() as tx:
        theirs = TokenRow.secret_hash == hash_secret(token)
        tx.session.execute(update(TokenRow).where(theirs).values(revoked_us=tx.now_us))


def test_a_revoked_token_stops_here_at_once_and_changes_nothing_anywhere(world, monkeypatch):
    monkeypatch.setattr(known_tokens, "REVOCATION_SECONDS", 3600)
    here, elsewhere = world.consumer(), world.consumer()
    world.operator.revoke_token(here.own_token().id)
    assert statuses(world, here, 2) == [401] * 2
    revoke_as_another_replica_does(world, elsewhere.token)
    lease = {"slabs": 1, "duration_seconds": 60, "queue_seconds": 9}
    assert statuses(world, elsewhere, 1, "POST", "/leases", json=lease) == [401]


def test_a_known_token_costs_no_query_yet_its_revocation_is_seen_in_a_second(world, monkeypatch):
    now = 0
    monkeypatch.setattr(known_tokens, "monotonic", lambda: now)
    secrets = [world.tenant("producer").token, world.operator.token]
    machine, other = map(hash_secret, secrets)
    tokens, queries = known_tokens.KnownTokens(), []
    event.listen(
        world.market.database.engine, "before_cursor_execute", lambda *_: queries.append(1)
    )

    async def ask(runner):
        nonlocal now
        await tokens.find(runner, machine)
        for _ in range(10):  # A heartbeat every five seconds, among the requests of others.
            now += 5
            await tokens.find(runner, other)
            queries.clear()
            assert not (await tokens.find(runner, machine)).is_revoked
            assert not queries
        revoke_as_another_replica_does(world, secrets[0])
        now += 1
        # The second of these finds a check under way, and must not trust what it remembers.
        _, during = await asyncio.gather(tokens.find(runner, other), tokens.find(runner, machine))
        assert during.is_revoked
        revoke_as_another_replica_does(world, secrets[1])
        now += 1
        await tokens.find(runner, machine)
        queries.clear()
        assert (await tokens.find(runner, other)).is_revoked
        assert not queries

    with closing(Runner(world.market)) as runner:
        asyncio.run(ask(runner))
