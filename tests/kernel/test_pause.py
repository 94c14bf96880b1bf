"""The switch behind the operator's pause, on a real service that is harvested into zram."""

import json
import sys

from tests.kernel.harvesting import PROGRAMS, SERVICE, assert_intact, start_quarter_hot


def test_a_pause_undoes_harvesting_and_its_swap_once_the_leases_have_gone(guest):
    guest.output(f"mkdir /run/paused {SERVICE}")
    program = start_quarter_hot(guest, SERVICE, 96)
    script = f"{PROGRAMS}/pause_harvesting.py /run/paused {SERVICE}"
    seen = json.loads(guest.output(f"PYTHONPATH=. {sys.executable} {script}", timeout=800))
    assert_intact(program)
    assert guest.output(f"rmdir {SERVICE} /run/paused; swapon --show") == ""

    on = {"has_taken": True, "swap": ["zram"], "has_changes": True}
    off = {"has_taken": False, "swap": [], "has_changes": False}
    assert seen == {"before": on, "under_notice": on, "paused": off, "resumed": on}
