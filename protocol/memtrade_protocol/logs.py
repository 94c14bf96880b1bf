"""Logs on standard error, as text or as one JSON object a line, with secrets taken out."""

import json
import logging
import math
import re
import sys
from collections.abc import Mapping
from contextlib import suppress
from datetime import UTC, datetime
from typing import Any, Literal, TextIO

LogFormat = Literal["text", "json"]

REDACTED = "[redacted]"
MAX_FIELD_DEPTH = 8

TOKEN = re.compile(r"(mt_)[0-9a-fA-F]{16,}")
_SECRETS = (
    TOKEN,
    re.compile(r"(?i)(\bbearer(?: +|%20))(?!token\b)[\w.~+/=-]+"),
    re.compile(r"(?i)(\bauthorization[\"']?[:=,] *b?[\"']?basic +)[\w+/=]+"),
    # Up to the last @, since people leave that sign unescaped in passwords.
    re.compile(r"(://[^\s:/@]*:)\S{1,1024}(?=@)"),
    re.compile(r"(?i)((?:password|secret|token)=)(?:'[^']*'|\"[^\"]*\"|[^\s&\"']+)"),
    re.compile(r"(?i)((?:password|secret|token)[\"']: *)(?:'[^']*'|\"[^\"]*\")"),
)
_SECRET_NAME = re.compile(r"(?i)(token|password|secret|authorization|cookie)$")
# Uvicorn adds a copy of its message with terminal colours.
_NOT_EXTRA = {*vars(logging.makeLogRecord({})), "message", "asctime", "color_message"}


def configure(log_format: LogFormat = "text") -> None:
    """Give the root logger our handler. Levels are left alone, and a second call replaces it."""
    root = logging.getLogger()
    for handler in root.handlers[:]:
        if isinstance(handler, _Handler):
            root.removeHandler(handler)
    handler = _Handler()
    handler.setFormatter(JsonFormatter() if log_format == "json" else TextFormatter())
    root.addHandler(handler)
    logging.captureWarnings(True)


def redact(text: str) -> str:
    for secret in _SECRETS:
        text = secret.sub(rf"\1{REDACTED}", text)
    return text


def redact_tokens(text: str) -> str:
    """For messages whose advice, such as `set MEMTRADE_TOKEN=...`, `redact` would spoil."""
    return TOKEN.sub(rf"\1{REDACTED}", text)


class _Handler(logging.StreamHandler[TextIO]):
    def handleError(self, record: logging.LogRecord) -> None:
        """The usual report of a faulty call would print its arguments as they are."""
        fault = f"cannot log {record.msg!r} ({record.pathname}:{record.lineno}): {sys.exception()}"
        report = logging.LogRecord(record.name, logging.ERROR, "", 0, fault, None, None)
        with suppress(OSError, ValueError):  # The fault may be a closed stream.
            self.stream.write(self.format(report) + self.terminator)


class TextFormatter(logging.Formatter):
    def __init__(self) -> None:
        super().__init__("%(asctime)s %(levelname)s %(message)s")

    def format(self, record: logging.LogRecord) -> str:
        return redact(super().format(record))


class JsonFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        time = datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds")
        entry = {
            "time": time.replace("+00:00", "Z"),
            "level": record.levelname.lower(),
            "logger": record.name,
            "message": record.getMessage(),
        }
        if record.exc_info:
            entry["exception"] = self.formatException(record.exc_info)
        if record.stack_info:
            entry["stack"] = record.stack_info
        for name, value in vars(record).items():
            if name not in _NOT_EXTRA:
                entry.setdefault(name, value)
        return json.dumps(_cleaned(entry, MAX_FIELD_DEPTH))


def _cleaned(value: Any, depth: int) -> Any:
    """What JSON can hold, redacted before escaping can disguise a secret."""
    is_number = isinstance(value, int) or (isinstance(value, float) and math.isfinite(value))
    if value is None or is_number:
        return value
    if depth and isinstance(value, Mapping):
        return {
            redact(str(name)): REDACTED
            if _SECRET_NAME.search(str(name))
            else _cleaned(item, depth - 1)
            for name, item in value.items()
        }
    if depth and isinstance(value, list | tuple | set | frozenset):
        return [_cleaned(item, depth - 1) for item in value]
    return redact(str(value))
