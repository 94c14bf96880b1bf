"""Silo as swap, under real programs and real reclaim."""

from tests.kernel.silo_device import CGROUP, PAGES_PER_MIB, check_pages

HELD_MIB = 16
HELD_PAGES = HELD_MIB * PAGES_PER_MIB
SLOW_DISK = "/dev/vdb"


def test_freed_slots_are_dropped_and_swap_pins_the_module(any_silo):
    any_silo.load()
    any_silo.swap_on()
    program = any_silo.start_pages(f"hold {HELD_MIB}")
    any_silo.page_out()
    assert any_silo.counters()["cached_pages"] > 0.9 * HELD_PAGES
    assert "in use" in any_silo.guest.run("rmmod silo").stderr

    program.stop()
    counters = any_silo.counters()
    # The kernel frees slots in batches, so a few linger.
    assert counters["cached_pages"] < 0.1 * HELD_PAGES
    assert counters["evicted_pages"] == counters["written_through_pages"] == 0


def test_swap_on_a_file_keeps_its_header_through_cooling_and_reloading(silo):
    loop = silo.shell(
        "modprobe loop; truncate -s 64M /scratch/swap; losetup -f --show /scratch/swap"
    )
    silo.load(loop, cooling_seconds=0)
    assert silo.shell("blockdev --getsize64 /dev/silo0") == str(64 << 20)
    silo.shell(f"mkswap -q /dev/silo0; swapon --discard /dev/silo0; mkdir {CGROUP}")
    program = silo.start_pages("hold 4")
    silo.page_out()
    silo.shell("await cached_pages 0; swapoff /dev/silo0")
    check_pages(program)
    assert silo.counters()["misses"] > 3 * PAGES_PER_MIB

    silo.shell("rmmod silo")
    silo.load(loop)
    silo.shell(f"swapon /dev/silo0; swapoff /dev/silo0; rmmod silo; losetup -d {loop}")


def test_data_is_intact_under_concurrent_swapping_and_machine_wide_pressure(any_silo):
    any_silo.load(max_cached_pages=512 * PAGES_PER_MIB)
    any_silo.swap_on()
    idle = any_silo.start_pages("hold 32")
    any_silo.page_out()
    churn = any_silo.start_pages("churn 8")
    assert any_silo.counters()["evicted_pages"] == 0

    # Huge pages cannot be swapped: they leave 8 MiB above the watermarks, for a burst of 64.
    try:
        any_silo.shell("""
            sync; echo 1 >/proc/sys/vm/drop_caches
            free_kib=$(awk '/MemFree/ { print $2 }' /proc/meminfo)
            reserve_kib=$(</proc/sys/vm/min_free_kbytes)
            echo $(((free_kib - reserve_kib * 3 / 2 - 8192) / 2048)) >/proc/sys/vm/nr_hugepages""")
        burst = any_silo.start_pages("hold 64", cgroup="/sys/fs/cgroup")
        squeezed = any_silo.counters()
        any_silo.shell("""
            for round in {1..3}; do
                tell cooling_seconds 0; nap 0.3; tell cooling_seconds 9; tell prefetch 2048
                nap 0.3
            done""")
        for program in (churn, burst, idle):
            check_pages(program)
    finally:
        any_silo.shell("echo 0 >/proc/sys/vm/nr_hugepages")

    counters = any_silo.counters()
    print(f"\nunder pressure: {squeezed}\nat the end: {counters}")
    # Nothing had cooled and the cap was far off, so only the shortage can have moved these.
    assert squeezed["evicted_pages"] > 0
    assert squeezed["written_through_pages"] > 0
    assert min(counters["hits"], counters["misses"], counters["prefetched_pages"]) > 0
    assert counters["backing_errors"] == 0


def recover(silo, name, device, before_burst=":", at_burst=":"):
    """Pages a program out, has it touch everything, and returns the disk reads that took."""
    count_reads = "read -r reads _ </sys/block/vdb/stat; echo $reads"
    if device != SLOW_DISK:
        silo.load(SLOW_DISK)
    silo.swap_on(device)
    program = silo.start_pages(f"hold {HELD_MIB}")
    silo.page_out()
    before = silo.shell(f"{before_burst}; {count_reads}; {at_burst}; kill -USR1 {program.pid}")
    program.wait_for_output("intact")
    reads = int(silo.shell(count_reads)) - int(before)
    print(f"\n{name}: {reads} disk reads, {program.stdout.split()[-1]} s")
    silo.clean_up()
    return reads


def test_silo_and_prefetch_each_save_reads_from_a_slow_disk(silo):
    cool = "tell cooling_seconds 0; await cached_pages 0; tell cooling_seconds 600"
    plain = recover(silo, "plain swap", SLOW_DISK)
    early = recover(silo, "Silo, before cooling", "/dev/silo0")
    cooled = recover(silo, "Silo, cooled", "/dev/silo0", cool)
    prefetched = recover(silo, "Silo, prefetch", "/dev/silo0", cool, f"tell prefetch {HELD_PAGES}")
    assert early == 0 < plain
    assert prefetched < min(plain, cooled) / 2
