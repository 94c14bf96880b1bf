"""Tiering under a real kernel. The slow node is emulated: it is ranked as slower, but is not."""

import json
import signal
import sys
from pathlib import Path

from memtrade_producer.tiering.knobs import KNOBS
from memtrade_protocol.units import MIB, SLAB_BYTES
from tests.kernel.harvesting import (
    MEMTRADE,
    PATIENCE_SECONDS,
    HarvestCommand,
    assert_intact,
    start_in,
    swap_and_cgroup,
)

PROGRAMS = Path(__file__).parent / "programs"
PAGE_BYTES = 4096
HOT_MIB = 16
HOT_PAGES = HOT_MIB * MIB // PAGE_BYTES
HEADROOM_BYTES = 640 * MIB


def tiering(guest, arguments):
    return json.loads(guest.output(f"{MEMTRADE} tiering {arguments} --json"))


def settings_of(guest):
    return guest.output("grep . " + " ".join(f"/{knob}" for knob in KNOBS))


def counters(guest, file="/proc/vmstat"):
    rows = (line.split() for line in guest.output(f"cat {file}").splitlines())
    return {name: int(count) for name, count in rows}


def demoted_pages(counted):
    return sum(count for name, count in counted.items() if name.startswith("pgdemote_"))


def wait_for_first_pages(guest, program, condition):
    """Returns how many of the program's first pages are on the fast node."""

    def ask():
        lines = program.stdout.count("\n")
        program.send_signal(signal.SIGUSR2)
        guest.wait_until(lambda: program.stdout.count("\n") > lines, "the program's answer")
        return condition(int(program.stdout.split()[-1]))

    guest.wait_until(ask, "pages to move", PATIENCE_SECONDS, interval=2)
    return int(program.stdout.split()[-1])


def promoted_pages(counted):
    return counted["pgpromote_success"]


def test_cold_pages_are_demoted_hot_ones_promoted_and_the_settings_restored(numa_guest):
    guest = numa_guest
    owners_settings, before = settings_of(guest), counters(guest)
    assert len(tiering(guest, "on")["changes"]) == 3
    assert settings_of(guest) != owners_settings

    # More than the fast node holds, so the hot end lands on the slow one and has to displace
    # the start, which is the coldest once the cache is gone.
    command = f"{guest.compile(PROGRAMS / 'shifting_heat.c')} 520 {HOT_MIB}"
    program = guest.start(f"echo 3 > /proc/sys/vm/drop_caches; exec {command}")
    program.wait_for_output("ready")
    stayed_pages = wait_for_first_pages(guest, program, lambda pages: pages < HOT_PAGES / 2)
    cold = counters(guest)
    assert demoted_pages(cold) - demoted_pages(before) >= HOT_PAGES - stayed_pages

    program.send_signal(signal.SIGUSR1)
    back_pages = wait_for_first_pages(guest, program, lambda pages: pages > HOT_PAGES * 0.75)
    assert_intact(program)
    hot = counters(guest)
    assert promoted_pages(hot) - promoted_pages(cold) >= back_pages - stayed_pages
    assert hot["pswpout"] == before["pswpout"]

    status = tiering(guest, "status")
    after = counters(guest)
    print(stayed_pages, back_pages, status)
    assert status["state"] == "on"
    assert [(it["number"], it["is_slow"]) for it in status["nodes"]] == [(0, False), (1, True)]
    moved = status["movement"]
    for name, count in [("demoted", demoted_pages), ("promoted", promoted_pages)]:
        reported_pages = moved[f"{name}_bytes"] // PAGE_BYTES
        assert count(hot) <= count(before) + reported_pages <= count(after)

    assert tiering(guest, "off")["left"] == []
    assert settings_of(guest) == owners_settings


def test_slabs_lie_on_the_slow_node_and_go_when_the_owner_needs_it(numa_guest):
    owner = f"{numa_guest.compile(PROGRAMS / 'shifting_heat.c')} 640 0 1"
    script = f"PYTHONPATH=. {sys.executable} {PROGRAMS}/lend_slow_node.py {owner}"
    seen = json.loads(numa_guest.output(script, timeout=400))
    print(seen)
    lent_bytes, spare = seen["lendable_slabs"] * SLAB_BYTES, seen["spare_bytes"]
    assert 0 < lent_bytes <= spare["node"] - HEADROOM_BYTES
    assert lent_bytes + 2 * SLAB_BYTES < spare["machine"] - HEADROOM_BYTES
    assert seen["pages"] == {"1": SLAB_BYTES // PAGE_BYTES}
    assert (seen["held_before"], seen["owner"]) == (1, "ready")
    assert (seen["pressure_slabs"], seen["lendable_after"]) == (1, 0)
    # The machine as a whole was never short.
    assert seen["spare_after"]["machine"] - SLAB_BYTES > HEADROOM_BYTES / 2


def test_the_harvester_demotes_before_it_swaps_and_offers_only_what_is_free(numa_guest):
    guest = numa_guest
    # Not `tiering on`: the harvester goes by the kernel's settings, whoever made them.
    balancing = guest.output("cat /proc/sys/kernel/numa_balancing")
    switch = "echo {} > /sys/kernel/mm/numa/demotion_enabled; sysctl kernel.numa_balancing={}"
    guest.output(switch.format("true", 2))
    with swap_and_cgroup(guest) as cgroup:
        command = f"{guest.compile(PROGRAMS / 'shifting_heat.c')} 160 {HOT_MIB}"
        program = start_in(guest, cgroup, command)
        program.wait_for_output("ready")
        before = counters(guest)
        harvester = HarvestCommand(guest, f"--cgroup {cgroup} --chunk 16MiB --cooling 8s")

        first = harvester.wait_for(lambda event: event["event"] == "reclaimed")
        swapped_pages = counters(guest)["pswpout"] - before["pswpout"]
        assert first["slow_bytes"] >= 12 * MIB
        assert first["taken_bytes"] < MIB
        assert swapped_pages == 0
        assert demoted_pages(counters(guest, f"{cgroup}/memory.stat")) * PAGE_BYTES >= 12 * MIB

        harvester.wait_for(lambda event: event["offered_bytes"] >= 8 * MIB)
        last = harvester.stop()
        print(*(event["message"] for event in harvester.events), last, sep="\n")
        swapped_bytes = int(guest.output(f"cat {cgroup}/memory.swap.current"))
        assert last["offered_bytes"] <= last["taken_bytes"] <= swapped_bytes + MIB
        assert guest.output(f"cat {cgroup}/memory.swap.max") == "max"
        assert [event for event in harvester.events if event["event"] == "warning"] == []
        assert_intact(program)
    guest.output(switch.format("false", balancing))
