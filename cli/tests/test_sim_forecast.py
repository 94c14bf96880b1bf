import csv
import json
import subprocess
import sys
from pathlib import Path

import pytest

NAME = "=1+1<b>$x$"


def run(*arguments):
    command = [Path(sys.executable).with_name("memtrade"), "sim", "forecast", *arguments]
    return subprocess.run(command, capture_output=True, text=True, timeout=150, check=False)


@pytest.fixture
def trace(tmp_path):
    rows = [
        f"{1_700_000_100 + 300 * step},{name},{20 + step * step % 17},100"
        for name, steps in ((NAME, 700), ("brief", 100))
        for step in range(steps)
    ]
    path = tmp_path / "fleet.csv"
    path.write_text("\n".join(["time,machine,used_gib,capacity_gib", *rows]))
    return path


def test_the_figures_follow_from_the_offers_and_names_stay_text(trace, tmp_path):
    offers, report = tmp_path / "offers.csv", tmp_path / "report.html"
    done = run(trace, "--json", "--offers", offers, "--report", report)
    assert done.returncode == 0, done.stderr
    figures = json.loads(done.stdout)
    header, *rows = csv.reader(offers.read_text().splitlines())
    assert header == ["machine", "step", "offer", "actual"]
    assert [row[:2] for row in rows] == [[f"'{NAME}", str(step)] for step in range(576, 689)]
    offered, actual = ([float(row[column]) for row in rows] for column in (2, 3))
    kept = sum(map(min, offered, actual))
    assert figures["yield"] == pytest.approx(kept / sum(actual))
    assert figures["revoked"] == pytest.approx(1 - kept / sum(offered), abs=1e-8)
    assert figures["notes"][-1].endswith("warm-up and a lease: 1")
    assert figures["plan"] == {"producers": [NAME]}
    assert "=1+1&lt;b&gt;" in report.read_text()


def test_a_short_trace_is_described_and_then_names_the_warm_up(trace):
    done = run(trace, "--days", "2")
    assert (done.returncode, done.stderr.count("\n")) == (1, 1)
    assert "two-day warm-up" in done.stderr
    assert done.stdout.startswith("Table: 2 machines with 200 GiB over 2d\n")
    assert "'time' is the time; 'machine' is the machine; 'used_gib' is used" in done.stdout
    assert "2023-11-14 22:15" in done.stdout


def test_the_trace_is_not_overwritten(trace):
    before = trace.read_text()
    assert "would be overwritten" in run(trace, "--offers", trace).stderr
    assert trace.read_text() == before
