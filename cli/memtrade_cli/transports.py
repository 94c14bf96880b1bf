"""The `--transport` flag of the commands that hold a lease themselves."""

from enum import StrEnum
from typing import Annotated

import typer


class Transport(StrEnum):
    auto = "auto"
    tcp = "tcp"
    rdma = "rdma"
    cxl = "cxl"

    @property
    def tier(self) -> str | None:
        return None if self is Transport.auto else self.value


TransportOption = Annotated[
    Transport,
    typer.Option(
        case_sensitive=False, help="How to reach producers. auto takes the fastest that works."
    ),
]
