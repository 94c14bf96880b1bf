"""What a store sees: hashed names, and values that only holders of the secret can open.

An entry is a *head*: salt, expiry and length in the clear, then the sealed value. The head of a
large value has the id of its *pieces* instead, and seals nothing but those fields.

Processes share no counter, and a fork would copy one. So each head, and each set of pieces, has a
key of its own, derived from 192 bits that the kernel draws, and nonces count only within that key.
"""

import base64
import hmac
import os
import struct
from typing import NamedTuple

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCM
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.kdf.hkdf import HKDFExpand
from cryptography.hazmat.primitives.kdf.scrypt import Scrypt

from memtrade_protocol.models import PARTITIONS

# Part of every key, so that workers with different formats never meet each other's entries.
FORMAT = b"memtrade shared cache 1"
SALT_BYTES = 24
TAG_BYTES = 16
NONCE_BYTES = 12
HEADER = struct.Struct(f"<{SALT_BYTES}sQI")
CLEAR_BYTES = HEADER.size + SALT_BYTES
NEVER = 0

MAX_VALUE_BYTES = 256 << 20
# Just under sizes to which allocators round up.
MAX_INLINE_BYTES = (16 << 10) - 128
PIECE_BYTES = (128 << 10) - 128
MAX_HEAD_BYTES = HEADER.size + MAX_INLINE_BYTES + TAG_BYTES
HEAD_MARK = b"h"
PIECE_MARK = b"p"
# Odd, so that the pieces of a value visit every partition before any twice.
PARTITION_STRIDE = 97


class Forged(Exception):
    """These bytes were not sealed for this place."""


class Name(NamedTuple):
    partition: int
    suffix: bytes


class Pieces(NamedTuple):
    id: bytes
    length_bytes: int

    def names(self) -> list[Name]:
        stem = PIECE_MARK + base64.urlsafe_b64encode(self.id)
        return [
            Name((self.id[0] + index * PARTITION_STRIDE) % PARTITIONS, b"%s%x" % (stem, index))
            for index in range(-(-self.length_bytes // PIECE_BYTES))
        ]


class Head(NamedTuple):
    salt: bytes
    expires_at_ms: int
    content: bytes | Pieces


class Seal:
    def __init__(self, secret: bytes, cache_name: str) -> None:
        # A slow function, since a producer can test guesses at a secret that a person chose.
        root = Scrypt(FORMAT + b":" + cache_name.encode(), 32, n=1 << 14, r=8, p=1).derive(secret)
        naming_key, self.sealing_key, self.signing_key = (
            HKDFExpand(SHA256(), 32, purpose).derive(root)
            for purpose in (b"names", b"values", b"signatures")
        )
        self._namer = hmac.new(naming_key, digestmod="sha256")
        self._key_maker = hmac.new(self.sealing_key, digestmod="sha256")

    def name(self, key: bytes) -> Name:
        digest = _digest(self._namer, key)
        return Name(digest[0] % PARTITIONS, HEAD_MARK + base64.urlsafe_b64encode(digest[1:19]))

    def _cipher(self, mark: bytes, salt: bytes) -> AESGCM:
        return AESGCM(_digest(self._key_maker, mark + salt))

    def seal_head(self, place: bytes, content: bytes | Pieces, expires_at_ms: int) -> bytes:
        """`place` names the lease, the partition's generation and the entry."""
        salt = os.urandom(SALT_BYTES)
        if isinstance(content, Pieces):
            clear, value = HEADER.pack(salt, expires_at_ms, content.length_bytes) + content.id, b""
        else:
            clear, value = HEADER.pack(salt, expires_at_ms, len(content)), content
        return clear + self._cipher(HEAD_MARK, salt).encrypt(_nonce(0), value, clear + place)

    def open_head(self, place: bytes, stored: object) -> Head:
        if not isinstance(stored, bytes) or len(stored) < HEADER.size:
            raise Forged
        salt, expires_at_ms, length_bytes = HEADER.unpack_from(stored)
        is_inline = length_bytes <= MAX_INLINE_BYTES
        clear = stored[: HEADER.size if is_inline else CLEAR_BYTES]
        value = _open(self._cipher(HEAD_MARK, salt), 0, stored[len(clear) :], clear + place)
        content = value if is_inline else Pieces(clear[HEADER.size :], length_bytes)
        return Head(salt, expires_at_ms, content)

    def seal_piece(self, pieces: Pieces, index: int, value: bytes) -> bytes:
        part = value[index * PIECE_BYTES : (index + 1) * PIECE_BYTES]
        return self._cipher(PIECE_MARK, pieces.id).encrypt(_nonce(index), part, None)

    def open_piece(self, pieces: Pieces, index: int, stored: object) -> bytes:
        if not isinstance(stored, bytes):
            raise Forged
        return _open(self._cipher(PIECE_MARK, pieces.id), index, stored, None)


def content_for(value: bytes) -> bytes | Pieces:
    return value if len(value) <= MAX_INLINE_BYTES else Pieces(os.urandom(SALT_BYTES), len(value))


def claimed_pieces(start: object) -> Pieces | None:
    """What the first `CLEAR_BYTES` of a head refer to. Unchecked, so good only for tidying up."""
    if not isinstance(start, bytes) or len(start) != CLEAR_BYTES:
        return None
    _, _, length_bytes = HEADER.unpack_from(start)
    is_large = MAX_INLINE_BYTES < length_bytes <= MAX_VALUE_BYTES
    return Pieces(start[HEADER.size :], length_bytes) if is_large else None


def _digest(keyed: hmac.HMAC, message: bytes) -> bytes:
    """Copying is cheaper than keying anew."""
    copy = keyed.copy()
    copy.update(message)
    return copy.digest()


def _nonce(index: int) -> bytes:
    return index.to_bytes(NONCE_BYTES)


def _open(cipher: AESGCM, index: int, sealed: bytes, context: bytes | None) -> bytes:
    try:
        return cipher.decrypt(_nonce(index), sealed, context)
    except InvalidTag:
        raise Forged from None
