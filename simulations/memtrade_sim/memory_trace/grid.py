"""Selects machines and days, and puts their samples on the 5-minute grid."""

import math

import numpy as np

from memtrade_broker.files.sources import natural_order
from memtrade_protocol.errors import InvalidInput
from memtrade_protocol.units import counted
from memtrade_sim.memory_trace.model import (
    DAY_SECONDS,
    MAX_STEPS_IN_ALL,
    STEP_SECONDS,
    STEPS_PER_DAY,
    Machine,
    Samples,
)
from memtrade_sim.memory_trace.readings import Readings

# Samples beyond such a silence are strays, unless they are many and within a year of the rest.
SILENCE_DAYS = 31
STRAY_SHARE = 0.1
MAX_DISTANCE_DAYS = 366
# The year 2286. Beyond it, a time is garbage even if it is the only one.
MAX_SECONDS = 1e10


def on_grid(samples: list[Samples], readings: Readings) -> list[Machine]:
    options = readings.options
    samples = _without_strays(_merged(samples), readings)
    if not samples:
        return []
    start = min(it.seconds.min() for it in samples) // STEP_SECONDS * STEP_SECONDS
    if options.complete:
        samples = _complete(samples, start, readings)
    if options.days is not None:
        samples = _within(samples, start, start + options.days * DAY_SECONDS)
    samples = sorted(samples, key=lambda it: natural_order(it.name))[: options.machines]
    if sum(np.ptp(it.seconds) for it in samples) > MAX_STEPS_IN_ALL * STEP_SECONDS:
        raise InvalidInput("the trace is too large to hold; take a part with --days or --machines")
    if clashes := sum(map(_clashes, samples)):
        readings.note(
            f"{counted(clashes, 'row')} with the machine and time of another but not its value: "
            "the least free counts. If they are different machines, see --column machine="
        )
    return [_machine(it, readings) for it in samples]


def _clashes(samples: Samples) -> int:
    order = np.argsort(samples.seconds, kind="stable")
    same_time = np.diff(samples.seconds[order]) == 0
    return int(np.count_nonzero(same_time & (np.diff(samples.free_share[order]) != 0)))


def _merged(samples: list[Samples]) -> list[Samples]:
    """A machine comes in several pieces if its files differ in their columns."""
    whole: dict[str, Samples] = {}
    for it in samples:
        if first := whole.get(it.name):
            seconds = np.r_[first.seconds, it.seconds]
            it = first._replace(seconds=seconds, free_share=np.r_[first.free_share, it.free_share])
        whole[it.name] = it
    return list(whole.values())


def _within(samples: list[Samples], start: float, end: float) -> list[Samples]:
    masks = ((it, (it.seconds >= start) & (it.seconds < end)) for it in samples)
    return [
        it if kept.all() else it._replace(seconds=it.seconds[kept], free_share=it.free_share[kept])
        for it, kept in masks
        if kept.any()
    ]


def _without_strays(samples: list[Samples], readings: Readings) -> list[Samples]:
    """One row from 1970 or 9999 must not stretch the grid over decades."""
    rows = sum(len(it.seconds) for it in samples)
    if samples := _within(samples, -MAX_SECONDS, MAX_SECONDS):
        every_day = np.concatenate([np.floor(it.seconds / DAY_SECONDS) for it in samples])
        days, counts = np.unique(every_day, return_counts=True)
        runs = np.split(np.arange(len(days)), np.flatnonzero(np.diff(days) > SILENCE_DAYS) + 1)
        main = max(reversed(runs), key=lambda run: counts[run].sum())
        kept = [
            days[run]
            for run in runs
            if counts[run].sum() >= STRAY_SHARE * counts[main].sum()
            and max(days[run[0]] - days[main[-1]], days[main[0]] - days[run[-1]])
            <= MAX_DISTANCE_DAYS
        ]
        samples = _within(samples, kept[0][0] * DAY_SECONDS, (kept[-1][-1] + 1) * DAY_SECONDS)
    readings.drop("far in time from the rest", rows - sum(len(it.seconds) for it in samples))
    return samples


def _complete(samples: list[Samples], start: float, readings: Readings) -> list[Samples]:
    span = max(it.seconds.max() for it in samples) + STEP_SECONDS - start
    every_day = np.arange(max(1, round(span / DAY_SECONDS)))
    kept = [it for it in samples if np.isin(every_day, (it.seconds - start) // DAY_SECONDS).all()]
    if not kept:
        raise InvalidInput("no machine has samples on every day of the trace; leave out --complete")
    if len(kept) < len(samples):
        readings.note(f"Left out {counted(len(samples) - len(kept), 'machine')} with days missing")
    return kept


def _machine(samples: Samples, readings: Readings) -> Machine:
    steps = np.floor(samples.seconds / STEP_SECONDS).astype(np.intp)
    first = int(steps.min())
    free_share = np.full(steps.max() - first + 1, np.nan)
    np.fmin.at(free_share, steps - first, samples.free_share)
    known = np.isfinite(free_share)
    intervals = np.diff(np.flatnonzero(known))
    usual = math.ceil(np.median(intervals)) if len(intervals) else 1
    if 1 < usual <= STEPS_PER_DAY:
        readings.note(
            "Samples are over 5 minutes apart: each is held until the next is due, "
            "and dips between them are unseen"
        )
        positions = np.arange(len(known))
        latest = np.maximum.accumulate(np.where(known, positions, 0))
        free_share = np.where(positions - latest < usual, free_share[latest], np.nan)
    start = float(first * STEP_SECONDS)
    return Machine(samples.name, samples.capacity_bytes, start, free_share, samples.is_sized)
