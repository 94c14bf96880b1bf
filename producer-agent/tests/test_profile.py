"""Generated /proc trees, and one real process. tests/kernel/test_profile.py checks accuracy."""

import shutil
import subprocess
import sys

import pytest

from memtrade_broker.pricing.policy import opening_price
from memtrade_broker.settings import BrokerSettings
from memtrade_producer.profile.earnings import Tariff, find_tariff
from memtrade_producer.profile.profiler import profile
from memtrade_producer.profile.scope import Scope
from memtrade_protocol.errors import InvalidInput
from memtrade_protocol.settings import Settings
from memtrade_protocol.units import GIB, MIB, parse_usd
from tests.support.commands import Shell

# Above the kernel's largest pid, so never the profiler's own.
A, B, C = 5_000_001, 5_000_002, 5_000_003
SOON = 0.05


def mapping(resident, touched=0, sharers=1, file="00:00 0 ", flags="rd wr", start="7f00"):
    """Sizes are in MiB."""
    sizes = {
        "Rss": resident,
        "Pss": resident // sharers,
        "Private_Dirty": resident if sharers == 1 else 0,
        "Referenced": touched,
    }
    lines = "".join(f"{name}: {mib << 10:>8} kB\n" for name, mib in sizes.items())
    return f"{start}-ffff rw-p 00000000 {file}\n{lines}VmFlags: {flags}\n"


def start(machine, pid, *mappings, parent=1, at=100):
    machine.write(f"proc/{pid}/stat", f"{pid} (a) b) S {parent} {'0 ' * 17}{at} 0 256")
    machine.write(f"proc/{pid}/smaps", "".join(mappings))
    machine.write(f"proc/{pid}/clear_refs", "")
    machine.write(f"proc/{pid}/mountinfo", "9 1 0:26 / /dev/shm rw - tmpfs tmpfs rw")


def run(machine, windows=(SOON,), meanwhile=lambda _: None, **named):
    return profile(Scope(kernel_root=machine.root, **named), windows, Tariff(), meanwhile)


def test_idle_memory_is_split_by_what_could_take_it(machine):
    start(
        machine,
        A,
        mapping(100, touched=25),
        mapping(8, file="00:1a 7 /dev/shm/a b"),
        mapping(40, touched=10, file="fe:01 7 /data"),
        mapping(64, flags="rd lo", start="7f10"),
    )
    [window] = run(machine).windows
    assert (window.anonymous_idle_bytes, window.anonymous_bytes) == (83 * MIB, 108 * MIB)
    assert (window.file_idle_bytes, window.pinned_bytes) == (30 * MIB, 64 * MIB)
    assert (machine.root / f"proc/{A}/clear_refs").read_text() == "1\n"


@pytest.mark.parametrize("file", ["00:00 0 ", "fe:01 7 /lib"])
def test_a_shared_page_counts_once_and_is_busy_if_anyone_touches_it(machine, file):
    start(machine, A, mapping(100, touched=60, sharers=2, file=file))
    start(machine, B, mapping(100, touched=0, sharers=2, file=file))
    assert run(machine).windows[0].idle_bytes == 40 * MIB


def test_a_newcomer_is_not_idle_even_under_an_old_pid(machine):
    def replace(_):
        start(machine, A, mapping(50), at=200)
        shutil.rmtree(machine.root / f"proc/{B}", ignore_errors=True)

    start(machine, A, mapping(100))
    start(machine, B, mapping(100))
    [window] = run(machine, meanwhile=replace).windows
    assert (window.anonymous_bytes, window.idle_bytes) == (50 * MIB, 0)
    assert (window.started_processes, window.ended_processes) == (1, 2)


def test_what_cannot_be_seen_is_reported_and_not_counted(machine):
    start(machine, A, mapping(10))
    start(machine, B, mapping(100), mapping(1, file="00:0e 9 anon_inode:kvm-vcpu:0"))
    start(machine, C, mapping(100))
    (machine.root / f"proc/{C}/clear_refs").unlink()
    found = run(machine)
    assert (found.windows[0].idle_bytes, found.windows[0].unseen_processes) == (10 * MIB, 2)
    assert any("need root" in note for note in found.notes)
    with pytest.raises(InvalidInput, match="run as root"):
        run(machine, pids=[C])


def test_only_the_named_family_or_cgroup_is_touched(machine):
    start(machine, A, mapping(1))
    start(machine, B, mapping(2), parent=A)
    start(machine, C, mapping(4))
    assert run(machine, pids=[A]).windows[0].idle_bytes == 3 * MIB
    assert (machine.root / f"proc/{C}/clear_refs").read_text() == "\n"
    machine.set_cgroup(2, "app", limit=None, used=GIB)
    machine.write("sys/fs/cgroup/app/memory.stat", f"file {9 * MIB}\nfile_mapped {2 * MIB}")
    machine.write("sys/fs/cgroup/app/inner/cgroup.procs", C)
    [window] = run(machine, cgroups=["app"]).windows
    assert (window.idle_bytes, window.unmapped_cache_bytes) == (4 * MIB, 7 * MIB)


def test_an_interrupt_reports_the_finished_windows_and_the_time_so_far(machine):
    def interrupt(elapsed_seconds):
        if elapsed_seconds > SOON:
            raise KeyboardInterrupt

    start(machine, A, mapping(8))
    found = run(machine, [3600, SOON], interrupt)
    assert not found.is_complete
    assert [window.idle_bytes for window in found.windows] == [8 * MIB, 8 * MIB]
    assert found.windows[0].window_seconds == SOON
    assert found.windows[1].window_seconds < 3600


def test_the_default_tariff_is_a_new_brokers():
    broker, tariff = BrokerSettings(), find_tariff(Settings(), None)
    assert (tariff.price_nanousd_per_gib_hour, tariff.commission) == (
        opening_price(parse_usd(broker.spot_feed)),
        broker.commission,
    )
    assert tariff.monthly_nanousd(10 * GIB) == 2_774_000_000


def test_a_real_sleeping_process_is_idle_at_the_brokers_price(start_market):
    market = start_market(producers=0, broker_settings={"price": "0.01", "commission": "20%"})
    shell = Shell(MEMTRADE_URL=market.url, MEMTRADE_TOKEN=market.consumer_token)
    program = [sys.executable, "-c", "held = b'x' * (128 << 20); print(flush=True); input()"]
    with subprocess.Popen(program, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as sleeper:
        sleeper.stdout.readline()
        found = shell.json("producer", "profile", "--pid", sleeper.pid, "--windows", "0.1s")
        sleeper.kill()
    [window] = found["windows"]
    assert 128 * MIB <= window["anonymous_idle_bytes"] <= 160 * MIB
    expected_nanousd = window["idle_bytes"] / GIB * 730 * 0.008 * 10**9
    assert window["earnings_nanousd_per_month"] == pytest.approx(expected_nanousd)
