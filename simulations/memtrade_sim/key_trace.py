"""Reads the keys of a cache trace in request order, as a stream.

It takes cache2k's binary format, ARC's block runs, a table with a key column or a plain list of
keys, and refuses a table whose key column it would have to guess.
"""

import io
import re
import struct
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass, field
from itertools import chain, repeat
from pathlib import Path

import numpy as np

from memtrade_broker.files.cells import distinct
from memtrade_broker.files.sources import SAMPLE_BYTES, Source, open_sources
from memtrade_broker.files.table import DECORATION, Table
from memtrade_protocol.errors import InvalidInput

KEY_COLUMNS = ["keys?", "(cache|anonymized) ?key", "(obj|object) ?id"]
WHOLE_LINE = "0"
MAX_KEY_CHARACTERS = 1 << 16
_ARC_LINE = re.compile(r"(\d{1,20})\s+(\d{1,20})\s+\d+\s+\d+", re.ASCII)


@dataclass(frozen=True)
class KeyTrace:
    format: str
    keys: Iterator[str]
    # Both grow as the keys are read.
    dropped: Counter[str] = field(default_factory=Counter)
    files: list[str] = field(default_factory=list)


@contextmanager
def open_key_trace(path: Path, key_column: str | None = None) -> Iterator[KeyTrace]:
    """`key_column` is a header, a position from 1, or 0 for the whole line.

    The files of a folder or an archive are parts of one trace.
    """
    dropped: Counter[str] = Counter()
    formats: set[str] = set()
    files: list[str] = []

    def read_keys(sources: Iterable[Source]) -> Iterator[str]:
        for source in sources:
            form, keys = _keys(source, key_column, dropped)
            files.append(source.name)
            formats.add(form)
            if len(formats) > 1:
                raise InvalidInput(f"{files[0]} and {source.name} differ in format; name one")
            yield from keys

    with closing(open_sources(path)) as sources:
        keys = read_keys(sources)
        if (first_key := next(keys, None)) is None:
            lost = "".join(f" ({count:,} rows {reason})" for reason, count in dropped.items())
            raise InvalidInput(f"{path} holds no keys{lost}; give a file with one request per line")
        yield KeyTrace(min(formats), chain([first_key], keys), dropped, files)


def _keys(source: Source, column: str | None, dropped: Counter[str]) -> tuple[str, Iterator[str]]:
    """The name of the format, and the keys."""
    if not source.encoding and not source.is_other_kind:
        return "cache2k", _binary_keys(source)
    rest = source.blocks()
    blocks = chain([start := next(rest, "")], rest)
    sample = list(_lines([start[: 2 * MAX_KEY_CHARACTERS]]))[:200]
    if any(len(it) > MAX_KEY_CHARACTERS for it in sample):
        raise InvalidInput(f"{source.name} has a line too long for a key; write one request a line")
    if column == WHOLE_LINE or not sample:
        return "lines", _lines(blocks)
    if column is None and 2 * sum(map(bool, map(_ARC_LINE.fullmatch, sample))) > len(sample):
        return "arc", _arc_keys(_lines(blocks), dropped)
    table = Table(source.name, chain([start], rest))
    at = _position(table, column) if column else table.find({"key": KEY_COLUMNS}).get("key")
    # Words with spaces between them make a fine key; only numbers suggest columns.
    is_marked = table.separator != " "
    split = [it for it in table.sample if len(it) > 1 and (is_marked or it[0].isdecimal())]
    has_columns = 2 * len(split) > len(table.sample)
    # In a list, only the first line can be told from a key that happens to be "key".
    if at is not None and (column or has_columns or table.header[at] in sample[0]):
        return "csv", _table_keys(table, at, dropped)
    if column or has_columns:
        raise InvalidInput(
            f"{source.name}: no column is headed {column or 'key'!r}; name the key's column with "
            f"--key-column HEADER or a position from 1, or {WHOLE_LINE} for the whole line"
        )
    is_quoted = re.compile('".+"').fullmatch
    return "lines", (it[1:-1].replace('""', '"') if is_quoted(it) else it for it in _lines(blocks))


def _position(table: Table, column: str) -> int | None:
    names = [it.lower() for it in table.header] + [str(it + 1) for it in range(len(table.header))]
    return names.index(column.lower()) % len(table.header) if column.lower() in names else None


def _lines(blocks: Iterable[str]) -> Iterator[str]:
    lines = (it for block in blocks for it in DECORATION.sub("", f"\n{block}").split("\n"))
    return (it.strip() for it in lines if it.strip('\t;,| "\xa0'))


def _binary_keys(source: Source) -> Iterator[str]:
    stream = io.BufferedReader(source)
    while block := stream.read(SAMPLE_BYTES):
        if len(block) % 4:
            raise InvalidInput(f"{source.name} is neither text nor 32-bit keys; is it cut short?")
        yield from (str(key) for (key,) in struct.iter_unpack(">I", block))


def _arc_keys(lines: Iterator[str], dropped: Counter[str]) -> Iterator[str]:
    for line in lines:
        if run := _ARC_LINE.fullmatch(line):
            yield from map(str, range(int(run[1]), int(run[1]) + int(run[2])))
        else:
            dropped["without four numbers"] += 1


def _table_keys(table: Table, at: int, dropped: Counter[str]) -> Iterator[str]:
    """In Meta's traces, one row stands for op_count requests."""
    counted = table.matching("op ?count")
    for part in table.parts([at]):
        codes, keys = distinct(part[at])
        counts = np.ones(len(part))
        for cells in (part[it] for it in counted[:1]):
            counts = np.where(cells.isna(), 1, table.numbers(cells))
        for code, count in zip(codes.tolist(), counts.tolist(), strict=True):
            if not keys[code]:
                dropped[f"without a key in column {at + 1}"] += 1
            elif count.is_integer() and 0 <= count < 1e18:
                yield from repeat(keys[code], int(count))
            else:
                dropped["without a whole number for op_count"] += 1
    dropped += Counter({"with too many cells": table.overlong_rows})
