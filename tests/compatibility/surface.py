"""What others may rely on, as an outline that reads well in a diff, and what breaks it.

    Client
      cache: method
        size (required): by name, position 1

Each line must stay, and so must each trait after its colon. `(required)` marks what a caller has
to give, so it may go, and may appear only under a line that is new itself.
"""

import re
from collections.abc import Iterable
from typing import NamedTuple

LINE = re.compile(r"( *)(.+?)( \(required\))?(?:: (.+))?")
HEADING = "# Written by `python -m tests.compatibility.refresh`. See docs/compatibility.md."

Place = tuple[str, ...]


class Item(NamedTuple):
    traits: frozenset[str]
    is_required: bool


class Surface(dict[Place, Item]):
    def add(self, *place: str, traits: Iterable[str] = (), is_required: bool = False) -> None:
        for depth in range(1, len(place)):
            self.setdefault(place[:depth], Item(frozenset(), False))
        self[place] = Item(frozenset(traits), is_required)


def render(surface: Surface) -> str:
    lines = [HEADING]
    for place, item in sorted(surface.items()):
        line = "  " * (len(place) - 1) + place[-1] + " (required)" * item.is_required
        lines.append(f"{line}: {', '.join(sorted(item.traits))}" if item.traits else line)
    return "\n".join(lines) + "\n"


def parse(text: str) -> Surface:
    surface, place = Surface(), ()
    for line in text.splitlines():
        if line and not line.startswith("#"):
            indent, name, required, traits = LINE.fullmatch(line).groups()
            place = (*place[: len(indent) // 2], name)
            surface.add(
                *place, traits=traits.split(", ") if traits else (), is_required=bool(required)
            )
    return surface


def breaks(promised: Surface, present: Surface) -> list[str]:
    found = []
    for place in sorted(promised.keys() | present.keys()):
        old, new, name = promised.get(place), present.get(place), " > ".join(place)
        if len(place) > 1 and not (place[:-1] in promised and place[:-1] in present):
            continue  # What it is part of is new, or is reported as gone.
        if new is None:
            found.append(f"{name} is gone")
            continue
        if new.is_required and not (old and old.is_required):
            found.append(f"{name} is newly required")
        if old and (lost := old.traits - new.traits):
            found.append(f"{name} has lost: {', '.join(sorted(lost))}")
    return found
