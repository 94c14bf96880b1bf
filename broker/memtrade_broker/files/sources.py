"""Walks a file, a folder or an archive, one data file at a time, for spot histories and traces.

Compression and encoding are told from the content, whatever a file's name says.
"""

import io
import json
import re
import tarfile
import zipfile
from collections.abc import Callable, Generator, Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import IO, Any, Literal, TypeVar

from charset_normalizer import from_bytes
from xopen import xopen

from memtrade_protocol.errors import InvalidInput

SAMPLE_BYTES = 1 << 16
BLOCK_CHARACTERS = 1 << 24
# An archive can be made to contain itself.
MAX_ARCHIVE_DEPTH = 3
# Random bytes are about a tenth control characters, and small integers far more.
MAX_CONTROL_SHARE = 0.02

# xopen's own signatures are so short that a binary key could pass for one.
_COMPRESSIONS: dict[Literal["gz", "bz2", "xz", "zst"], bytes] = {
    "gz": rb"\x1f\x8b\x08",
    "bz2": rb"BZh[1-9](1AY&SY|\x17rE8P)",
    "xz": rb"\xfd7zXZ\x00",
    "zst": rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18",
}
_ZIP = rb"PK\x03\x04"
_TAR = rb"(?s).{257}ustar"
_OTHER_KINDS = _ZIP + rb"|\xd0\xcf\x11\xe0|PAR1|SQLite format|\x89PNG|%PDF-|\x7fELF|\xff\xd8\xff"
# What comes with JSON that was copied from a page, or saved by `curl -i`.
_AROUND_JSON = re.compile(r"(?:[\s,]|```.*|//.*|HTTP/\d.*(?:\n[\w-]+:.*)*)*+")
_NOT_DATA = re.compile(
    r"(^|/)(\.[^./]|__MACOSX/|~\$|(readme|licen[cs]e|thumbs\.db|desktop\.ini)[^/]*$)", re.IGNORECASE
)
_SPREADSHEET_MEMBERS = {"[Content_Types].xml", "mimetype"}

Result = TypeVar("Result")


class WrongKind(InvalidInput):
    """The file holds something else. Inside a folder or an archive, it is skipped."""


class Source(io.RawIOBase):
    """One file. Read it once, before asking for the next: archives are read as a stream."""

    def __init__(self, name: str, stream: IO[bytes]) -> None:
        self.name = name
        with _explaining_damage(name):
            self.sample = stream.read(SAMPLE_BYTES)
        self.is_other_kind = bool(re.match(_OTHER_KINDS, self.sample))
        # The sample is given back before the rest, since a pipe cannot seek.
        self._start, self._rest = io.BytesIO(self.sample), stream

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        with _explaining_damage(self.name):
            data = self._start.read(len(buffer)) or self._rest.read(len(buffer))
        buffer[: len(data)] = data
        return len(data)

    @cached_property
    def encoding(self) -> str | None:
        """None if it is not text."""
        # A full sample may end within a character.
        cut = bytes(range(128, 256)) if len(self.sample) == SAMPLE_BYTES else b""
        # Small binary keys look like UTF-32 that has no byte order mark.
        by_mark = json.detect_encoding(self.sample).replace("32-", "16-")
        likely = ["utf_8", "cp1252", "latin_1", by_mark]
        found = from_bytes(self.sample.rstrip(cut), cp_isolation=likely, threshold=99).best()
        controls = len(re.findall("[\x00-\x08\x0e-\x19\x1c-\x1f]", str(found)))
        is_text = controls <= 1 + MAX_CONTROL_SHARE * len(str(found))
        return found.encoding if found and is_text else None

    def blocks(self) -> Iterator[str]:
        """The text in runs of whole lines, since a file may be too large to hold."""
        if self.is_other_kind or not self.encoding:
            what = "a spreadsheet, a database or a picture" if self.is_other_kind else "not text"
            raise WrongKind(f"{self.name} is {what}; save it as CSV")
        # Escaping keeps two names apart even if neither decodes.
        text = io.TextIOWrapper(io.BufferedReader(self), self.encoding, "backslashreplace")
        while block := text.read(BLOCK_CHARACTERS):
            # Joined files have a byte order mark in the middle; DOS ended one with Ctrl-Z.
            yield (block + text.readline()).replace("\ufeff", "").replace("\x1a", "")


def json_documents(text: str, name: str) -> Iterator[Any]:
    """One document, one on each line, or several joined."""
    decoder, at = json.JSONDecoder(), 0
    while (gap := _AROUND_JSON.match(text, at)) and gap.end() < len(text):
        try:
            document, at = decoder.raw_decode(text, gap.end())
        except (ValueError, RecursionError) as error:
            raise InvalidInput(f"{name} is not whole JSON ({error}); export it again") from error
        yield document


def is_json(text: str) -> bool:
    return bool(re.match(_AROUND_JSON.pattern + r"""(\{\s*(["'}]|\w+\s*:)|\[\s*[][{])""", text))


def natural_order(name: str) -> tuple[list[str | int], str]:
    """A sort key that puts vm2 before vm10."""
    parts = re.split(r"([0-9]{1,30})", name.casefold())
    return [int(part) if index % 2 else part for index, part in enumerate(parts)], name


def open_sources(
    path: Path | str, progress: Callable[[int, int], object] | None = None
) -> Generator[Source]:
    """Hidden files, read-me files and licences inside a folder or archive are left out.

    `progress` is told the stored bytes read so far, and their total.
    """
    path = Path(path)
    files = [path]
    with _explaining_damage(path):
        if path.is_dir():
            names = (it.relative_to(path).as_posix() for it in path.rglob("*") if it.is_file())
            files = [path / it for it in sorted(names, key=natural_order) if _is_data(it)]
        sizes = [file.stat().st_size for file in files]
    found, done, total = False, 0, sum(sizes)
    for file, size in zip(files, sizes, strict=True):
        with _explaining_damage(file), file.open("rb") as stream:
            for source in _unpack(str(file), stream, 0):
                found = True
                yield source
                if progress and stream.seekable():
                    progress(done + stream.tell(), total)
        done += size
    if not found:
        raise InvalidInput(f"{path} holds no data files; name a file, or a folder that has some")


def read_each(
    path: Path | str,
    read: Callable[[Source], Result],
    progress: Callable[[int, int], object] | None = None,
) -> tuple[list[Result], list[WrongKind]]:
    """What each file gave, and why the others were skipped. At least one must be of the kind."""
    results, skipped = [], []
    for source in open_sources(path, progress):
        try:
            results.append(read(source))
        except WrongKind as error:
            skipped.append(error)
    if not results:
        raise skipped[0]
    return results, skipped


def _is_data(name: str) -> bool:
    return not _NOT_DATA.search(name)


@contextmanager
def _explaining_damage(name: object) -> Iterator[None]:
    try:
        yield
    except (InvalidInput, MemoryError):
        raise
    except Exception as error:  # Each decompressor has errors of its own.
        if reason := getattr(error, "strerror", None):
            raise InvalidInput(f"cannot read {name}: {reason}") from error
        raise InvalidInput(f"{name} is cut short or damaged ({error}); fetch it again") from error


def _unpack(name: str, file: IO[bytes], depth: int) -> Iterator[Source]:
    source = Source(name, file)
    for packing, signature in _COMPRESSIONS.items():
        if re.match(signature, source.sample):
            source = Source(name, xopen(io.BufferedReader(source), "rb", threads=0, format=packing))
            break
    if depth < MAX_ARCHIVE_DEPTH and re.match(_TAR, source.sample):
        with tarfile.open(fileobj=io.BufferedReader(source), mode="r|") as archive:
            for member in archive:
                wanted = member.isfile() and _is_data(member.name)
                if wanted and (content := archive.extractfile(member)):
                    yield from _unpack(f"{name}/{member.name}", content, depth + 1)
    elif depth < MAX_ARCHIVE_DEPTH and re.match(_ZIP, source.sample):
        # A zip's index is at its end, so only a plain file can be read in place.
        in_place = depth == 0 and file.seekable() and zipfile.is_zipfile(name)
        yield from _unzip(source, file if in_place else io.BytesIO(source.readall()), depth)
    else:
        yield source


def _unzip(source: Source, file: IO[bytes], depth: int) -> Iterator[Source]:
    try:
        with zipfile.ZipFile(file) as archive:
            if _SPREADSHEET_MEMBERS.intersection(archive.namelist()):
                yield source  # Its reader refuses it, or passes over it in a folder.
                return
            for member in sorted(archive.namelist(), key=natural_order):
                if _is_data(member) and not member.endswith("/"):
                    with archive.open(member) as content:
                        yield from _unpack(f"{source.name}/{member}", content, depth + 1)
    except (RuntimeError, UnicodeError) as error:  # A password, an unknown version or a bad name.
        raise InvalidInput(f"cannot open {source.name} ({error}); unpack it first") from error
