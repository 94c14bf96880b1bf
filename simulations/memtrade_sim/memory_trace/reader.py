from pathlib import Path

from memtrade_protocol.errors import InvalidInput
from memtrade_sim.memory_trace.model import MemoryTrace, TraceOptions
from memtrade_sim.parallel import Progress


def read_memory_trace(
    path: Path | str, options: TraceOptions | None = None, progress: Progress | None = None
) -> MemoryTrace:
    raise InvalidInput("the readers are not written yet")
