"""Records additions in the snapshots, and refuses to record a break."""

import sys
from pathlib import Path

from tests.compatibility.promises import DIRECTORY, SURFACES, promised
from tests.compatibility.surface import Surface, breaks, render


def refresh(surfaces: dict[str, Surface], directory: Path) -> list[str]:
    """Returns the breaks. If there is any, no file changes."""
    files = {name: directory / f"{name}.txt" for name in surfaces}
    found = [
        f"{name}: {fault}"
        for name, surface in surfaces.items()
        if files[name].exists()
        for fault in breaks(promised(name, directory), surface)
    ]
    if not found:
        for name, surface in surfaces.items():
            files[name].write_text(render(surface), encoding="utf-8")
    return found


if __name__ == "__main__":
    if faults := refresh({name: describe() for name, describe in SURFACES.items()}, DIRECTORY):
        sys.exit("\n".join([*faults, "Nothing was recorded; see docs/compatibility.md."]))
    print(f"The snapshots in {DIRECTORY} are up to date.")
