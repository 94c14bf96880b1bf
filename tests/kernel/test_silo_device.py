"""Silo as a block device, where a test chooses each page and its timing."""

import pytest

from tests.kernel.guest import KERNELS, build_silo
from tests.kernel.silo_device import MAPPED_DISK, SYSFS, check_pages

# A disk that completes nothing until it is suspended, so that races do not depend on timing.
STUCK = "delay /dev/vda 0 3600000"
IN_FLIGHT = """
dm() { dmsetup --noudevsync --nolockfs $1 under-silo; }
release() { dm suspend; dm resume; }
in_flight() { read -r _ _ _ reads writes _ < <(dm status); ((reads + writes == $1)); }
await_in_flight() { until in_flight $1; do nap 0.1; done; }
"""


@pytest.mark.parametrize("kernel", KERNELS)
def test_builds_without_warnings(lab, kernel):
    module, diagnostics = build_silo(kernel, lab.builds)
    assert f"vermagic={kernel}.".encode() in module.read_bytes()
    assert "warning" not in diagnostics.lower()


def test_a_bad_backing_device_is_refused_with_a_reason(any_guest):
    load = f"insmod {any_guest.silo_module}"
    log = any_guest.output(f"""
        for setting in "" backing=/dev/absent backing=/etc/passwd; do
            if {load} $setting; then exit 1; fi
        done
        mkswap -q /dev/vda; swapon /dev/vda
        if {load} backing=/dev/vda; then exit 1; fi
        swapoff /dev/vda; dmesg""")
    assert "load with backing=DEVICE" in log
    assert log.count("name a writable block device not in use") == 3


def test_pages_are_served_from_memory_until_they_have_cooled(silo):
    silo.load()
    silo.shell("put old 512; holds old 512; nap 2")
    held = silo.counters()
    assert (held["cached_pages"], held["hits"], held["misses"]) == (512, 512, 0)

    silo.shell("tell cooling_seconds 1; await cached_pages 0; holds old 512")
    cooled = silo.counters()
    assert (cooled["evicted_pages"], cooled["hits"], cooled["misses"]) == (512, 512, 512)


def test_a_read_starts_the_cooling_period_again(silo):
    silo.load()
    first_to_go = silo.shell(f"""
        put old 16; nap 6; holds old 4
        tell cooling_seconds 5; await evicted_pages '[1-9]*'; echo $(<{SYSFS}/evicted_pages)""")
    assert first_to_go == "12"


def test_writes_beyond_the_cap_go_through(silo):
    silo.load(max_cached_pages=100)
    silo.shell("put old 512; holds old 512")
    counters = silo.counters()
    assert (counters["cached_pages"], counters["written_through_pages"]) == (100, 412)

    silo.shell("tell max_cached_pages 10; await cached_pages 10; holds old 512")
    assert silo.counters()["evicted_pages"] == 90


def test_prefetch_takes_the_most_recently_evicted_pages(silo):
    silo.load(cooling_seconds=0)
    silo.shell("""
        put old 512; await cached_pages 0; put new 64; await cached_pages 0
        tell cooling_seconds 600; tell prefetch 64; await prefetched_pages 64; holds new 64""")
    counters = silo.counters()
    assert (counters["cached_pages"], counters["hits"], counters["misses"]) == (64, 64, 0)

    silo.shell("tell max_cached_pages 100; tell prefetch 99999999999; await cached_pages 100")
    assert silo.counters()["prefetched_pages"] == 100


def test_a_prefetch_ends_when_the_shrinker_drops_a_prefetched_page(silo):
    silo.map_disk("linear /dev/vda 0")
    silo.load(MAPPED_DISK, cooling_seconds=0)
    silo.shell("""
        dd if=/dev/zero of=/dev/silo0 bs=1M count=16 oflag=direct status=none
        await cached_pages 0; tell cooling_seconds 600; tell prefetch 1; await cached_pages 1""")
    silo.map_disk(STUCK)
    # A prefetch waits once it has 32 requests in flight, each of up to 32 pages.
    silo.shell(f"""{IN_FLIGHT}
        tell prefetch 4096; await_in_flight 32
        until (($(<{SYSFS}/cached_pages) == 0)); do echo 2 >/proc/sys/vm/drop_caches; done""")
    silo.map_disk("linear /dev/vda 0")
    silo.shell("await cached_pages '[1-9]*'; nap 2")
    assert silo.counters()["prefetched_pages"] <= 1 + 32 * 32


def test_a_setting_that_is_not_a_count_is_refused(silo):
    silo.load(cooling_seconds=7, max_cached_pages=9)
    accepted = silo.shell("""
        for name in cooling_seconds max_cached_pages prefetch; do
            for value in -1 5m 1.5 99999999999999999999999; do
                if tell $name $value; then echo $name $value; fi
            done
        done""")
    counters = silo.counters()
    assert (accepted, counters["cooling_seconds"], counters["max_cached_pages"]) == ("", 7, 9)


def test_discard_drops_pages_and_flush_and_unloading_save_them(any_silo):
    any_silo.load()
    any_silo.shell("put old 512; blkdiscard -f -o 1M /dev/silo0")
    assert any_silo.counters()["cached_pages"] == 256

    any_silo.shell("sync /dev/silo0; holds old 256 /dev/vda")
    assert any_silo.counters()["cached_pages"] == 256
    any_silo.shell("put new 512; rmmod silo; holds new 512 /dev/vda")


def test_a_backing_error_loses_no_held_page(any_silo):
    any_silo.guest.expect_in_log("I/O error")
    any_silo.map_disk("error")
    any_silo.load(MAPPED_DISK, cooling_seconds=0)
    any_silo.shell("put old 512; await backing_errors '[1-9]*'; holds old 512")
    assert any_silo.guest.run("sync /dev/silo0").returncode != 0
    counters = any_silo.counters()
    assert (counters["cached_pages"], counters["evicted_pages"]) == (512, 0)

    any_silo.map_disk("linear /dev/vda 0")
    any_silo.shell("await cached_pages 0; holds old 512")


def test_errors_on_pages_that_are_not_held_reach_the_caller(silo):
    silo.map_disk("error")
    silo.load(MAPPED_DISK, max_cached_pages=0)
    for transfer in ("of=/dev/silo0 if=/dev/zero oflag", "if=/dev/silo0 of=/dev/null iflag"):
        assert "Input/output error" in silo.guest.run(f"dd bs=4k count=1 {transfer}=direct").stderr
    assert silo.counters()["backing_errors"] == 2


def test_a_rewrite_wins_over_a_writeback_or_prefetch_in_flight(silo):
    silo.map_disk(STUCK)
    silo.load(MAPPED_DISK, cooling_seconds=0)
    silo.shell(f"""{IN_FLIGHT}
        put old 1; await_in_flight 1; holds old 1; put new 1; nap 2; in_flight 1
        tell cooling_seconds 600; release; holds new 1
        tell cooling_seconds 0; await_in_flight 1; release; await cached_pages 0
        holds new 1 /dev/vda
        tell cooling_seconds 600; tell prefetch 1; await_in_flight 1; put old 1; release
        holds old 1""")
    counters = silo.counters()
    assert (counters["hits"], counters["evicted_pages"], counters["prefetched_pages"]) == (3, 1, 0)
    silo.map_disk("linear /dev/vda 0")


def test_two_writes_of_one_page_are_never_in_flight_together(silo):
    silo.map_disk(STUCK)
    silo.load(MAPPED_DISK, max_cached_pages=0)
    silo.shell(f"""{IN_FLIGHT}
        put old 1 & await_in_flight 1; put new 1 & nap 3; in_flight 1
        release; await written_through_pages '[12]'""")
    silo.map_disk("linear /dev/vda 0")
    silo.shell("await written_through_pages 2; holds new 1 /dev/vda")


def test_concurrent_transfers_stay_intact_while_pages_move(any_silo):
    any_silo.load(cooling_seconds=0)
    churn = any_silo.start_pages("churn 16 /dev/silo0", cgroup="/sys/fs/cgroup")
    any_silo.shell("""
        for round in {1..12}; do
            tell max_cached_pages 256; tell cooling_seconds 0; nap 0.2
            tell max_cached_pages 4096; tell cooling_seconds 9; tell prefetch 4096; nap 0.2
        done""")
    assert check_pages(churn) > 4096
    counters = any_silo.counters()
    assert counters.pop("backing_errors") == 0
    del counters["cached_pages"]
    assert all(counters.values()), counters
