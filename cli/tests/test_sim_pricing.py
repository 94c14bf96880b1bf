"""`memtrade sim pricing`, as a user runs it."""

import csv
import json

import pytest

from tests.support.commands import Shell
from tests.support.documented_policy import save_documented_policy

shell = Shell()


def test_the_documented_policy_runs_and_the_steps_add_up(tmp_path):
    policy = save_documented_policy(tmp_path)
    small = ["--machines", "1", "--days", "0.2", "--consumers", "300"]
    files = ["--csv", str(tmp_path / "steps.csv"), "--report", str(tmp_path / "report.html")]
    found = json.loads(shell.run("sim", "pricing", "--policy", policy, "--json", *small, *files))
    [outcome] = found["policies"]
    with (tmp_path / "steps.csv").open() as file:
        rows = list(csv.DictReader(file))
    prices = [int(it["price_nanousd_per_gib_hour"]) for it in rows]
    assert (len(rows), outcome["objective"]) == (found["steps"], "volume")
    assert prices[0] == pytest.approx(int(rows[0]["spot_nanousd_per_gib_hour"]) / 4, abs=1)
    assert prices[-1] == round(prices[-2] * 1.02)
    assert sum(int(it["revenue_nanousd"]) for it in rows) == outcome["revenue_nanousd"] > 0
    assert "generated" in found["notes"][0]
    assert "data:image/png" in (tmp_path / "report.html").read_text()


def test_an_input_is_never_overwritten(tmp_path):
    (fleet := tmp_path / "fleet.csv").write_text("mine")
    result = shell.attempt("sim", "pricing", "--supply", str(fleet), "--csv", str(fleet))
    assert result.returncode
    assert "would be overwritten" in result.stderr
    assert fleet.read_text() == "mine"
