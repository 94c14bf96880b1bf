"""Machines' memory use over time, read from a trace or generated."""

from memtrade_sim.memory_trace.generated import generated_memory_trace
from memtrade_sim.memory_trace.model import STEP_SECONDS, Machine, MemoryTrace, TraceOptions
from memtrade_sim.memory_trace.reader import read_memory_trace
from memtrade_sim.memory_trace.sources import Query

__all__ = [
    "STEP_SECONDS",
    "Machine",
    "MemoryTrace",
    "Query",
    "TraceOptions",
    "generated_memory_trace",
    "read_memory_trace",
]
