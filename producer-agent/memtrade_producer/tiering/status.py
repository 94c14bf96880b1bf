"""What `memtrade tiering status` reports."""

import time
from pathlib import Path
from typing import Literal

from pydantic import BaseModel, Field

from memtrade_producer.kernel import read_number
from memtrade_producer.tiering import knobs, record
from memtrade_producer.tiering.movement import Movement, read_movement
from memtrade_producer.tiering.nodes import Node, find_nodes, why_no_slow_tier

State = Literal["on", "partly_on", "off", "unavailable"]


class TieringStatus(BaseModel):
    state: State
    reason: str | None = Field(description="Why it is unavailable.")
    is_ours: bool = Field(description="Whether `off` has anything to undo.")
    nodes: list[Node]
    demotion: bool
    promotion: bool
    headroom: float | None
    counted_since: Literal["boot", "on", "asked"]
    movement: Movement


def read_status(root: Path, watch_seconds: float = 0) -> TieringStatus:
    found = record.load(root)
    before = found.movement_before if found else None
    if watch_seconds:
        before = read_movement(root)
        time.sleep(watch_seconds)
    movement, nodes = read_movement(root), find_nodes(root)
    reason = why_no_slow_tier(nodes)
    demotion, promotion = knobs.is_demoting(root), knobs.is_promoting(root)
    state: State = "on" if demotion and promotion else "partly_on"
    watermarks = read_number(root / knobs.WATERMARKS)
    return TieringStatus(
        state="unavailable" if reason else state if demotion or promotion else "off",
        reason=reason,
        is_ours=found is not None,
        nodes=nodes,
        demotion=demotion,
        promotion=promotion,
        headroom=None if watermarks is None else watermarks / knobs.WATERMARK_UNITS,
        counted_since="asked" if watch_seconds else "on" if found else "boot",
        movement=movement.since(before) if before else movement,
    )
