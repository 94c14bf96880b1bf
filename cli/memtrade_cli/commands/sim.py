"""`memtrade sim`. Simulations are imported late, since they need the extra and load slowly."""

import math
from contextlib import nullcontext
from enum import StrEnum
from functools import partial
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import typer

from memtrade_cli import output
from memtrade_cli.extras import require_extra
from memtrade_cli.flags import Commands, JsonOption, flag
from memtrade_cli.progress import progress_bar
from memtrade_cli.trace_options import SpotFlags, TraceArgument, TraceFlags
from memtrade_protocol.durability import parse_durability
from memtrade_protocol.errors import InvalidInput
from memtrade_protocol.units import MIB, SLAB_BYTES, parse_duration, parse_share, parse_size

if TYPE_CHECKING:
    from memtrade_sim.memory_trace import MemoryTrace
    from memtrade_sim.report import Report, Table

GENERATED_CURVES = 36
Workload = StrEnum("Workload", ["steady", "noisy", "bursty", "daily"])

app = Commands(no_args_is_help=True)


class Output(NamedTuple):
    report: Path | None = flag("FILE", "Also write one HTML page with plots.")
    as_json: JsonOption = False


@app.command()
def forecast(
    traces: TraceFlags,
    out: Output,
    trace: TraceArgument = None,
    horizon: str = flag("DURATION", "The length of a lease.", default="1h"),
    risk: str = flag("SHARE", "How much of what is sold may be revoked.", default="1%"),
    offers: Path | None = flag("FILE", "Write every offer as CSV."),
    seed: int = flag(None, "For the generated fleet.", default=0, min=0),
) -> None:
    """Replay the broker's forecaster over a memory trace, beside simple rules."""
    require_extra("sim")
    from memtrade_sim.forecast import replay_all
    from memtrade_sim.report import check_outputs
    from memtrade_sim.reports.forecast import report, write_offers

    horizon_seconds, risk_share = parse_duration(horizon), parse_share(risk)
    if horizon_seconds <= 0:
        raise InvalidInput(f"a lease cannot last {horizon}; give a --horizon such as 1h")
    check_outputs([offers, out.report], [trace])
    loaded = traces.load(trace, seed)
    _show_read(loaded, out.as_json)
    with progress_bar("Forecasting") as progress:
        replays = replay_all(loaded.machines, horizon_seconds, risk_share, progress)
    if offers:
        write_offers(offers, replays)
    _show(report(loaded, replays, horizon_seconds, risk_share), *out, loaded)


@app.command()
def harvest(
    workload: list[Workload] | None = flag(None, "May be repeated. Default: all four."),
    duration: str = flag("DURATION", "Simulated time.", default="24h"),
    chunk: str = flag("SIZE", "The most to reclaim at once.", default="64MiB"),
    cooling: str = flag("DURATION", "How long memory must stay cold.", default="5m"),
    threshold: str = flag("SHARE", "The slowdown that counts as harm.", default="1%"),
    sensitivity: bool = flag(None, "Also try those three at 1/4 and at 4 times.", default=True),
    seed: int = 0,
    as_json: JsonOption = False,
) -> None:
    """Compare the harvester with the paper's rule, Senpai and TMO on modelled services."""
    from memtrade_producer.harvest.machine import HarvestPolicy
    from memtrade_sim.harvest.comparison import compare
    from memtrade_sim.reports.harvest import report

    seconds = round(parse_duration(duration))
    if not 60 <= seconds <= 30 * 86_400:
        raise InvalidInput(f"cannot simulate {duration}; give a duration from 1m to 30d")
    policy = HarvestPolicy(
        chunk_bytes=parse_size(chunk),
        cooling_seconds=parse_duration(cooling),
        threshold=parse_share(threshold),
    )
    names = [each.value for each in dict.fromkeys(workload or Workload)]
    with progress_bar("Simulating") as progress:
        found = compare(names, policy, seconds, seed, sensitivity=sensitivity, progress=progress)
    _show(report(found, seconds), None, as_json)


@app.command()
def market(
    spots: SpotFlags,
    traces: TraceFlags,
    out: Output,
    trace: TraceArgument = None,
    consumers: str = flag("SHARE", "How many machines, fullest first, consume.", default="50%"),
    keep: str = flag("SHARE", "How much of its median use a consumer owns.", default="100%"),
    producer_memory: list[str] | None = flag("SIZE", "Give each producer this. May be repeated."),
    consumer_memory: str | None = flag("SIZE", "Give every consumer this much."),
    term: str = flag("DURATION", "Of each lease.", default="10m"),
    risk: str = flag("SHARE", "The market's risk.", default="1%"),
    policy: str = flag(None, "The price policy.", default="fixed"),
    seed: int = flag(None, "For what is generated, and the order of requests.", default=0),
) -> None:
    """What a fleet would save if its fullest machines leased their peaks from the others."""
    require_extra("sim")
    from memtrade_broker.pricing.plugins import load_policy
    from memtrade_sim.market import Rules, Split, replay, split_fleet
    from memtrade_sim.market.plan import make_plan
    from memtrade_sim.memory_trace import STEP_SECONDS
    from memtrade_sim.parallel import run_all
    from memtrade_sim.report import check_outputs
    from memtrade_sim.reports.market import describe, report
    from memtrade_sim.spot import choose_spot

    check_outputs([out.report], [trace, spots.spot])
    load_policy(policy)  # So that a mistake in it shows before the slow part.
    term_seconds = math.ceil(parse_duration(term) / STEP_SECONDS) * STEP_SECONDS
    if term_seconds <= 0:
        raise InvalidInput(f"--term cannot be {term}; give a duration such as 10m")
    split = Split(parse_share(consumers), parse_share(keep), term_seconds, parse_share(risk))
    producer_sizes = [_machine_bytes(size) for size in producer_memory or []] or [None]
    consumer_size = _machine_bytes(consumer_memory)
    read = traces.load(trace, seed, machines=40, days=4)
    _show_read(read, out.as_json)
    if not (producer_memory and consumer_memory):
        read.require_sizes()
    prices, price_note = choose_spot(read.days, seed, traces.day_first, **spots._asdict())
    with progress_bar("Forecasting") as progress:
        fleet = split_fleet(read, split, progress)
    rules = Rules(term_seconds, prices, policy, seed=seed)
    with progress_bar("Trading") as progress:
        fleets = [fleet.resized(size, consumer_size) for size in producer_sizes]
        outcomes = run_all(partial(replay, rules=rules), fleets, progress)
    notes = [*read.describe(), price_note, *describe(fleet, split, rules)]
    plan = make_plan(
        fleets[0], outcomes[0], prices.prices_nanousd_per_gib_hour[-1] if spots.spot else None
    )
    _show(report(outcomes, plan, notes, read.dropped), *out, read)


def _machine_bytes(size: str | None) -> int | None:
    size_bytes = None if size is None else parse_size(size)
    if size_bytes is not None and size_bytes < SLAB_BYTES:
        raise InvalidInput(f"a machine of {size} holds no slab; give a size such as 64GiB")
    return size_bytes


@app.command()
def cache(
    out: Output,
    trace: Path | None = typer.Argument(
        None, help="Keys in order: a list, a table, or cache2k's or ARC's. Default: generated."
    ),
    key_column: str | None = flag("COLUMN", "A header, a position from 1, or 0 for whole lines."),
    value_size: str = flag("SIZE", "The room that each key takes.", default="1KiB"),
    requests: int = flag("N", "The most to replay.", default=50_000_000, min=1, max=2 * 10**9),
    seed: int = flag("N", "Picks the sampled keys.", default=0, min=0, max=2**63),
) -> None:
    """Estimate a key trace's miss-ratio curve as a live cache does, and check it against LRU."""
    require_extra("sim")
    from memtrade_sim.cache import compare, generated_keys
    from memtrade_sim.key_trace import KeyTrace, open_key_trace
    from memtrade_sim.report import check_outputs
    from memtrade_sim.reports.cache import report

    check_outputs([out.report], [trace])
    if not 16 <= (value_bytes := parse_size(value_size)) <= 256 * MIB:
        raise InvalidInput(f"no value takes {value_size}; give a --value-size from 16B to 256MiB")
    opened = (
        open_key_trace(trace, key_column)
        if trace
        else nullcontext(KeyTrace("generated", generated_keys(seed)))
    )
    with opened as source, progress_bar("Replaying") as progress:
        found = compare(islice(source.keys, requests), value_bytes, seed, progress)
        is_cut = next(source.keys, None) is not None
    _show(report(trace, source, found, seed, is_cut), *out)


@app.command()
def pricing(
    spots: SpotFlags,
    traces: TraceFlags,
    out: Output,
    supply: str | None = flag("PATH|URL", "A trace of memory use. Default: generated."),
    curves: Path | None = flag("PATH", "Miss-ratio curves. Default: generated."),
    curve_stats: Path | None = flag("PATH", "Twitter's table, if not beside the curves."),
    policy: list[str] | None = flag(
        "POLICY",
        "fixed, fixed:SHARE, revenue, volume, an entry point or file.py:Class. May be repeated. "
        "Default: fixed, revenue and volume.",
    ),
    consumers: int = flag("N", "How many.", default=10_000, min=1, max=1_000_000),
    supply_per_consumer: str = flag("SIZE|trace", "Scale the supply to this mean.", default="1GiB"),
    risk: str = flag("SHARE", "Of revocation.", default="1%"),
    seed: int = 0,
    csv: Path | None = flag("PATH", "Write each step of each policy as CSV."),
) -> None:
    """Compare price policies on the same consumers, supply and spot prices."""
    require_extra("sim")
    from memtrade_sim.miss_curves import generated_miss_curves, read_miss_curves
    from memtrade_sim.pricing.comparison import DEFAULT_POLICIES, compare
    from memtrade_sim.pricing.conditions import replay_conditions
    from memtrade_sim.pricing.trading import objective_of
    from memtrade_sim.report import check_outputs
    from memtrade_sim.reports.pricing import report, write_steps
    from memtrade_sim.spot import choose_spot

    check_outputs([csv, out.report], [supply, spots.spot, curves, curve_stats])
    policies = [it.strip() for it in policy or DEFAULT_POLICIES]
    for spec in policies:
        objective_of(spec)  # So that a mistake in it shows before the slow part.
    mean_bytes = _parse_scale(supply_per_consumer)
    if not 0 < (risk_share := parse_share(risk)) <= 0.5:
        raise InvalidInput(f"--risk cannot be {risk}; give a share above 0 and up to 50%")
    if curves:
        shapes = read_miss_curves(curves, curve_stats)
    elif curve_stats:
        raise InvalidInput("--curve-stats describes curves; name them with --curves")
    else:
        shapes = generated_miss_curves(GENERATED_CURVES, seed)
    trace = traces.load(supply, seed, machines=10, days=4)
    _show_read(trace, out.as_json)
    trace.require_sizes()
    history, price_note = choose_spot(trace.days, seed, traces.day_first, **spots._asdict())
    if history.end_seconds - history.start_seconds < trace.days * 86_400:
        price_note += "; the last price holds until the supply ends"
    with progress_bar("Forecasting the supply") as progress:
        conditions = replay_conditions(trace, history, risk_share, progress)
    with progress_bar("Trading") as progress:
        found = compare(
            conditions, shapes.curves, policies, consumers=consumers,
            supply_per_consumer_bytes=mean_bytes, seed=seed, progress=progress,
        )  # fmt: skip
    if csv:
        write_steps(csv, found)
    notes = [*trace.describe(), price_note, f"{consumers:,} consumers on {shapes.describe()}"]
    dropped = {"supply": trace.dropped, "spot": history.dropped, "curves": shapes.dropped}
    _show(
        report(found, notes, {"consumers": consumers, "seed": seed, "dropped": dropped}),
        *out,
        trace,
    )


def _parse_scale(text: str) -> int | None:
    if text.strip().lower() == "trace":
        return None
    if not MIB <= (size_bytes := parse_size(text)) <= MIB * MIB:
        raise InvalidInput(f"--supply-per-consumer cannot be {text}; give from 1MiB to 1TiB")
    return size_bytes


@app.command()
def durability(
    servers: int = flag("N", "In the fleet.", default=1000, min=1, max=100_000),
    scheme: str = flag("D", "ec:K+R or replicas:N.", "--durability", default="ec:8+2"),
    spare: int = flag("L", "A group's members beyond a stripe's.", default=2, min=0, max=100),
    slabs: int = flag("N", "On an average server.", default=16, min=1),
    failing: str = flag("SHARE", "The servers that fail together.", default="1%"),
    trials: int = flag("N", "Failures to draw.", default=100_000, min=1, max=10_000_000),
    seed: int = 0,
    as_json: JsonOption = False,
) -> None:
    """Compare the broker's placement of stripes with a random one, when servers fail together."""
    require_extra("sim")
    from memtrade_sim.durability import Scenario, compare
    from memtrade_sim.reports.durability import report

    canonical = str(parse_durability(scheme))
    found = compare(Scenario(servers, canonical, spare, slabs, parse_share(failing), trials, seed))
    _show(report(found), None, as_json)


def _show_read(trace: "MemoryTrace", as_json: bool) -> None:
    """Before the slow part, which a short sample does not reach. Beside JSON it goes to stderr."""
    from memtrade_sim.reports.trace import machine_table

    for line in trace.describe():
        output.print_line(line, "dim", stderr=as_json)
    if trace.columns and not as_json:
        _show_table(machine_table(trace))
        output.print_line("")


def _show(
    report: "Report", page: Path | None, as_json: bool, trace: "MemoryTrace | None" = None
) -> None:
    """`trace` has been described already."""
    from memtrade_sim.report import write_page

    said = trace.describe() if trace else []
    if trace:
        from memtrade_sim.reports.trace import with_trace

        report = with_trace(report, trace)
    if page:
        write_page(page, report)
    output.exit_with_json_if(as_json, report.figures)
    notes = [it for it in report.notes if it not in said]
    for note in notes:
        output.print_line(note, "dim")
    for at, table in enumerate([*report.tables, *report.plan]):
        _show_table(table, is_first=not (at or notes))


def _show_table(table: "Table", is_first: bool = False) -> None:
    if not is_first:
        output.print_line("")
    output.print_line(table.title, "bold")
    output.print_table(table.columns, table.rows, right=table.columns[table.label_columns :])
    if table.note:
        output.print_line(table.note.strip(), "dim")
