"""`memtrade account statement`, `budget`, `warnings`, `pause` and `resume`, on a virtual clock."""

import json

import pytest
from typer.testing import CliRunner

from memtrade_cli.commands.account import app
from memtrade_cli.commands.broker import app as broker_app
from memtrade_protocol.errors import InvalidInput, MemtradeError
from memtrade_protocol.models import Enrolment, TokenCreate

USD = 10**9


@pytest.fixture
def backend():
    return "sqlite"


def run(client, *arguments, app=app):
    variables = {"MEMTRADE_URL": client.url, "MEMTRADE_TOKEN": client.token}
    return CliRunner().invoke(app, arguments, env=variables, catch_exceptions=False)


def test_a_budget_changes_field_by_field_and_shows_in_statements(world):
    world.machine(16)
    consumer, operator = world.consumer(0), world.operator
    run(operator, "budget", "consumer", "--allowance", "$25", "--runway", "1d")
    run(operator, "budget", "consumer", "--warn-below", "30")
    assert "below its threshold" in run(consumer, "warnings").stdout
    budget = json.loads(
        run(operator, "budget", "consumer", "--warn-below", "none", "--json").stdout
    )
    assert (budget["monthly_allowance_nanousd"], budget["runway_seconds"]) == (25 * USD, 86_400)
    assert "No balance is low" in run(operator, "warnings").stdout
    with pytest.raises(MemtradeError, match="operator"):
        run(consumer, "budget", "--allowance", "26")

    lease = world.lease(consumer, 16, name="é")
    world.run(100)
    consumer.release_lease(lease.id)
    assert "$0.0016 for 0.027778 GiB-hours" in run(consumer, "statement", "consumer").stdout
    (total,) = (it for it in run(operator, "statement").stdout.splitlines() if "Total" in it)
    assert total.split() == ["Total", "0.027778", "$0.0016", "$0.0048", "$0.00144", "$24.99984"]
    by_lease = consumer.lease_statement_csv(lease.account_id)
    assert run(consumer, "statement", "--csv", "--month", "2027-1").stdout_bytes == by_lease
    assert run(operator, "statement", "--csv").stdout_bytes == operator.statements_csv()
    with pytest.raises(InvalidInput, match="not a month"):
        run(consumer, "statement", "--month", "May")


def test_the_operator_enrols_pauses_and_resumes_producers(world):
    machine, operator = world.machine(4), world.operator
    report = run(operator, "token", "producer", "--role", "enrolment").stdout
    assert f"sudo memtrade producer join {world.url} -" in report
    (secret,) = (line for line in report.splitlines() if line.startswith("mt_"))
    assert world.connect(secret).enrol(Enrolment(name="host")).role == "machine"

    assert "within 1m" in run(operator, "pause", "producer", "--notice", "1m").stdout
    assert machine.beat().free_slabs == 0
    assert "paused" in run(machine.client).stdout
    run(operator, "resume", "producer")
    assert machine.beat().free_slabs == 4

    pasted = TokenCreate(role="producer", name=secret)
    careless = world.connect(operator.create_token(machine.client.account().id, pasted).secret)
    careless.revoke_token(careless.own_token().id)
    assert "Revoked enrolment token tok_" in run(operator, "revoke", secret).stdout
    with pytest.raises(InvalidInput, match="has revoked it"):
        run(operator, "revoke", secret)
    log = run(operator, "audit", "--by", "producer", "--json", app=broker_app).stdout
    done = ["revoke_token", "enrol_machine", "register_producer"]
    assert [entry["action"] for entry in json.loads(log)] == done
    assert secret not in log
    with pytest.raises(InvalidInput, match="no account 'prodcer'"):
        run(operator, "audit", "--subject", "prodcer", app=broker_app)
