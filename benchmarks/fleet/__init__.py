"""What a large fleet costs its brokers and their database, and how soon a lease can be read."""

import math
import statistics
from collections.abc import Sequence

from benchmarks.figures import Figure
from benchmarks.fleet import first_read, load
from memtrade_broker.forecast.outlook import STEP_SECONDS

LARGE_FLEET = 100_000
# An agent waits its interval after each reply, so a slow broker shows as fewer heartbeats.
CARRIED_SHARE = 0.95


def measure(producers: int = 10_000, seconds: float = 45) -> list[Figure]:
    run = load.run(producers, seconds)
    alone, leasing, step_end = run.phases
    asked = [seconds for at, _, seconds in run.log.heartbeats if at >= alone.started]
    offered = producers / statistics.median(asked)
    failures = sum(alone.started <= at <= step_end.ended for at in run.log.failures)
    figures = [_rate(run, alone, f"heartbeats/s from {producers:,} simulated producers", offered)]
    figures.append(Figure("interval that the brokers ask for, s", producers / offered))
    figures += _costs(run, offered)
    for phase, name in ((leasing, "under that load"), (step_end, "as a forecast step ends")):
        p50, p99 = (_quantile(phase.lease_seconds, share) * 1000 for share in (0.5, 0.99))
        detail = f"of {len(phase.lease_seconds)}; {phase.lease_seconds.count(math.inf)} failed"
        figures += [
            Figure(f"lease p50 {name}, ms", p50, detail),
            Figure(f"lease p99 {name}, ms", p99),
            _rate(run, phase, "heartbeats/s meanwhile", offered),
        ]
    detail = f"{failures} of their requests failed"
    figures.append(Figure("producers taken for lost", run.lost_producers, detail, at_most=0))
    return [*figures, *run.growth, _large_fleet(run, producers, offered), first_read.measure()]


def _quantile(values: Sequence[float], share: float) -> float:
    return sorted(values)[math.ceil(share * len(values)) - 1] if values else math.nan


def _heartbeats(run: load.Run, phase: load.Phase) -> list[float]:
    return [took for at, took, _ in run.log.heartbeats if phase.started <= at <= phase.ended]


def _rate(run: load.Run, phase: load.Phase, name: str, offered: float) -> Figure:
    took, seconds = _heartbeats(run, phase), phase.ended - phase.started
    cores = ", ".join(f"{who} {used / seconds:.2f}" for who, used in phase.cpu_seconds.items())
    detail = f"of {offered:.0f} due; p99 {_quantile(took, 0.99) * 1000:.0f} ms; cores: {cores}"
    return Figure(name, len(took) / seconds, detail, at_least=CARRIED_SHARE * offered)


def _cpu_each(run: load.Run, who: str) -> float:
    return run.phases[0].cpu_seconds[who] / max(len(_heartbeats(run, run.phases[0])), 1)


def _costs(run: load.Run, offered: float) -> list[Figure]:
    log_bytes, updates, in_place = run.phases[0].counters
    log_each = log_bytes / max(len(_heartbeats(run, run.phases[0])), 1)
    return [
        Figure(
            "broker CPU per heartbeat, µs",
            _cpu_each(run, "brokers") * 1e6,
            f"long polls included; replicas: {run.replicas}, {run.broker_bytes >> 20} MiB in all",
        ),
        Figure(
            "database CPU per heartbeat, µs",
            _cpu_each(run, "database") * 1e6,
            f"{in_place / max(updates, 1):.0%} of updates wrote to no index",
        ),
        Figure(
            "write-ahead log per heartbeat, bytes",
            log_each,
            f"{log_each * offered * 86_400 / 1e9:.0f} GB a day, recycled unless archived",
        ),
    ]


def _large_fleet(run: load.Run, producers: int, offered: float) -> Figure:
    scale = LARGE_FLEET / producers
    brokers, database = (_cpu_each(run, who) * offered * scale for who in ("brokers", "database"))
    forecasts = run.refresh_cpu_seconds * LARGE_FLEET / STEP_SECONDS
    return Figure(
        f"cores for {LARGE_FLEET:,}, extrapolated",
        brokers + database + forecasts,
        f"brokers {brokers:.1f} and database {database:.1f} for heartbeats; forecast workers "
        f"{forecasts:.1f}, at {run.refresh_cpu_seconds * 1000:.0f} ms each",
    )
