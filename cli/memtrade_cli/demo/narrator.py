"""Tells the demo's story on the terminal."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from rich.console import RenderableType
from rich.padding import Padding
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeElapsedColumn
from rich.table import Table
from rich.text import Text

from memtrade_cli.output import cell, make_console

INDENT = "   "


class Narrator:
    def __init__(self, *, quiet: bool) -> None:
        self._console = make_console()
        self._console.quiet = quiet
        self._steps = 0

    def step(self, title: str) -> None:
        self._steps += 1
        self._console.print(Text.assemble((f"\n{self._steps}. ", "bold cyan"), (title, "bold")))

    def say(self, sentence: str, style: str = "") -> None:
        self._indented(cell(sentence, style))

    def confirm(self, sentence: str) -> None:
        """State something that has just been checked."""
        tick = "✓" if self._console.encoding.startswith("utf") else "OK:"
        self.say(f"{tick} {sentence}", "green")

    def table(self, rows: Sequence[Sequence[object]]) -> None:
        grid = Table.grid(padding=(0, 3))
        for label, *values in rows:
            grid.add_row(cell(label, "cyan"), *map(cell, values))
        self._indented(grid)

    def close(self, sentence: str) -> None:
        self._console.print(f"\n{sentence}")

    @contextmanager
    def progress(self, label: str, total: float | None = None) -> Iterator[Callable[[float], None]]:
        """A bar that pulses if there is no total. Yields the function that advances it."""
        with Progress(
            TextColumn(INDENT + label, markup=False),
            BarColumn(),
            TaskProgressColumn(),
            TimeElapsedColumn(),
            console=self._console,
            # Workloads have a bar in logs too; a bar that only marks a wait leaves no trace.
            transient=total is None,
            disable=self._console.quiet or (total is None and not self._console.is_terminal),
        ) as bar:
            task = bar.add_task(label, total=total)
            yield lambda amount: bar.advance(task, amount)

    def _indented(self, content: RenderableType) -> None:
        self._console.print(Padding.indent(content, len(INDENT)))
