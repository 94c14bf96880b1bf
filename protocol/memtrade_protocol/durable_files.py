"""Replaces a file so that a crash leaves the old one or the new one, never part of either."""

import os
from pathlib import Path


def replace_durably(file: Path, text: str, mode: int = 0o600) -> None:
    """By default only its owner may read the new file. The caller keeps other writers out."""
    draft = file.with_name(f"{file.name}.new")
    draft.unlink(missing_ok=True)  # One that is there would keep its own mode.
    descriptor = os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode)
    with os.fdopen(descriptor, "w", encoding="utf-8") as opened:
        opened.write(text)
        opened.flush()
        os.fsync(descriptor)
    draft.replace(file)
    sync_directory(file.parent)


def sync_directory(directory: Path) -> None:
    """A file's new name survives a crash only after this."""
    handle = os.open(directory, os.O_RDONLY)
    try:
        os.fsync(handle)
    finally:
        os.close(handle)
