"""No request that schemathesis makes, valid or not, gets a server error or upsets the books.

MEMTRADE_TEST_SEEDS=N lengthens the run.
"""

import json
import os
import subprocess
import sys
from collections import defaultdict

import pytest

from broker.tests.cast import Cast
from broker.tests.routes import EVERY, ROUTES, with_ids

SEEDS = int(os.environ.get("MEMTRADE_TEST_SEEDS", "1"))
EXAMPLES = 2


@pytest.fixture(scope="module", params=range(SEEDS))
def generated(request, http_server, tmp_path_factory):
    folder = tmp_path_factory.mktemp("generated")
    (folder / "openapi.json").write_text(json.dumps(http_server[1].openapi()))
    # Later seeds go deeper. Hypothesis starts with the simplest examples.
    arguments = ["openapi.json", str(request.param), str(EXAMPLES * (5 if request.param else 1))]
    lines = subprocess.check_output(
        [sys.executable, "-m", "broker.tests.generate_requests", *arguments],
        cwd=folder,
        env=os.environ | {"PYTHONPATH": str(request.config.rootpath), "PYTHONHASHSEED": "0"},
    )
    return [json.loads(line) for line in lines.splitlines()]


def test_no_role_gets_a_server_error(open_world, generated):
    world = open_world(rate_limit=0)
    world.deposit(world.operator, 10**15)
    cast, statuses = Cast(world), defaultdict(set)
    for number, request in enumerate(generated):
        name, body = request["route"], request["body"]
        # Other roles are refused before their input matters; test_access.py tries them.
        roles = ROUTES[name].roles
        role = roles[number % len(roles)]
        reply = world.call(
            cast.clients[role],
            name.split()[0],
            with_ids(request["path"], cast.ids),
            {"Content-Type": "application/json"},
            content=body and with_ids(body, cast.ids),
        )
        assert reply.status_code < 500, (role, request)
        if reply.is_error:
            assert reply.json()["status"] == reply.status_code, (role, request)
        statuses[name].add(reply.status_code)
        statuses[role].add(reply.status_code)
    world.run(200)  # Upkeep must cope with whatever was stored.

    # A run that was refused at every door would prove nothing.
    served = {name for name, seen in statuses.items() if min(seen) < 300}
    assert served >= set(EVERY)
    assert len(served & set(ROUTES)) > 0.8 * len(ROUTES)
