"""Opens a trace whatever its name says: compression and encoding are told from the content."""

import bz2
import codecs
import gzip
import io
import lzma
import re
import sys
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any, cast

from memtrade_protocol.errors import InvalidInput
from memtrade_protocol.text import wide_encoding

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

SAMPLE_BYTES = 1 << 16
# Random bytes are about a tenth control characters, and small integers far more.
MAX_CONTROL_SHARE = 0.02

_DECOMPRESSORS: list[tuple[bytes, Any]] = [
    (rb"\x1f\x8b\x08", gzip),
    (rb"BZh[1-9](1AY&SY|\x17rE8P)", bz2),
    (rb"\xfd7zXZ\x00", lzma),
    (rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18", zstd),
]
_NOT_TRACES = [
    (rb"PK\x03\x04", "a zip archive or a spreadsheet; unpack it, or save it as CSV"),
    (rb"\xd0\xcf\x11\xe0", "a spreadsheet; save it as CSV"),
    (rb".{257}ustar", "a tar archive; unpack it and name one file"),
    (rb"PAR1|SQLite format", "a database file; export its keys as CSV"),
    (rb"\x89PNG|%PDF-|\x7fELF|\xff\xd8\xff[\xe0\xe1]", "not a trace; name a file of keys"),
]
_NOT_TEXT = re.compile("[\x00-\x08\x0e-\x19\x1b-\x1f\ufffd]")


class _Rewound(io.RawIOBase):
    """Gives back the sample before the rest of the stream, since a pipe cannot seek."""

    def __init__(self, sample: bytes, rest: IO[bytes]) -> None:
        self._sample = io.BytesIO(sample)
        self._rest = rest

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        data = self._sample.read(len(buffer)) or self._rest.read(len(buffer))
        buffer[: len(data)] = data
        return len(data)


def _sampled(stream: IO[bytes]) -> tuple[bytes, IO[bytes]]:
    sample = stream.read(SAMPLE_BYTES)
    return sample, cast(IO[bytes], io.BufferedReader(_Rewound(sample, stream)))


@contextmanager
def open_trace(path: Path) -> Iterator[tuple[bytes, IO[bytes]]]:
    """Yield the first bytes of the decompressed content, and a stream of all of it."""
    try:
        with path.open("rb") as file:
            sample, stream = _sampled(file)
            for signature, module in _DECOMPRESSORS:
                if re.match(signature, sample):
                    sample, stream = _sampled(module.open(stream, "rb"))
                    break
            for signature, complaint in _NOT_TRACES:
                if re.match(signature, sample, re.DOTALL):
                    raise InvalidInput(f"{path} is {complaint}")
            yield sample, stream
    except (OSError, EOFError, zlib.error, lzma.LZMAError, zstd.ZstdError) as error:
        if reason := getattr(error, "strerror", None):
            raise InvalidInput(f"cannot read {path}: {reason}") from error
        raise InvalidInput(f"{path} is cut short or damaged ({error}); fetch it again") from error


def text_encoding(sample: bytes) -> str | None:
    """The encoding of a file that starts with `sample`, or None if it is not text."""
    for encoding in filter(None, [wide_encoding(sample), "utf-8-sig", "cp1252"]):
        try:
            text = codecs.getincrementaldecoder(encoding)().decode(sample)
        except UnicodeError:
            if encoding != "cp1252":
                continue
            text = sample.decode("latin-1")  # Windows-1252 leaves five bytes undefined.
        if len(_NOT_TEXT.findall(text)) <= MAX_CONTROL_SHARE * len(text):
            return encoding
    return None
