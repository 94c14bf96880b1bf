"""Finds a place on a real disk for the pages that a lease can no longer hold."""

import os
from pathlib import Path

from memtrade_protocol.errors import InvalidInput

IN_MEMORY_FILESYSTEMS = {"tmpfs", "ramfs", "devtmpfs", "rootfs"}
REMEDY = 'name a directory on a disk with spill= or MEMTRADE_SPILL, or accept the loss with "none"'


def choose_spill(spill: str | os.PathLike[str]) -> str | None:
    """An absolute path, or None for "none"."""
    if not isinstance(spill, str | os.PathLike) or not os.fspath(spill) or "\0" in os.fspath(spill):
        raise InvalidInput(f'spill is "auto", "none" or a path, not {spill!r}')
    if spill == "auto":
        spill = os.environ.get("MEMTRADE_SPILL") or "auto"
    if spill == "none":
        return None
    if spill != "auto":
        return str(absolute_path(spill))
    cache = absolute_path(os.environ.get("XDG_CACHE_HOME") or "~/.cache")
    for directory in (Path("/var/tmp"), cache):
        if os.access(directory, os.W_OK) and directory.is_dir() and _is_on_disk(directory):
            return str(directory)
    raise InvalidInput(f"neither /var/tmp nor {cache} is writable and on a disk; {REMEDY}")


def absolute_path(path: str | os.PathLike[str]) -> Path:
    try:
        return Path(path).expanduser().absolute()
    except RuntimeError:  # There is no such home, so the tilde stands for itself, as in a shell.
        return Path(path).absolute()


def _is_on_disk(directory: Path) -> bool:
    device = directory.stat().st_dev
    number = f"{os.major(device)}:{os.minor(device)}"
    for line in Path("/proc/self/mountinfo").read_text(errors="replace").splitlines():
        mount, _, filesystem = line.partition(" - ")
        if mount.split()[2] == number:
            return filesystem.split()[0] not in IN_MEMORY_FILESYSTEMS
    return True  # A btrfs subvolume has a device number that no mount lists.
