"""Each program runs in a process of its own, so that the test runner is never forked."""

import textwrap

import pytest

from tests.support.consumer import run_program

PARENT = """
import multiprocessing, threading, time, warnings
warnings.filterwarnings("ignore", ".*multi-threaded.*")
market = memtrade.Client()
cache = market.cache("64MiB", timeout="30s")
cache.set("key", b"parent")

def say(*what):
    os.write(1, json.dumps(what).encode() + b"\\n")

def in_child(work):
    if not (pid := os.fork()):
        work()
        sys.exit()
    assert os.waitpid(pid, 0)[1] == 0
"""
PARENT_IS_UNHARMED = """
assert cache.sync() and cache.get("key") == b"parent"
assert cache.set("after", b"fork") and cache.sync() and cache.get("after") == b"fork"
assert [lease.id for lease in market.leases("active")] == [cache.lease_id]
assert cache.stats().lost_slabs == 0
"""


@pytest.fixture
def run(market):
    """The program must leave the parent working, with its lease the only one still active."""
    return lambda source: run_program(market, PARENT + textwrap.dedent(source) + PARENT_IS_UNHARMED)


def test_a_child_gets_an_empty_cache_of_its_own_and_releases_it_at_exit(run):
    said = run("""
        parent_lease = cache.lease_id
        def child():
            say(cache.get("key") is None, cache.lease_id != parent_lease)
            say(cache.set("key", b"child"), cache.sync(), cache.get("key") == b"child")
            say(len(market.leases("active")))
        in_child(child)
    """)
    assert said == [[True, True], [True, True, True], [2]]


def test_a_child_that_only_closes_or_exits_takes_and_releases_nothing(run):
    said = run("""
        def close_then_use():
            market.close()
            try:
                cache.get("key")
            except memtrade.CacheClosed:
                say("closed")
        before = len(market.leases())
        in_child(close_then_use)
        in_child(lambda: None)
        say(len(market.leases()) - before)
    """)
    assert said == [["closed"], [0]]


def test_threads_of_a_child_share_one_new_cache_although_the_parent_was_busy(run):
    said = run("""
        done = threading.Event()
        def keep_busy():
            while not done.is_set():
                cache.set("busy", bytes(10_000)), cache.get("key")
        def child():
            threads = [threading.Thread(target=cache.set, args=[str(n), b""]) for n in range(8)]
            [thread.start() for thread in threads]
            [thread.join() for thread in threads]
            say(len(cache), len(market.leases("active")))
        threading.Thread(target=keep_busy).start()
        for _ in range(3):
            in_child(child)
        done.set()
    """)
    assert said == [[8, 2]] * 3


def test_a_child_that_can_get_no_lease_misses(run):
    said = run("""
        def child():
            say(cache.get("key"), cache.get_many(iter("ab")), cache.set("a", b""), list(cache))
            try:
                cache.stats()
            except memtrade.NoCapacity:
                say("no capacity")
        with market.cache("2GiB", min_size="64MiB"):
            in_child(child)
    """)
    assert said == [[None, [None, None], False, []], ["no capacity"]]


def test_a_child_misses_while_the_broker_hangs_and_recovers_afterwards(run):
    said = run("""
        import socket
        from memtrade import _handle
        def child():
            # A broker that takes the connection and says nothing.
            handle, hung = cache._handle, socket.create_server(("127.0.0.1", 0))
            import dataclasses
            access, url = handle._access, "http://127.0.0.1:%d" % hung.getsockname()[1]
            handle._access = dataclasses.replace(access, url=url)
            _handle.REOPEN_PAUSE_SECONDS = 0
            say(cache.get("key", timeout=0.1), cache.set("key", b"", timeout=0.1))
            say(cache.get_many(["key"], timeout=0.1), cache.set_many({"key": b""}, timeout=0.1))
            say(cache.sync(timeout=0.1), handle._opener.is_alive())
            handle._access = access
            hung.close()
            handle._opener.join()
            say(cache.set("key", b"child"))
        in_child(child)
    """)
    assert said == [[None, False], [[None], 0], [False, True], [True]]


def test_a_child_waits_beyond_the_default_deadline_for_its_first_cache(run):
    said = run("""
        from memtrade import _handle
        _handle.OPEN_PATIENCE_SECONDS = 60
        def child():
            open_now = hasty._handle._open
            hasty._handle._open = lambda: (time.sleep(1.5), open_now())
            say(hasty.set("key", b"child"))
        with market.cache("64MiB", timeout="1s") as hasty:
            in_child(child)
    """)
    assert said == [[True]]


def test_a_child_that_exits_while_its_cache_opens_releases_the_lease(run):
    said = run("""
        before = len(market.leases())
        in_child(lambda: cache.get("key", timeout=0.001))
        say(len(market.leases()) - before)
    """)
    assert said == [[1]]


@pytest.mark.parametrize("ending", ["pool.close(); pool.join()", "pool.terminate()"])
def test_pool_workers_release_their_caches(run, ending):
    said = run(f"""
        def work(number):
            cache.set("key", b"%d" % number)
            return int(cache.get("key"))
        pool = multiprocessing.get_context("fork").Pool(2)
        say(*pool.map(work, range(6)))
        {ending}
    """)
    assert said == [[0, 1, 2, 3, 4, 5]]


def test_a_worker_inside_a_native_call_can_still_be_terminated(run):
    said = run("""
        import hashlib
        context = multiprocessing.get_context("fork")
        ready = context.Event()
        def work():
            cache.set("key", b"child")
            ready.set()
            hashlib.pbkdf2_hmac("sha512", b"", b"", 2**31 - 1)
        worker = context.Process(target=work, daemon=True)
        worker.start()
        ready.wait()
        time.sleep(0.1)
        worker.terminate()
        worker.join(60)
        say(worker.is_alive())
        worker.kill()
    """)
    assert said == [[False]]


def test_coroutines_work_in_a_child(run):
    said = run("""
        import asyncio
        @cache.memoize()
        async def process_id():
            return os.getpid()
        check = lambda: say(asyncio.run(process_id()) == os.getpid())
        check(), in_child(check), check()
    """)
    assert said == [[True]] * 3


def test_no_key_and_nonce_are_used_twice_across_forks(run, tmp_path):
    """Everyone seals the same 16 bytes, so a repeated pair would show as a repeated block."""
    keys = run(f"""
        from pathlib import Path
        from memtrade import _core
        def seal(cache):
            cache.set_many((str(n), bytes(16)) for n in range(10_000))
            assert cache.sync()
            (grant,) = market.lease(cache.lease_id).grants
            place = grant.address, grant.id, grant.secret, grant.slab_ids[0]
            Path({str(tmp_path)!r}, str(os.getpid())).write_bytes(
                _core.read_slab(*place, 0, 32 * 10_000)
            )
            say(cache.export_key().hex())
        for _ in range(8):
            in_child(lambda: seal(cache))
        seal(cache)
    """)
    stored = b"".join(path.read_bytes() for path in tmp_path.iterdir())
    assert len({key for (key,) in keys}) == 9
    assert len({stored[start : start + 16] for start in range(0, len(stored), 32)}) == 90_000
