"""What a simulation found, and the same as one HTML page. Every string is shown as text."""

import base64
import csv
import io
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from html import escape
from pathlib import Path
from typing import Any

from memtrade_protocol.errors import InvalidInput

STYLE = """
body { font: 16px/1.5 system-ui, sans-serif; color: #1f2933; max-width: 56rem; margin: 2rem auto;
       padding: 0 1rem; }
h2 { font-size: 1.15rem; margin: 2rem 0 0.5rem; }
p { color: #52606d; margin: 0.25rem 0; }
section { overflow-x: auto; }
table { border-collapse: collapse; font-variant-numeric: tabular-nums; }
th, td { padding: 0.3rem 0 0.3rem 1.5rem; text-align: right; border-bottom: 1px solid #e4e7eb; }
th:first-child, td:first-child { padding-left: 0; text-align: left; }
img { width: 100%; }
"""


@dataclass(frozen=True)
class Table:
    title: str
    columns: Sequence[str]
    rows: Sequence[Sequence[object]]
    note: str = ""
    label_columns: int = 1
    """The first columns, which hold names and not amounts."""


@dataclass(frozen=True)
class Plot:
    title: str
    x_label: str
    y_label: str
    lines: Mapping[str, tuple[Any, Any]]
    """The xs and ys of each line, by its label."""
    log_x: bool = False
    against_first: bool = False
    """The first line is drawn wide, to show under others that match it, and the axis from 0."""


@dataclass(frozen=True)
class Report:
    title: str
    figures: object
    """The same findings for a program to read."""
    notes: Sequence[str]
    tables: Sequence[Table]
    plots: Sequence[Plot] = ()
    details: Sequence[Table] = ()
    """Too long for a terminal, so only on the page."""
    plan: Sequence[Table] = ()
    """What to do next, with which both the page and the terminal end."""


def check_outputs(outputs: Iterable[Path | None], inputs: Iterable[Path | str | None]) -> None:
    """Call it first, so that a long run is not lost to a mistyped folder."""
    taken = [Path(it) for it in inputs if it]
    for path in filter(None, outputs):
        if path.is_dir() or not path.parent.is_dir():
            raise InvalidInput(f"cannot write to {path}; name a file in a folder that exists")
        for other in taken:
            both_exist = path.exists() and other.exists()
            if path.samefile(other) if both_exist else path.resolve() == other.resolve():
                raise InvalidInput(f"{path} is named twice and would be overwritten; rename one")
        taken.append(path)


def write_csv(path: Path, columns: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """The first cell of a row is a user's name for something, which must not run as a formula."""
    from memtrade_broker.reports.spreadsheets import as_text

    with path.open("w", newline="", encoding="utf-8", errors="replace") as file:
        writer = csv.writer(file)
        writer.writerow(columns)
        writer.writerows([as_text(str(name)), *rest] for name, *rest in rows)


def write_page(path: Path, report: Report) -> None:
    title = report.title
    parts = [
        '<!doctype html><html lang="en"><meta charset="utf-8">',
        '<meta name="viewport" content="width=device-width, initial-scale=1">',
        f"<title>{escape(title)}</title><style>{STYLE}</style><h1>{escape(title)}</h1>",
        *(f"<p>{escape(note)}</p>" for note in report.notes),
        *map(_table_html, [*report.tables, *report.details]),
        *map(_plot_html, report.plots),
        *map(_table_html, report.plan),
        "</html>\n",
    ]
    try:
        path.write_text("\n".join(parts), encoding="utf-8", errors="replace")
    except OSError as error:
        raise InvalidInput(f"cannot write to {path}: {error.strerror}") from error


def _table_html(table: Table) -> str:
    def row(tag: str, cells: Sequence[object]) -> str:
        texts = ("-" if cell is None else escape(str(cell)) for cell in cells)
        return f"<tr>{''.join(f'<{tag}>{text}</{tag}>' for text in texts)}</tr>"

    rows = [row("th", table.columns), *(row("td", cells) for cells in table.rows)]
    body = f"<table>{''.join(rows)}</table><p>{escape(table.note)}</p>"
    return f"<section><h2>{escape(table.title)}</h2>{body}</section>"


def _plot_html(plot: Plot) -> str:
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    # A label may hold dollar signs, which would otherwise start a formula.
    with rc_context({"text.parse_math": False, "axes.formatter.use_mathtext": False}):
        figure = Figure(figsize=(9, 3.6), layout="constrained")
        axes = figure.subplots()
        drawn = [axes.plot(xs, ys, linewidth=1.4)[0] for xs, ys in plot.lines.values()]
        axes.set(xlabel=plot.x_label, ylabel=plot.y_label)
        if plot.against_first:
            drawn[0].set(linewidth=4.5, color="#cbd2d9")
            axes.set_ylim(bottom=0)
        if plot.log_x:
            axes.set_xscale("log")
            axes.xaxis.set_major_formatter("{x:g}")
            axes.xaxis.set_minor_formatter("")
        axes.grid(alpha=0.25)
        axes.spines[["top", "right"]].set_visible(False)
        figure.legend(drawn, list(plot.lines), loc="outside right upper", frameon=False)
        picture = io.BytesIO()
        figure.savefig(picture, format="png", dpi=160, metadata={"Software": None})
    source = f"data:image/png;base64,{base64.b64encode(picture.getvalue()).decode()}"
    title = escape(plot.title)
    return f'<section><h2>{title}</h2><img alt="{title}" src="{source}"></section>'
