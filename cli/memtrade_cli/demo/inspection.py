"""Looks at leased slabs as their producer can: every byte, without the cache's key."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

from memtrade._core import read_slab
from memtrade_cli.demo.workload import PLAINTEXT_MARKER
from memtrade_protocol import models
from memtrade_protocol.units import MIB, SLAB_BYTES

CHUNK_BYTES = MIB
SAMPLE_BYTES = 48


@dataclass
class Holding:
    """What one producer's slabs were found to hold."""

    producer_id: str
    scanned_bytes: int = 0
    nonzero_bytes: int = 0
    plaintext_matches: int = 0
    sample_hex: str = ""


def inspect_grant(grant: models.Grant, advance: Callable[[int], None]) -> Holding:
    holding = Holding(grant.producer_id)
    tail = b""
    for chunk in _chunks(grant):
        holding.scanned_bytes += len(chunk)
        holding.nonzero_bytes += len(chunk) - chunk.count(0)
        holding.plaintext_matches += (tail + chunk).count(PLAINTEXT_MARKER)
        tail = chunk[1 - len(PLAINTEXT_MARKER) :]  # A match may straddle two chunks.
        holding.sample_hex = holding.sample_hex or chunk.lstrip(b"\0")[:SAMPLE_BYTES].hex()
        advance(len(chunk))
    return holding


def _chunks(grant: models.Grant) -> Iterator[bytes]:
    assert grant.secret, "the lease was read with its owner's token"
    for slab_id in grant.slab_ids:
        for offset in range(0, SLAB_BYTES, CHUNK_BYTES):
            yield read_slab(grant.address, grant.id, grant.secret, slab_id, offset, CHUNK_BYTES)
