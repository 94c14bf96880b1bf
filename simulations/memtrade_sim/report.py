"""One self-contained HTML page of tables and plots. Every string is shown as text."""

import base64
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


def check_report_path(path: Path | None, *inputs: Path | None) -> None:
    """Call it first, so that a long run is not lost to a mistyped folder."""
    if path and (path.is_dir() or not path.parent.is_dir()):
        raise InvalidInput(f"cannot write to {path}; name a file in a folder that exists")
    if path and path.exists() and any(it and it.exists() and it.samefile(path) for it in inputs):
        raise InvalidInput(
            f"{path} is an input, and the report would replace it; name another file"
        )


def write_report(
    path: Path, title: str, notes: Iterable[str], tables: Iterable[Table], plots: Iterable[Plot]
) -> None:
    parts = [
        '<!doctype html><html lang="en"><meta charset="utf-8">',
        '<meta name="viewport" content="width=device-width, initial-scale=1">',
        f"<title>{escape(title)}</title><style>{STYLE}</style><h1>{escape(title)}</h1>",
        *(f"<p>{escape(note)}</p>" for note in notes),
        *map(_table_html, tables),
        *map(_plot_html, plots),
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
    return f"<section><h2>{escape(table.title)}</h2><table>{''.join(rows)}</table></section>"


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
