"""The swap server as NBD clients see it."""

import errno
import json
import random
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest

from memtrade_protocol.units import MIB
from tests.support import raw_nbd as raw
from tests.support.commands import DEADLINE_SECONDS
from tests.support.nbd import FAST_ZERO, FUA, NO_HOLE, PAGE, error_number, libnbd, serve
from tests.support.raw_nbd import RawClient, request

SIZE = 40 * MIB
LONGEST = 32 * MIB
MAX_CLIENTS = 64


@pytest.fixture(scope="module")
def server(market):
    with serve(market, "--durability", "replicas:2", size=SIZE) as running:
        yield running


@pytest.fixture(scope="module")
def shared_disk(server):
    return server.connect()


@pytest.fixture
def disk(shared_disk):
    shared_disk.zero(SIZE)
    return shared_disk


def run_tool(*command):
    libnbd()
    return subprocess.check_output(list(map(str, command)), timeout=DEADLINE_SECONDS)


class TestNegotiation:
    def test_a_listing_describes_the_one_export(self, server):
        (export,) = json.loads(run_tool("nbdinfo", "--list", "--json", server.url))["exports"]
        expected = {
            "export-name": "",
            "export-size": SIZE,
            "is_read_only": False,
            "block_size_minimum": 1,
            "block_size_preferred": PAGE,
            "block_size_maximum": LONGEST,
        }
        for ability in ("flush", "fua", "trim", "zero", "fast_zero", "multi_conn"):
            expected[f"can_{ability}"] = True
        assert {name: export[name] for name in expected} == expected

    @pytest.mark.parametrize("handshake_flags", [0, 2], ids=["padded", "unpadded"])
    def test_old_clients_choose_the_export_by_name(self, server, disk, handshake_flags):
        data = disk.fill(1)
        old = server.connect(handshake_flags=handshake_flags)
        assert old.size == SIZE
        assert old.holds(data)

    def test_bad_options_are_refused_and_negotiation_goes_on(self, server):
        with RawClient(server.socket).greet() as client:
            assert client.option(999, b"unheard of") == raw.UNSUPPORTED
            assert client.option(raw.LIST, b"x") == raw.INVALID
            for data in (b"", bytes(5), bytes(7), b"\xff" * 6, bytes(5) + b"\1"):
                assert client.option(raw.GO, data) == raw.INVALID
            assert client.option(raw.GO, bytes(100_000)) == raw.TOO_BIG
            assert client.option(raw.INFO, b"\0\0\0\3any\0\1\0\3") == raw.ACK
            assert client.option(raw.ABORT) == raw.ACK
            assert client.is_dropped()

    def test_a_client_with_unknown_flags_is_dropped(self, server):
        with RawClient(server.socket).greet(flags=0xFF) as client:
            assert client.is_dropped()

    def test_clients_beyond_the_limit_are_dropped_until_one_leaves(self, server, disk):
        with ExitStack() as crowd:
            greetings = [
                crowd.enter_context(RawClient(server.socket)).receive(8) for _ in range(MAX_CLIENTS)
            ]
            assert set(greetings) == {b"NBDMAGIC", b""}
            assert disk.holds(bytes(PAGE))
        server.wait_for(lambda status: status["clients"] < MAX_CLIENTS)
        assert server.connect().size == SIZE


class TestRequests:
    def test_any_mix_of_requests_at_any_alignment_matches_plain_memory(self, disk):
        chance, model = random.Random(1), bytearray(32 * PAGE)
        for _ in range(400):
            unit = chance.choice([1, 512, PAGE])
            offset = chance.randrange(0, len(model), unit)
            length = min(chance.randrange(0, 5 * PAGE, unit), len(model) - offset)
            if (action := chance.random()) < 0.4:
                data = chance.choice([chance.randbytes(length), chance.randbytes(1) * length])
                disk.write(data, offset, chance.choice([0, FUA]))
                model[offset : offset + length] = data
            elif action < 0.5:
                disk.zero(length, offset, chance.choice([0, FUA, NO_HOLE, FAST_ZERO]))
                model[offset : offset + length] = bytes(length)
            else:
                assert disk.holds(model[offset : offset + length], offset)
        assert disk.holds(model)

    def test_a_trim_spares_the_pages_that_it_covers_in_part(self, disk):
        data = disk.fill(4)
        disk.trim(3 * PAGE, 1)
        disk.trim(10, 3 * PAGE + 1, FUA)
        assert disk.holds(data[:PAGE] + bytes(2 * PAGE) + data[3 * PAGE :])

    def test_the_longest_request_works_up_to_the_last_byte(self, disk):
        ends = random.Random(2).randbytes(MIB)
        data = ends + bytes(LONGEST - 2 * MIB) + ends
        for offset in (1, SIZE - LONGEST):
            disk.write(data, offset)
            assert disk.holds(data, offset)

    def test_bad_requests_fail_and_change_nothing(self, disk):
        data = disk.fill(1)
        for offset in (SIZE - 1, 2**64 - 1):
            assert error_number(disk.read, 2, offset) == errno.EINVAL
            assert error_number(disk.trim, 2, offset) == errno.EINVAL
            assert error_number(disk.write, b"no", offset) == errno.ENOSPC
            assert error_number(disk.zero, 2, offset) == errno.ENOSPC
        assert error_number(disk.read, LONGEST + 1) == errno.EINVAL
        assert error_number(disk.write, b"x" * (LONGEST + 1)) == errno.EINVAL
        assert error_number(disk.write, b"no", 0, NO_HOLE) == errno.EINVAL
        assert disk.holds(data)
        assert disk.holds(b"\0", SIZE - 1)

    def test_a_burst_is_answered_in_full_even_if_a_disconnect_ends_it(self, server, disk):
        data = disk.fill(300)
        burst = [request(raw.READ, page, page * PAGE, PAGE) for page in range(300)]
        burst += [request(raw.FLUSH, cookie) for cookie in range(300, 600)]
        burst += [request(99, 600), request(raw.WRITE, 601, 2 * MIB, data=b"a" * 2 * PAGE)]
        burst += [request(raw.WRITE_ZEROES, 602, 2 * MIB + 1, 2 * PAGE - 1)]
        burst += [request(raw.WRITE, 603, 2 * MIB + PAGE, data=b"b" * PAGE)]
        with RawClient(server.socket).go() as client:
            client.sendall(b"".join(burst) + request(raw.DISCONNECT))
            replies = client.replies({cookie: PAGE * (cookie < 300) for cookie in range(604)})
            assert client.is_dropped()
        assert [page for page in range(300) if replies[page] != data[page * PAGE :][:PAGE]] == []
        assert {cookie: it for cookie, it in replies.items() if cookie >= 300 and it} == {
            600: errno.EINVAL
        }
        assert disk.holds(b"a" + bytes(PAGE - 1) + b"b" * PAGE, 2 * MIB)

    def test_half_a_request_holds_up_nothing_and_writes_nothing(self, server, disk):
        write = request(raw.WRITE, 2, data=b"x" * PAGE)
        with RawClient(server.socket).go() as client:
            client.sendall(request(raw.READ, 1, 0, 3) + write[:10])
            assert client.replies({1: 3}) == {1: bytes(3)}
            client.sendall(write[10:-1])
            assert disk.holds(bytes(PAGE))
            client.sendall(write[-1:])
            assert client.replies({2: 0}) == {2: b""}
        assert disk.holds(b"x" * PAGE)

    def test_a_client_that_loses_step_is_dropped(self, server):
        with RawClient(server.socket).go() as client:
            client.sendall(b"this is no request, but it is as long")
            assert client.is_dropped()


class TestSeveralClients:
    def test_writers_to_parts_of_one_page_do_not_undo_each_other(self, server, disk):
        def write_own_bytes(index):
            own = server.connect()
            for offset in range(index, 400, 4):
                own.write(bytes([index + 1]), offset)

        with ThreadPoolExecutor(4) as threads:
            list(threads.map(write_own_bytes, range(4)))
        assert disk.read(400) == b"\1\2\3\4" * 100

    def test_a_client_that_reads_no_replies_holds_up_no_other(self, server, disk):
        with RawClient(server.socket).go() as idle:
            idle.sendall(request(raw.READ, 1, 0, LONGEST))
            assert idle.receive(1)
            assert disk.holds(disk.fill(4))

    def test_nbdcopy_copies_in_and_out_over_several_connections(self, server, tmp_path):
        source, copy = tmp_path / "source", tmp_path / "copy"
        source.write_bytes(random.Random(3).randbytes(2 * MIB + 7).ljust(SIZE, b"\0"))
        flags = ["--connections=4", "--threads=4", "--request-size=65536"]
        run_tool("nbdcopy", *flags, "--flush", source, server.url)
        run_tool("nbdcopy", *flags, server.url, copy)
        run_tool("cmp", source, copy)


def test_the_io_path_allocates_nothing(server, disk):
    before = server.status()
    assert disk.holds(disk.fill(300))
    disk.write(b"part of a page", 5, FUA)
    disk.trim(MIB)
    after = server.status()
    assert after["remote_reads"] > before["remote_reads"]
    assert after["io_allocations"] == 0
