"""The forecaster's yield and revocations, beside those of simple rules."""

from pathlib import Path

from memtrade_protocol.units import format_duration, format_size
from memtrade_sim.forecast import OURS, Replay, Score
from memtrade_sim.memory_trace.model import STEPS_PER_DAY, MemoryTrace
from memtrade_sim.report import Plot, Report, Table, write_csv

FIGURES = ["Yield", "Revoked"]
REPORTED_MACHINES = 20
PLANNED_MACHINES = 10


def report(
    trace: MemoryTrace, replays: list[Replay], horizon_seconds: float, risk: float
) -> Report:
    notes = trace.describe()
    if skipped := len(trace.machines) - len(replays):
        notes.append(f"Machines left out as shorter than the warm-up and a lease: {skipped:,}")
    totals = {rule: Score.total(it.scores[rule] for it in replays) for rule in replays[0].scores}
    over_risk = sum(it.scores[OURS].revoked_share > risk for it in replays)
    plan = _plan(trace, replays)
    figures = {
        "yield": totals[OURS].yield_share,
        "revoked": totals[OURS].revoked_share,
        "leases": totals[OURS].leases,
        "machines": len(replays),
        "machines_over_risk": over_risk,
        "simple_rules": [
            {"rule": rule, "yield": score.yield_share, "revoked": score.revoked_share}
            for rule, score in totals.items()
            if rule != OURS
        ],
        "risk": risk,
        "horizon_seconds": horizon_seconds,
        "format": trace.format,
        "dropped": trace.dropped,
        "notes": notes,
        "plan": {"producers": [name for name, _ in plan.rows]},
    }
    title = f"Leases of {format_duration(horizon_seconds)} at a risk of {risk * 100:g}%"
    legend = (
        "Yield is of the memory that stayed free; revoked is of what was offered. "
        f"Machines that alone went over the risk: {over_risk} of {len(replays)}"
    )
    rules = Table(title, ["Rule", *FIGURES], [_row(*it) for it in totals.items()], legend)
    ranked = sorted(replays, key=lambda it: -it.scores[OURS].revoked_share)
    rows = [_row(it.name, it.scores[OURS]) for it in ranked[:REPORTED_MACHINES]]
    worst = Table("The machines with most revoked", ["Machine", *FIGURES], rows)
    plots = [_over_time("The median machine", ranked[len(ranked) // 2])]
    if len(ranked) > 1:
        plots.append(_over_time("The machine with most revoked", ranked[0]))
    return Report("Forecasts", figures, notes, [rules], plots, [worst], [plan])


def _plan(trace: MemoryTrace, replays: list[Replay]) -> Table:
    """The machines whose offers held best: in bytes if all have a size, or else as shares."""
    is_sized = all(it.is_sized for it in trace.machines)
    sizes = {it.name: it.capacity_bytes if is_sized else 1 for it in trace.machines}
    kept = {
        it.name: sizes[it.name] * (score.offered - score.lost) / score.leases
        for it in replays
        if (score := it.scores[OURS]).offered
    }
    first = sorted(kept, key=lambda name: -kept[name])[:PLANNED_MACHINES]
    rows = [[it, format_size(kept[it]) if is_sized else f"{kept[it]:.1%}"] for it in first]
    note = "For the saving at today's price, run memtrade sim market on the same trace."
    return Table("Plan: enrol these first", ["Machine", "Can sell on average"], rows, note)


def _row(label: str, score: Score) -> list[str]:
    return [label, f"{score.yield_share:.2%}", f"{score.revoked_share:.2%}"]


def _over_time(which: str, it: Replay) -> Plot:
    days = [step / STEPS_PER_DAY for step in it.steps]
    lines = {"lowest free": (days, it.actuals * 100), "offered": (days, it.offers * 100)}
    return Plot(f"{which}: {it.name}", "day", "% of memory", lines)


def write_offers(path: Path, replays: list[Replay]) -> None:
    rows = (
        [it.name, step, f"{offer:.9g}", f"{actual:.9g}"]
        for it in replays
        for step, offer, actual in zip(it.steps, it.offers, it.actuals, strict=True)
    )
    write_csv(path, ["machine", "step", "offer", "actual"], rows)
