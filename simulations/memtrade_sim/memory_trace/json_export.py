"""Tells JSON from tables, and reads it as Prometheus' answers or as rows of a table."""

import csv
import io
import json
import re
from collections.abc import Iterator
from typing import Any

from memtrade_protocol.errors import InvalidInput

# What comes with an answer that was copied from a page, or saved by `curl -i`.
_WRAPPING = re.compile(r"(?:\s*(?:```.*|//.*|HTTP/\d.*(?:\n[\w-]+:.*)*))*\s*")
_START = re.compile(r"""\{\s*(["'}]|\w+\s*:|$)|\[\s*([{\]]|$)""")
_NAME = re.compile(r"\.(json|jsonl|ndjson)(\.(gz|bz2|xz|zst))?$", re.IGNORECASE)
_SHOWN_CHARACTERS = 30


def is_json(head: str) -> bool:
    return bool(_START.match(head, _after_wrapping(head, 0)))


def is_named_json(name: str) -> bool:
    return bool(_NAME.search(name))


def opening(text: str, at: int = 0) -> str:
    return repr(" ".join(text[at : at + _SHOWN_CHARACTERS].split()))


def json_documents(text: str, name: str) -> Iterator[Any]:
    """Several answers may have been appended to one file."""
    decoder, at = json.JSONDecoder(), 0
    while (at := _after_wrapping(text, at)) < len(text):
        try:
            document, at = decoder.raw_decode(text, at)
        except json.JSONDecodeError as error:
            if not text[error.pos :].strip() or error.msg.startswith("Unterminated"):
                raise InvalidInput(f"{name} is JSON that is cut short; export it again") from error
            raise InvalidInput(
                f"{name} is not valid JSON at line {error.lineno}, column {error.colno}, "
                f"near {opening(text, error.pos)} ({error.msg}); correct it or export it again"
            ) from error
        except (ValueError, RecursionError) as error:
            raise InvalidInput(f"{name} is not valid JSON ({error}); export it again") from error
        yield document


def records_as_csv(documents: list[Any]) -> str | None:
    """None unless the documents are flat objects, or lists of them. One alone is a manifest."""
    rows = [row for it in documents for row in (it if isinstance(it, list) else [it])]
    if len(rows) < 2 or not all(map(_is_record, rows)):
        return None
    text = io.StringIO()
    columns = list(dict.fromkeys(key for row in rows for key in row))
    writer = csv.DictWriter(text, columns, lineterminator="\n")
    writer.writeheader()
    writer.writerows(rows)
    return text.getvalue()


def _is_record(row: Any) -> bool:
    if not isinstance(row, dict) or row.keys() >= {"status", "error"}:
        return False
    return not any(isinstance(value, dict | list) for value in row.values())


def _after_wrapping(text: str, at: int) -> int:
    wrapping = _WRAPPING.match(text, at)
    return wrapping.end() if wrapping else at
