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
        return os.path.abspath(os.path.expanduser(spill))
    cache = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    for directory in ("/var/tmp", os.path.abspath(cache)):
        if os.path.isdir(directory) and os.access(directory, os.W_OK) and _is_on_disk(directory):
            return directory
    raise InvalidInput(f"neither /var/tmp nor {cache} is writable and on a disk; {REMEDY}")


def _is_on_disk(directory: str) -> bool:
    device = os.stat(directory).st_dev
    number = f"{os.major(device)}:{os.minor(device)}"
    for line in Path("/proc/self/mountinfo").read_text(errors="replace").splitlines():
        mount, _, filesystem = line.partition(" - ")
        if mount.split()[2] == number:
            return filesystem.split()[0] not in IN_MEMORY_FILESYSTEMS
    return True  # A btrfs subvolume has a device number that no mount lists.
