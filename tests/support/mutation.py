"""Seeded damage to valid messages and files. `MEMTRADE_TEST_SEEDS=500` runs more seeds."""

import os
import re
import socket
import struct
from contextlib import suppress

SEEDS = range(int(os.environ.get("MEMTRADE_TEST_SEEDS", "2")))


def pack_with_a_wrong_field(chance, layout, values, limits=()):
    """One integer becomes a neighbour of itself, of one of `limits` or of its type's edges."""
    order, codes = layout[0], layout[1:]
    at = chance.randrange(len(codes))
    span = 256 ** struct.calcsize(order + codes[at])
    near = chance.choice([values[at], values[at], 0, span // 2, chance.randrange(span), *limits])
    wrong = (near + chance.choice([-1, 0, 1])) % span
    return struct.pack(layout, *values[:at], wrong, *values[at + 1 :])


def damage(chance, data):
    """Flips a bit, cuts the end off, or drops, repeats or inserts a few bytes."""
    start = chance.randrange(len(data) + 1)
    end = start + chance.choice([1, 1, 2, 4, 12])
    before, part, after = data[:start], data[start:end], data[end:]
    flipped = bytes(byte ^ 1 << chance.randrange(8) for byte in part[:1]) + part[1:]
    middle = chance.choice([flipped, flipped, b"", part * 2, chance.randbytes(end - start), None])
    return before if middle is None else before + middle + after


def replace_match(chance, data, pattern, replacements):
    """Replaces one match of `pattern` or, at times, every match that equals it."""
    if not (matches := list(re.finditer(pattern, data))):
        return data
    chosen, replacement = chance.choice(matches), chance.choice(replacements)
    if chance.random() < 0.2 and len(replacement) < 32:  # Long ones would multiply the size.
        return re.sub(pattern, lambda it: replacement if it[0] == chosen[0] else it[0], data)
    return data[: chosen.start()] + replacement + data[chosen.end() :]


def converse(chance, connection, data):
    """Sends `data` in pieces, ends the input, and returns all that comes before the hang-up.

    A server that neither answers nor hangs up runs into the socket's timeout.
    """
    cuts = sorted(chance.randrange(len(data) + 1) for _ in range(chance.randrange(4)))
    try:
        for start, end in zip([0, *cuts], [*cuts, len(data)], strict=True):
            connection.sendall(data[start:end])
    except ConnectionError:
        pass  # It has already hung up, and may have said why.
    with suppress(OSError):
        connection.shutdown(socket.SHUT_WR)
    received = bytearray()
    with suppress(ConnectionError):
        while part := connection.recv(1 << 20):
            received += part
    return bytes(received)
