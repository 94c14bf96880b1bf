"""The agent's own swap, on a real kernel. programs/swap_scenarios.py holds the steps."""

import sys
from pathlib import Path

PROGRAMS = Path(__file__).parent / "programs"


def play(guest, module, *scenarios):
    holder = guest.compile(PROGRAMS / "hot_part.c")
    command = f"{sys.executable} {PROGRAMS}/swap_scenarios.py {module} {holder}"
    said = guest.output(f"{command} {' '.join(scenarios)}", timeout=600)
    assert said.count("passed ") == len(scenarios)
    return said


def test_zram_leaves_no_trace_unless_swapoff_would_not_fit(guest):
    said = play(guest, "unused", "zram", "someone_elses_zram", "too_full")
    assert said.count("swap on /dev/zram0 is left in place") == 1
    assert "adopted swap on /dev/zram0" in said


def test_silo_leaves_no_trace_and_takes_nothing_that_holds_data(guest):
    scenarios = ("silo_on_a_device", "silo_on_a_file", "silo_on_a_huge_device")
    said = play(guest, guest.silo_module, *scenarios)
    assert "left in place" not in said
