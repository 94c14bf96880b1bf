"""Reads and edits a file of variables, by the rules of systemd's `EnvironmentFile=`."""

import re
from collections.abc import Mapping

_QUOTED = r"""'[^']*'|"(?:[^"\\]|\\.)*\""""
_BARE = r"(?:[^\\\n]|\\.)*"
# A comment is matched too, so that a quote or an assignment inside one is passed over.
_ENTRY = re.compile(
    rf"^[ \t]*(?:[#;][^\n]*|(?P<name>\w+)[ \t]*=[ \t]*"
    rf"(?P<quoted>(?:(?:{_QUOTED})[ \t]*)*)(?P<bare>{_BARE}))\n?",
    re.MULTILINE | re.DOTALL,
)


def parse(text: str) -> dict[str, str]:
    """The last assignment to a name holds."""
    return {entry["name"]: _value(entry) for entry in _ENTRY.finditer(text) if entry["name"]}


def edited(text: str, changes: Mapping[str, str | None]) -> str:
    """None removes a variable. Comments and other variables stay as they were written."""
    kept = _ENTRY.sub(lambda entry: "" if entry["name"] in changes else entry[0], text).rstrip()
    added = [f"{name}={_quote(value)}" for name, value in changes.items() if value is not None]
    return "".join(f"{line}\n" for line in [kept, *added] if line)


def _quote(value: str) -> str:
    """A shell reads this as the same text too."""
    return '"' + re.sub(r'(["\\`$])', r"\\\1", value) + '"'


def _value(entry: re.Match[str]) -> str:
    pieces = [
        piece[1:-1] if piece[0] == "'" else _unescape(piece[1:-1], r'["\\`$]')
        for piece in re.findall(_QUOTED, entry["quoted"], re.DOTALL)
    ]
    return "".join(pieces) + _unescape(entry["bare"].rstrip(), ".")


def _unescape(text: str, escapable: str) -> str:
    return re.sub(rf"\\(?:\n|({escapable}))", lambda escape: escape[1] or "", text)
