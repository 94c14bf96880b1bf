"""Values that look valid to Python, but that no caller means."""

import pytest
from pydantic import ValidationError

from memtrade_protocol import models
from memtrade_protocol.client import BrokerClient
from memtrade_protocol.errors import InvalidInput


@pytest.mark.parametrize("backend", ["sqlite"])
def test_a_boolean_is_not_a_number(world):
    world.machine(4)
    consumer, body = world.consumer(), {"slabs": 1, "duration_seconds": 60, "auto_renew": True}
    for fault in ({"slabs": True}, {"duration_seconds": True}, {"weights": {"cpu": False}}):
        reply = world.call(consumer, "POST", "/leases", json=body | fault)
        assert reply.status_code == 422
        assert "not true or false" in reply.json()["detail"]
    assert world.call(consumer, "POST", "/leases", json=body).status_code == 201
    with pytest.raises(ValidationError, match="not true or false"):
        models.GrantSlabs(grant_id="grant_1", slab_ids=[0, True])


@pytest.mark.parametrize("name", ["url", "token"])
@pytest.mark.parametrize("empty", ["", " "])
def test_an_empty_url_or_token_does_not_fall_back_to_the_environment(
    http_server, monkeypatch, name, empty
):
    monkeypatch.setenv("MEMTRADE_URL", http_server[0])
    monkeypatch.setenv("MEMTRADE_TOKEN", "from-the-environment")
    with pytest.raises(InvalidInput, match=f"the {name} is empty"):
        BrokerClient(**{name: empty})
    with BrokerClient(**{name: None}) as client:
        assert client.token == "from-the-environment"
