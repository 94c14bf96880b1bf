import json
import sys
from pathlib import Path

import pytest

from memtrade_protocol.units import MIB

CGROUP = "/sys/fs/cgroup/profiled"


def test_a_program_with_a_hot_quarter_is_three_quarters_idle(guest):
    program = guest.compile(Path(__file__).parent / "programs/hot_part.c")
    job = guest.start(f"mkdir {CGROUP}; echo $$ > {CGROUP}/cgroup.procs; exec {program} 256 64")
    job.wait_for_output("ready")
    command = f"{sys.executable} -m memtrade_cli producer profile --cgroup {CGROUP}"
    found = json.loads(guest.output(f"{command} --windows 3s,6s --json", timeout=600))
    assert [window["window_seconds"] for window in found["windows"]] == [3, 6]
    for window in found["windows"]:
        assert window["anonymous_bytes"] == pytest.approx(256 * MIB, abs=2 * MIB)
        assert window["anonymous_idle_bytes"] == pytest.approx(192 * MIB, abs=4 * MIB)
    assert "pgsteal 0" in guest.output(f"cat {CGROUP}/memory.stat").splitlines()
    assert job.stop().returncode == 0
    guest.output(f"rmdir {CGROUP}")
