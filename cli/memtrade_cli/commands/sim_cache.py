"""`memtrade sim cache`."""

from contextlib import nullcontext
from dataclasses import asdict
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from memtrade_cli import output
from memtrade_cli.extras import needs_extra
from memtrade_cli.flags import JsonOption, ReportOption
from memtrade_cli.progress import progress_bar
from memtrade_protocol.errors import InvalidInput
from memtrade_protocol.units import MIB, format_size, parse_size

if TYPE_CHECKING:
    from memtrade_sim.cache import Comparison
    from memtrade_sim.key_trace import KeyTrace

TITLE = "The estimated miss-ratio curve against exact LRU"
COLUMNS = ["Size", "Keys", "Exact LRU", "Estimate", "Error"]
SHOWN_SHARES = (0.01, 0.03, 0.1, 0.2, 0.4, 0.6, 0.8, 1.0)
MAX_VALUE_BYTES = 256 * MIB


def cache(
    trace: Annotated[
        Path | None,
        typer.Argument(
            metavar="[TRACE]",
            help="Keys in request order: a list, a table, or cache2k's or ARC's format. "
            "Default: a generated trace.",
        ),
    ] = None,
    key_column: Annotated[
        str | None,
        typer.Option(metavar="COLUMN", help="A header, a position from 1, or 0 for whole lines."),
    ] = None,
    value_size: Annotated[
        str, typer.Option(metavar="SIZE", help="The room that each key takes.")
    ] = "1KiB",
    requests: Annotated[
        int, typer.Option(min=1, max=2_000_000_000, metavar="N", help="The most to replay.")
    ] = 50_000_000,
    seed: Annotated[
        int, typer.Option(min=0, max=2**63, metavar="N", help="Picks the sampled keys.")
    ] = 0,
    report: ReportOption = None,
    as_json: JsonOption = False,
) -> None:
    """Estimate a key trace's miss-ratio curve as a live cache does, and check it against LRU."""
    with needs_extra("sim"):
        from memtrade_sim.cache import compare, generated_keys
        from memtrade_sim.key_trace import KeyTrace, open_key_trace
        from memtrade_sim.report import check_report_path

    check_report_path(report, trace)
    if not 16 <= (value_bytes := parse_size(value_size)) <= MAX_VALUE_BYTES:
        raise InvalidInput(f"no value takes {value_size}; give a --value-size from 16B to 256MiB")
    opened = (
        open_key_trace(trace, key_column)
        if trace
        else nullcontext(KeyTrace("generated", generated_keys(seed)))
    )
    with opened as source, progress_bar("Replaying") as progress:
        found = compare(islice(source.keys, requests), value_bytes, seed, progress)
        is_cut = next(source.keys, None) is not None
    name = f"{trace} ({source.format})" if trace else "A generated trace, since none was given"
    notes = _notes(name, source, found, value_bytes, is_cut)
    if report:
        with needs_extra("sim"):
            _write_report(report, notes, found)
    if as_json:
        about = {"trace": trace, "format": source.format, "truncated": is_cut, "seed": seed}
        output.print_json(about | {"dropped": dict(source.dropped)} | asdict(found))
        return
    for note in notes:
        output.print_line(note)
    output.print_table(COLUMNS, _rows(found), right=COLUMNS)
    output.print_line("")
    output.print_report(_errors(found))


def _notes(
    name: str, source: "KeyTrace", found: "Comparison", value_bytes: int, is_cut: bool
) -> list[str]:
    reasons = ", ".join(f"{count:,} {reason}" for reason, count in source.dropped.items())
    files = source.files
    return [
        f"{name}: {found.requests:,} requests for {found.keys:,} keys, "
        f"at {format_size(value_bytes)} each.",
        *([f"Joined {len(files):,} files, from {files[0]} to {files[-1]}."] if files[1:] else []),
        *([f"Dropped rows: {reasons}."] if reasons else []),
        *(["The rest of the trace was left out; raise --requests to use it."] if is_cut else []),
        f"Miss ratios, estimated from {found.sampled_keys:,} keys ({found.sample_rate:.1%}):",
    ]


def _rows(found: "Comparison") -> list[list[str]]:
    nearest = (
        min(found.curve, key=lambda point: abs(point.size_keys - share * found.keys))
        for share in SHOWN_SHARES
    )
    return [
        [
            format_size(point.size_bytes),
            f"{point.size_keys:,}",
            f"{point.exact_miss_ratio:.4f}",
            f"{point.estimated_miss_ratio:.4f}",
            f"{point.error:.4f}",
        ]
        for point in dict.fromkeys(nearest)
    ]


def _errors(found: "Comparison") -> dict[str, str]:
    return {
        "Mean error": f"{found.mean_error:.4f}",
        "Mean error, sizes on a log scale": f"{found.mean_error_log:.4f}",
        "Largest error": f"{found.max_error:.4f}",
    }


def _write_report(path: Path, notes: list[str], found: "Comparison") -> None:
    from memtrade_sim.report import Plot, Table, write_report

    sizes_mib = [point.size_bytes / MIB for point in found.curve]
    lines = {
        "Exact LRU": (sizes_mib, [point.exact_miss_ratio for point in found.curve]),
        "Estimate": (sizes_mib, [point.estimated_miss_ratio for point in found.curve]),
    }
    tables = [
        Table("Miss ratios", COLUMNS, _rows(found)),
        Table("Errors", ["Measure", "Error"], list(_errors(found).items())),
    ]
    plots = [
        Plot("Miss ratio by size", "Cache size (MiB)", "Miss ratio", lines, against_first=True),
        Plot(
            "The same on a log scale",
            "Cache size (MiB)",
            "Miss ratio",
            lines,
            log_x=True,
            against_first=True,
        ),
    ]
    write_report(path, TITLE, notes, tables, plots)
