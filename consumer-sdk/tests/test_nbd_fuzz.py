"""The swap server against damaged negotiations and requests, checked by a model of the protocol."""

import errno
import io
import random
import struct
from collections import Counter

import pytest

from memtrade_protocol.units import KIB, MIB
from tests.support import raw_nbd as raw
from tests.support.fake_machine import process_bytes
from tests.support.mutation import SEEDS, converse, damage, pack_with_a_wrong_field
from tests.support.nbd import FAST_ZERO, FUA, NO_HOLE, PAGE, serve
from tests.support.raw_nbd import RawClient

SIZE = MIB
MAX_OPTION_BYTES, MAX_PAYLOAD_BYTES = 8 * KIB, 32 * MIB
REQUEST, REQUEST_MAGIC = ">IHHQQI", 0x25609513
OPTION, OPTION_MAGIC = ">QII", int.from_bytes(b"IHAVEOPT")
COMMANDS = [raw.READ, raw.WRITE, raw.FLUSH, raw.TRIM, raw.WRITE_ZEROES]


@pytest.fixture(scope="module")
def server(market):
    with serve(market, "--durability", "replicas:1", size=SIZE) as running:
        yield running


@pytest.fixture(scope="module")
def witness(server):
    return server.connect()


def spoiled(chance, layout, fields, data, limits):
    if chance.random() < 0.25:
        return pack_with_a_wrong_field(chance, layout, fields, limits) + data
    message = struct.pack(layout, *fields) + data
    return damage(chance, message) if chance.random() < 0.1 else message


def random_option(chance):
    option = chance.choice([raw.LIST, raw.INFO, raw.INFO, raw.INFO, raw.GO, 5, 8, 10])
    name, questions = b"n" * chance.choice([0, 3, 4096, 9000]), chance.randrange(3)
    data = spoiled(chance, ">I", [len(name)], name, [])
    data += spoiled(chance, ">H", [questions], b"\0\3" * questions, [])
    data = b"" if option == raw.LIST else data
    return spoiled(chance, OPTION, [OPTION_MAGIC, option, len(data)], data, [MAX_OPTION_BYTES])


def owed_to_options(sent):
    """Each option's final reply, and whether the negotiation ends in transmission."""
    stream, owed = io.BytesIO(sent), []
    while len(header := stream.read(16)) == 16:
        magic, option, length = struct.unpack(OPTION, header)
        data = stream.read(length)
        # What is too long to keep is refused whether or not all of it comes.
        if magic != OPTION_MAGIC or len(data) < length <= MAX_OPTION_BYTES:
            break
        if option == raw.EXPORT_NAME:
            return owed, length <= MAX_OPTION_BYTES
        questions = data[4 + int.from_bytes(data[:4]) :]
        is_sound = len(questions) == 2 + 2 * int.from_bytes(questions[:2])
        reply = raw.ACK if option == raw.ABORT else raw.UNSUPPORTED
        if option == raw.LIST:
            reply = raw.INVALID if length else raw.ACK
        elif option in (raw.INFO, raw.GO):
            reply = raw.ACK if is_sound else raw.INVALID
            reply = raw.TOO_BIG if length > MAX_OPTION_BYTES else reply
        owed.append((option, reply))
        if reply == raw.ACK and option in (raw.ABORT, raw.GO):
            return owed, option == raw.GO
    return owed, False


def final_replies(stream, count):
    found = []
    while len(found) < count and (header := stream.read(20)):
        magic, option, reply, length = struct.unpack(">QIII", header)
        assert (magic, len(stream.read(length))) == (0x3E889045565A9, length)
        if reply == raw.ACK or reply >= 2**31:
            found.append((option, reply))
    return found


@pytest.mark.parametrize("seed", SEEDS)
def test_damaged_options_get_the_replies_that_the_protocol_names(server, seed):
    chance, seen = random.Random(seed), set()
    for _ in range(300):
        sent = b"".join(random_option(chance) for _ in range(chance.randrange(1, 5)))
        owed, is_transmitting = owed_to_options(sent)
        with RawClient(server.socket) as client:
            received = io.BytesIO(converse(chance, client.greet(), sent))
        assert final_replies(received, len(owed)) == owed, sent
        assert is_transmitting or received.read() == b"", sent
        seen |= {reply for _, reply in owed}
    assert seen == {raw.ACK, raw.UNSUPPORTED, raw.INVALID, raw.TOO_BIG}
    assert process_bytes(server.process.pid, "RssAnon") < 64 * MIB


def random_request(chance):
    command = chance.choice([*COMMANDS, raw.WRITE, raw.READ])
    step = chance.choice([1, PAGE])
    offset = chance.choice([0, SIZE - 3 * PAGE]) + chance.randrange(0, 3 * PAGE, step)
    length = chance.randrange(0, 2 * PAGE + 1, step)
    offset, length = (0, 0) if command == raw.FLUSH else (offset, length)
    fields = [REQUEST_MAGIC, chance.choice([0, 0, FUA]), command, chance.getrandbits(64)]
    data = chance.randbytes(length) if command == raw.WRITE else b""
    return spoiled(chance, REQUEST, [*fields, offset, length], data, [SIZE, MAX_PAYLOAD_BYTES])


def error_for(flags, command, offset, length):
    known_flags = FUA | NO_HOLE | FAST_ZERO if command == raw.WRITE_ZEROES else FUA
    is_too_long = command in (raw.READ, raw.WRITE) and length > MAX_PAYLOAD_BYTES
    if flags & ~known_flags or command not in COMMANDS or is_too_long:
        return errno.EINVAL
    if command == raw.FLUSH or offset + length <= SIZE:
        return 0
    return errno.ENOSPC if command in (raw.WRITE, raw.WRITE_ZEROES) else errno.EINVAL


def run_model(disk, sent):
    """Changes `disk`. Gives its states, and each reply's cookie, error, range read and state."""
    stream, owed, states = io.BytesIO(sent), [], [bytes(disk)]
    while len(header := stream.read(28)) == 28:
        magic, flags, command, cookie, offset, length = struct.unpack(REQUEST, header)
        data = stream.read(length) if command == raw.WRITE else b""
        is_cut_off = command == raw.WRITE and len(data) < length
        if magic != REQUEST_MAGIC or command == raw.DISCONNECT or is_cut_off:
            break
        error, end = error_for(flags, command, offset, length), offset + length
        is_read = command == raw.READ and not error
        owed.append((cookie, error, slice(offset, end) if is_read else None, len(states) - 1))
        if error or command in (raw.READ, raw.FLUSH):
            continue
        if command == raw.TRIM:
            offset, end = -(-offset // PAGE) * PAGE, end // PAGE * PAGE
        disk[offset:end] = data or bytes(max(end - offset, 0))
        states.append(bytes(disk))
    return owed, states


@pytest.mark.parametrize("seed", SEEDS)
def test_damaged_requests_change_only_what_they_validly_ask(server, witness, seed):
    chance, seen = random.Random(seed), Counter()
    disk = bytearray(witness.fill(SIZE // PAGE, seed))
    for _ in range(200):
        sent = b"".join(random_request(chance) for _ in range(chance.randrange(1, 6)))
        owed, states = run_model(disk, sent)
        with RawClient(server.socket) as client:
            received = io.BytesIO(converse(chance, client.go(), sent))
        for cookie, error, wanted, state in owed:
            assert received.read(16) == struct.pack(">IIQ", 0x67446698, error, cookie), sent
            seen[error] += 1
            if wanted:
                # A read may see later writes, since none of them had been answered.
                data = received.read(wanted.stop - wanted.start)
                is_right = any(data == it[wanted] for it in states[state:])
                assert is_right, sent
        assert received.read() == b"", sent
    assert witness.holds(disk)
    assert min(seen[0], seen[errno.EINVAL], seen[errno.ENOSPC]) > 5
    assert process_bytes(server.process.pid, "RssAnon") < 64 * MIB


def test_a_write_far_over_the_limit_is_refused_without_being_kept(server):
    length = 8 * MAX_PAYLOAD_BYTES
    with RawClient(server.socket) as client:
        client.go().sendall(raw.request(raw.WRITE, 7, length=length))
        for _ in range(length // MIB):
            client.sendall(bytes(MIB))
        assert client.replies({7: 0}) == {7: errno.EINVAL}
        assert process_bytes(server.process.pid, "VmHWM") < 3 * MAX_PAYLOAD_BYTES
