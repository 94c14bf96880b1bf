"""From generated kernel files to the number of slabs offered."""

import pytest

from memtrade_producer.kernel import PAGE_BYTES, Kernel
from memtrade_producer.supply import HOLD_SECONDS, Policy, Snapshot, Supply, next_supply
from memtrade_protocol.errors import MemtradeError
from memtrade_protocol.units import GIB, MIB

POLICY = Policy(headroom_bytes=GIB)
# Clears the margin that a rise needs.
SLACK = 40 * MIB


def look(machine, supply=None, at=0, resident=0, policy=POLICY):
    kernel = Kernel(machine.root)
    snapshot = Snapshot(at, kernel.levels(kernel.pools()), resident)
    return next_supply(supply or Supply(), snapshot, policy)


def test_inactive_cache_is_spare_and_active_cache_is_not(machine):
    machine.set_memory(free=GIB + SLACK, inactive_file=GIB, active_file=4 * GIB)
    assert look(machine).slabs == 16


@pytest.mark.parametrize(
    ("policy", "slabs"),
    [(Policy(), 50), (Policy(lend_bytes=200 * MIB), 3), (Policy(headroom_bytes=9 * GIB), 0)],
)
def test_the_headroom_and_the_owners_cap_apply(machine, policy, slabs):
    assert look(machine, policy=policy).slabs == slabs


def test_supply_is_the_same_whether_or_not_leased_slabs_are_filled(machine):
    machine.set_memory(free=2 * GIB + SLACK)
    untouched = look(machine)
    machine.set_memory(free=GIB + SLACK)
    assert look(machine, untouched, at=1, resident=GIB).slabs == untouched.slabs == 16


@pytest.mark.parametrize("version", [1, 2])
@pytest.mark.parametrize(("mounted_from", "pod"), [("/", "k8s/pod"), ("/k8s/pod", ".")])
def test_the_tightest_ancestor_limits_the_supply(machine, version, mounted_from, pod):
    machine.join_cgroup(version, "/k8s/pod/box/agent", mounted_from)
    machine.set_cgroup(version, f"{pod}/box/agent", None, 0)
    machine.set_cgroup(version, f"{pod}/box", 2 * GIB, 0)
    cache = {"active_file": GIB, "inactive_file": 256 * MIB + SLACK}
    machine.set_cgroup(version, pod, 3 * GIB, 2 * GIB, **cache)
    assert look(machine).slabs == 4


def test_a_high_mark_counts_as_a_limit(machine):
    machine.join_cgroup(2, "/")
    machine.set_cgroup(2, ".", None, 0)
    machine.write("sys/fs/cgroup/memory.high", GIB + 128 * MIB + SLACK)
    assert look(machine).slabs == 2


def test_a_hidden_ancestors_limit_counts_on_version_1(machine):
    machine.join_cgroup(1, "/docker/abc", mounted_from="/docker/abc")
    machine.set_cgroup(1, ".", None, 0)
    machine.write(
        "sys/fs/cgroup/memory/memory.stat", f"hierarchical_memory_limit {2 * GIB + SLACK}"
    )
    assert look(machine).slabs == 16


@pytest.mark.parametrize(("swapped", "slabs"), [(0, 32), (GIB, 32), (2 * GIB, 16), (5 * GIB, 0)])
def test_what_is_swapped_counts_against_a_joint_limit_on_version_1(machine, swapped, slabs):
    machine.join_cgroup(1, "/")
    machine.set_cgroup(1, ".", 3 * GIB + SLACK, 0)
    stat = f"hierarchical_memsw_limit {4 * GIB + SLACK}\ntotal_swap {swapped}"
    machine.write("sys/fs/cgroup/memory/memory.stat", stat)
    assert look(machine).slabs == slabs


def test_jitter_at_a_boundary_changes_nothing(machine):
    supply = Supply()
    for second, jitter in enumerate([SLACK, MIB, 70 * MIB, 0, 90 * MIB]):
        machine.set_memory(free=2 * GIB + jitter)
        supply = look(machine, supply, at=second * 100)
        assert supply.slabs == 16


def test_supply_falls_at_once_and_rises_after_a_pause(machine):
    supply = look(machine)
    machine.set_memory(free=2 * GIB)
    supply = look(machine, supply, at=1)
    machine.set_memory(free=3 * GIB + SLACK)
    later = [look(machine, supply, at=at).slabs for at in (HOLD_SECONDS, HOLD_SECONDS + 1)]
    assert [supply.slabs, *later] == [16, 16, 32]


@pytest.mark.parametrize(
    ("free", "refaulted", "slabs"),
    [(100 * MIB, 100 * MIB, 6), (100 * MIB, MIB, 8), (3 * GIB, 500 * MIB, 8)],
    ids=["memory is full", "a trickle", "memory is free"],
)
@pytest.mark.parametrize("counter", ["workingset_refault", "workingset_refault_file"])
def test_refaults_lower_the_supply_when_memory_is_full(machine, counter, free, refaulted, slabs):
    policy = Policy(lend_bytes=512 * MIB, headroom_bytes=GIB)
    machine.set_memory(free=free, inactive_file=4 * GIB)
    machine.write("proc/vmstat", f"{counter} 5000000")
    supply = look(machine, policy=policy)
    machine.write("proc/vmstat", f"{counter} {5000000 + refaulted // PAGE_BYTES}")
    assert look(machine, supply, at=1, policy=policy).slabs == slabs


def test_missing_kernel_files_are_never_read_as_plenty(machine):
    (machine.root / "proc/pressure/memory").unlink()
    assert not Kernel(machine.root).has_pressure_data()
    (machine.root / "proc/meminfo").unlink()
    with pytest.raises(MemtradeError, match="meminfo"):
        look(machine)
