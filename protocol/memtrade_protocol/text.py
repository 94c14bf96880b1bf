"""Reads text however an editor or a spreadsheet saved it."""

import codecs
import re

_MARKS = [
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
]


def wide_encoding(raw: bytes) -> str | None:
    """UTF-16 or UTF-32 by its byte order mark, or UTF-16 by the zeros beside ASCII characters."""
    for mark, name in _MARKS:
        if raw.startswith(mark):
            return name
    if re.match(rb"([\t-~]\0){2}", raw):
        return "utf-16-le"
    return "utf-16-be" if re.match(rb"(\0[\t-~]){2}", raw) else None


def decode_text(raw: bytes) -> str:
    """Decode UTF-8, UTF-16 or UTF-32, or else Windows-1252, with `\\n` ending each line."""
    try:
        text = raw.decode(wide_encoding(raw) or "utf-8-sig")
    except UnicodeDecodeError:
        text = raw.decode("cp1252", errors="replace")
    return text.replace("\r\n", "\n").replace("\r", "\n")
