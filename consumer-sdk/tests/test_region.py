"""Far regions on a real market. What ends in a signal runs in a process of its own."""

import asyncio
import ctypes
import gc
import os
import pickle
import platform
import signal
import subprocess
import sys
import textwrap
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import memtrade
from tests.support.consumer import WAIT_SECONDS, run_program
from tests.support.regions import PAGE, WORDS_PER_PAGE, fill, open_region, resident_pages, words

MIN_LOCAL_PAGES = 64
PRELUDE = """
import ctypes, errno, os, signal, threading, memtrade, resource
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
market = memtrade.Client()

def open_full(**options):
    region = market.region("1MiB", local="256KiB", spill="none", timeout="30s", **options)
    region.buffer[:] = plain = os.urandom(2**20)
    return region, plain
"""


@pytest.fixture(scope="module")
def market(start_module_market):
    return start_module_market(producers=3)


def run_to_its_end(market, source):
    return subprocess.run(
        [sys.executable, "-u", "-c", PRELUDE + textwrap.dedent(source)],
        cwd=Path(__file__).parents[2],
        env=os.environ | {"MEMTRADE_URL": market.url, "MEMTRADE_TOKEN": market.consumer_token},
        capture_output=True,
        text=True,
        timeout=2 * WAIT_SECONDS,
    )


def search_breadth_first(edges, depths):
    depths[:] = -1
    frontier, depth = np.array([0]), 0
    while len(frontier):
        depths[frontier] = depth
        reached = np.unique(edges[frontier])
        frontier, depth = reached[depths[reached] < 0], depth + 1


def test_a_sort_and_a_graph_search_at_a_quarter_local_match_plain_memory(client):
    region = open_region(client, 256, 64)
    plain = fill(region)
    words(region).sort()
    assert np.array_equal(words(region), np.sort(plain))
    reads_to_sort = region.stats().remote_reads
    assert reads_to_sort > 0

    cells = np.frombuffer(region.buffer, np.int64)
    nodes = len(cells) // 8
    depths, edges = cells[:nodes], cells[nodes:].reshape(nodes, 7)
    edges[:] = plain_edges = np.random.default_rng(1).integers(nodes, size=(nodes, 7))
    plain_depths = np.empty(nodes, np.int64)
    search_breadth_first(edges, depths)
    search_breadth_first(plain_edges, plain_depths)
    assert np.array_equal(depths, plain_depths)
    assert depths.max() > 4
    assert region.stats().remote_reads > reads_to_sort


def test_first_touches_read_nothing_and_clean_pages_are_not_written_again(client):
    region = open_region(client, 512, 128)
    assert not words(region).any()
    stats = region.stats()
    assert (stats.page_reads, stats.page_writes, stats.stored_pages) == (0, 0, 0)
    assert stats.first_touches > 0
    assert stats.evicted_pages >= 512 - 128

    plain = fill(region)
    region.sync()
    written = region.stats().page_writes
    assert region.stats().remote_pages == 512
    assert np.array_equal(words(region), plain)
    region.sync()
    assert region.stats().page_writes == written

    words(region)[-1] = plain[-1] = 7
    assert np.array_equal(words(region), plain)
    assert region.stats().page_writes == written + 1


def test_the_cap_holds_while_it_is_lowered_and_raised(client):
    region = open_region(client, 1024, 1024)
    plain, array = fill(region), words(region)
    assert resident_pages(array) == 1024
    mapping = Path("/proc/self/smaps").read_text().partition(f"\n{array.ctypes.data:x}-")[2]
    assert "nh" in mapping.partition("VmFlags:")[2].splitlines()[0].split()
    for cap in (256, MIN_LOCAL_PAGES, 600):
        region.set_local(cap * PAGE)
        for start in range(0, len(plain), 32 * WORDS_PER_PAGE):
            assert resident_pages(array) <= cap
            part = slice(start, start + 32 * WORDS_PER_PAGE)
            assert np.array_equal(array[part], plain[part])
        stats = region.stats()
        assert cap * PAGE / 2 < stats.resident_bytes <= stats.local_bytes == cap * PAGE
    assert resident_pages(array) > 256


def test_no_write_is_lost_to_eviction_sync_or_a_change_of_cap(client):
    """Every thread adds to its own words of every page, with the GIL released."""
    threads, rounds = 4, 4
    region = open_region(client, 256, MIN_LOCAL_PAGES)
    lanes = words(region).reshape(256, threads, -1)

    def add(lane):
        for _ in range(rounds):
            lanes[:: 1 if lane % 2 else -1, lane] += np.uint64(lane + 1)

    with ThreadPoolExecutor(threads) as pool:
        adding = [pool.submit(add, lane) for lane in range(threads)]
        while not all(each.done() for each in adding):
            region.set_local(128 * PAGE)
            region.sync()
            region.set_local(MIN_LOCAL_PAGES * PAGE)
    for lane, each in enumerate(adding):
        each.result()
        assert (lanes[:, lane] == rounds * (lane + 1)).all()


def test_more_threads_than_resident_pages_all_copy_across_page_boundaries(client):
    threads = MIN_LOCAL_PAGES + 16
    region = open_region(client, 4 * threads, MIN_LOCAL_PAGES)
    plain, start = fill(region).view(np.uint8), words(region).ctypes.data

    def copy(thread):
        source, target = (4 * thread + 1) * PAGE - 4, (4 * thread + 3) * PAGE - 4
        plain[target : target + 8] = plain[source : source + 8]
        ctypes.memmove(start + target, start + source, 8)

    with ThreadPoolExecutor(threads) as pool:
        list(pool.map(copy, range(threads)))
    assert region.buffer == plain.data


def test_system_calls_read_into_and_write_from_pages_that_are_away(client, tmp_path):
    region = open_region(client, 256, MIN_LOCAL_PAGES)
    fill(region)
    (tmp_path / "in").write_bytes(content := os.urandom(256 * PAGE))
    with (tmp_path / "in").open("rb") as file:
        assert file.readinto(region.buffer) == len(content)
    (tmp_path / "out").write_bytes(region.buffer)
    assert (tmp_path / "out").read_bytes() == content


def test_discard_zeros_exactly_its_bytes_and_frees_whole_pages(client):
    size = 256 * PAGE - 100
    region = client.region(size, spill="none", timeout="30s")
    region.buffer[:] = plain = bytearray(os.urandom(size))
    for offset, length in [(5, 10), (PAGE - 1, 2), (3 * PAGE, 0), (9 * PAGE + 1, 101 * PAGE)]:
        region.discard(offset, length)
        plain[offset : offset + length] = bytes(length)
    region.discard(size - 1)
    region.discard(size)
    plain[-1] = 0
    assert bytes(region.buffer) == plain
    region.sync()
    assert region.stats().stored_pages == 156
    for offset, length in [(-1, 1), (0, size + 1), (10, -1), (size + 1, None)]:
        with pytest.raises(memtrade.InvalidInput, match="not in a region"):
            region.discard(offset, length)
    region.discard()
    assert (region.stats().stored_pages, region.stats().resident_bytes) == (0, 0)
    assert bytes(region.buffer) == bytes(size)


def test_prefetch_covers_runs_and_strides_and_leaves_random_access_alone(client):
    pages = 2560
    region = open_region(client, pages, MIN_LOCAL_PAGES)
    plain, array = fill(region), words(region)
    region.sync()

    def visit(order):
        """The pages prefetched, and the hits on them, for each page read."""
        before = region.stats()
        assert all(array[page * WORDS_PER_PAGE] == plain[page * WORDS_PER_PAGE] for page in order)
        after = region.stats()
        reads = after.page_reads - before.page_reads
        prefetched = after.prefetched_pages - before.prefetched_pages
        return prefetched / reads, (after.prefetch_hits - before.prefetch_hits) / reads

    assert visit(np.random.default_rng(2).permutation(pages)[:300])[0] < 0.02
    assert visit(range(1000))[1] >= 0.85
    assert visit([page for first in (0, 5) for page in range(first, pages, 10)])[1] >= 0.85


@pytest.mark.parametrize(
    ("size", "options", "complaint"),
    [
        (0, {}, "size is 0"),
        ("2TiB", {}, "size is '2TiB'"),
        ("1MiB", {"local": "4KiB"}, "local is '4KiB'"),
        ("1MiB", {"durability": "raid5"}, "not a durability"),
        ("1MiB", {"durability": "disk"}, "needs a place"),
        ("1MiB", {"compress": "no"}, "True or False"),
        ("1MiB", {"spill": ""}, "or a path"),
        ("1MiB", {"patience": 0}, "above zero"),
    ],
)
def test_a_bad_option_is_named_and_takes_no_lease(client, size, options, complaint):
    before = len(client.leases())
    with pytest.raises(memtrade.InvalidInput, match=complaint):
        client.region(size, **options)
    assert len(client.leases()) == before


def test_a_durability_that_the_market_cannot_place_is_refused(client):
    with pytest.raises(memtrade.NoCapacity):
        client.region("1MiB", durability="ec:4+2", spill="none")


def test_a_region_lasts_as_long_as_its_arrays_or_until_it_is_closed(client):
    region = open_region(client, 256, MIN_LOCAL_PAGES)
    plain, array, lease_id = fill(region), words(region), region.lease_id
    with pytest.raises(TypeError, match="cannot be copied"):
        pickle.dumps(region)
    del region
    gc.collect()
    assert np.array_equal(array, plain)
    del array
    assert client.lease(lease_id).state == "ended"

    region = open_region(client, 256, MIN_LOCAL_PAGES)
    view = region.buffer
    client.close()
    with pytest.raises(ValueError, match="released"):
        view[0]
    for use in (region.stats, region.sync, region.discard, lambda: region.buffer):
        with pytest.raises(memtrade.RegionClosed):
            use()


def test_the_async_client_opens_regions(market, client):
    async def use():
        async with (
            memtrade.AsyncClient(market.url, market.consumer_token) as opened,
            open_region(opened, 256, 128) as region,
        ):
            plain = fill(region)
            await region.set_local("256KiB")
            await region.discard(0, PAGE)
            await region.sync()
            assert np.array_equal(words(region)[WORDS_PER_PAGE:], plain[WORDS_PER_PAGE:])
            return await region.stats()

    stats = asyncio.run(use())
    assert (stats.local_bytes, stats.stored_pages) == (256 * 1024, 255)
    assert client.lease(stats.lease_id).state == "ended"


def test_children_get_no_region_and_an_exit_in_mid_use_is_clean(market, client):
    finished = run_to_its_end(
        market,
        """
        import atexit, mmap, warnings
        warnings.filterwarnings("ignore", ".*multi-threaded.*")
        atexit.register(lambda: print(bytes(view) == plain))
        region, plain = open_full()
        view = region.buffer
        print(region.lease_id)

        def in_child(work):
            if not (pid := os.fork()):
                work()
                os._exit(0)
            print(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))

        def call_then_close():
            for call in (region.stats, region.sync, lambda: region.buffer):
                try:
                    call()
                except memtrade.RegionClosed as error:
                    print("forked" in str(error))
            region.close()

        def allocate_then_touch():
            others = [mmap.mmap(-1, 2**20) for _ in range(64)]
            print(view[0])

        in_child(call_then_close)
        in_child(allocate_then_touch)

        def read_for_ever(start, copy):
            while True:
                ctypes.memmove(copy, start, len(copy))
        arguments = (ctypes.c_char * 2**20).from_buffer(view), ctypes.create_string_buffer(2**20)
        threading.Thread(target=read_for_ever, args=arguments, daemon=True).start()
        """,
    )
    assert (finished.returncode, finished.stderr) == (0, "")
    lease_id, *said = finished.stdout.split()
    assert said == ["True", "True", "True", "0", str(-signal.SIGSEGV), "True"]
    assert client.lease(lease_id).state == "ended"


def test_an_array_that_outlives_close_is_a_sigbus_and_never_other_memory(market):
    finished = run_to_its_end(
        market,
        """
        import gc, mmap, numpy
        region, _ = open_full()
        with region:
            array = numpy.ndarray(2**20, numpy.uint8, region.buffer)
        print(market.lease(region.lease_id).state)
        del region
        gc.collect()
        others = [mmap.mmap(-1, 2**20) for _ in range(64)]
        print(array[-1])
        """,
    )
    assert (finished.returncode, finished.stdout) == (-signal.SIGBUS, "ended\n"), finished.stderr


def test_without_permission_the_error_gives_the_remedy_and_no_lease_is_taken(market):
    """The program denies itself both ways in with a seccomp filter, as a container might."""
    userfaultfd, ioctl = {"x86_64": (323, 16), "aarch64": (282, 29)}[platform.machine()]
    ((message, new_leases),) = run_program(
        market,
        f"""
        import ctypes, errno, struct
        LOAD, IF_EQUAL, RETURN, NEW_BY_DEVICE = 0x20, 0x15, 0x06, 0xAA00
        rules = [
            (LOAD, 0, 0, 0), (IF_EQUAL, 3, 0, {userfaultfd}), (IF_EQUAL, 0, 3, {ioctl}),
            (LOAD, 0, 0, 24), (IF_EQUAL, 0, 1, NEW_BY_DEVICE),
            (RETURN, 0, 0, 0x50000 | errno.EPERM), (RETURN, 0, 0, 0x7FFF0000),
        ]
        code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *it) for it in rules))
        program = struct.pack("HP", len(rules), ctypes.addressof(code))
        NO_NEW_PRIVILEGES, SET_SECCOMP, FILTER = 38, 22, 2
        prctl, number = ctypes.CDLL(None).prctl, ctypes.c_ulong
        assert prctl(NO_NEW_PRIVILEGES, *map(number, (1, 0, 0, 0))) == 0
        assert prctl(SET_SECCOMP, number(FILTER), program) == 0

        market = memtrade.Client()
        before = len(market.leases())
        try:
            market.region("1MiB", spill="none")
        except memtrade.RegionUnavailable as error:
            print(json.dumps([str(error), len(market.leases()) - before]))
        """,
    )
    assert "vm.unprivileged_userfaultfd=1" in message
    assert "/dev/userfaultfd" in message
    assert new_leases == 0


def test_a_killed_producer_costs_a_coded_region_nothing_and_a_lone_copy_a_sigbus(market, client):
    """The program kills whichever producer has its only copy. The coded region is on all three."""
    coded = open_region(client, 256, MIN_LOCAL_PAGES, timeout="2s")
    plain = fill(coded)
    coded.sync()
    pids = {producer.id: producer.pid for producer in market.producers}
    finished = run_to_its_end(
        market,
        f"""
        from memtrade_protocol.client import BrokerClient
        from tests.support.consumer import wait_until
        region, _ = open_full(durability="replicas:1", prefetch=False)
        region.sync()
        region.discard(0, 4096)
        region.buffer[0] = 7
        lost = 2**19  # The middle, which has left memory whichever way the copy ran.
        (producer,) = region.stats().producers
        os.kill({pids}[producer.producer_id], signal.SIGKILL)
        BrokerClient().release_lease(region.lease_id)  # Sooner than the broker would give up on it.
        wait_until(lambda: region.stats().lost_pages)
        try:
            os.write(os.pipe()[1], region.buffer[lost : lost + 1])
        except OSError as error:
            print(errno.errorcode[error.errno], region.stats().failed_faults)
        region.discard(lost, 4096)
        print(region.buffer[0], region.buffer[lost])
        print(region.buffer[lost + 4096])
        """,
    )
    assert finished.returncode == -signal.SIGBUS, finished.stderr
    assert finished.stdout.split() == ["EFAULT", "1", "7", "0"]
    assert "SIGBUS at page" in finished.stderr
    assert np.array_equal(words(coded), plain)
    plain = fill(coded, seed=1)
    assert np.array_equal(words(coded), plain)
