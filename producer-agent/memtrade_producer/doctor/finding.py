"""One line of the doctor's report."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Finding:
    name: str
    status: Literal["ok", "note", "warning", "failure"]
    """A warning limits what can be lent. A failure stops the agent, as it is configured."""
    detail: str
    fix: str | None = None
