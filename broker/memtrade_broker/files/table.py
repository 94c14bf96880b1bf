"""Finds a table's separator and header, and reads its rows with pandas, a part at a time."""

import csv
import io
import re
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from itertools import chain
from typing import Any

import numpy as np
import pandas as pd

from memtrade_broker.files.cells import Floats, decimal_mark, quantities, split_quantity
from memtrade_broker.files.sources import WrongKind
from memtrade_protocol.errors import InvalidInput

# In order of preference: beside one of the others, a comma may be a decimal comma.
SEPARATORS = ";\t|,"
SAMPLE_LINES = 100
NO_VALUE = ["", "-", "NaN", "nan", "NA", "N/A", "n/a", "#N/A", "null", "NULL", "None", "undefined"]
# Comments, Excel's hint, and the fences and rules of Markdown and of the AWS CLI.
DECORATION = re.compile(r'\n(?:"?#(?:[ \t].*)?|"?sep=.*|```.*|[-+|=: ]{3,})(?=\n|\Z)')
_VALUE = re.compile(r"[-+$]?\d[\d.,:/ TZ+-]*[a-zA-Z%]{0,3}|(?i:n/a|nan|null)")
_USUAL_NAME = re.compile("time|date|host|mem|key|size|ratio|price", re.IGNORECASE)


class Table:
    """Columns are known by position. A table without a header has empty names."""

    def __init__(self, name: str, blocks: Iterable[str], decimal: str | None = None) -> None:
        self.name, self._blocks = name, iter(blocks)
        *lines, rest = (next(self._blocks, "") + "\n").split("\n", SAMPLE_LINES)
        self.separator = _separator(lines)
        rows = {at: self._split(line) for at, line in enumerate(lines)}
        data = {
            at: it for at, it in rows.items() if any(it) and not DECORATION.match("\n" + lines[at])
        }
        at = _header_line(rows, list(data.values()))
        self.sample = [row for line, row in data.items() if line > at]
        width = len(rows[at]) if at >= 0 else _commonest(map(len, self.sample))
        self.header = [" ".join(it.lstrip("#").split()) for it in rows.get(at, [""] * width)]
        self._header_text = f"\n{lines[at]}\n" if at >= 0 and width > 1 else "\n\n"
        self._start = "\n".join([*lines[at + 1 :], rest])
        self.decimal = (
            decimal
            or decimal_mark(split_quantity(cell)[0] for row in self.sample for cell in row[:50])
            or ("." if self.separator == "," else None)
        )
        # Rows with more cells than the header. They are left out, as their cells have shifted.
        self.overlong_rows = 0

    @classmethod
    def of_records(cls, name: str, records: list[Any]) -> "Table":
        return cls(name, [pd.DataFrame(records, dtype=object).to_csv(index=False)], ".")

    def matching(self, pattern: str) -> list[int]:
        """The columns whose names match, once in lower case and with a space between words."""
        names = (" ".join(re.findall(r"[^\W_]+|%", it.lower())) for it in self.header)
        return [at for at, name in enumerate(names) if re.fullmatch(pattern, name)]

    def find(
        self,
        headers: Mapping[str, Sequence[str]],
        needed: Mapping[str, str] | None = None,
        taken: Collection[int | None] = (),
    ) -> dict[str, int]:
        """Each role's column, by the first of its patterns that a header matches.

        A role in `needed` must have exactly one, and is given with a header to suggest.
        """
        columns: dict[str, int] = {}
        for role, patterns in headers.items():
            choices = ({*self.matching(it)} - {*taken, *columns.values()} for it in patterns)
            found = sorted(next(filter(None, choices), ()))
            if (usual := (needed or {}).get(role)) and not found:
                raise WrongKind(f"{self.name} has no {role} column; give it the header {usual}")
            if usual and len(found) > 1:
                both = f"columns {found[0] + 1} and {found[1] + 1} may both be the {role}"
                raise InvalidInput(f"{self.name}: {both}; keep one, with the header {usual}")
            if found:
                columns[role] = found[0]
        return columns

    def mostly(self, at: int, test: Callable[[str], object]) -> bool:
        cells = self.cells(at)[:9]
        return 2 * sum(map(bool, map(test, map(str.lower, cells)))) > len(cells)

    def cells(self, at: int) -> list[str]:
        """A column's first cells, without the empty ones."""
        return [row[at] for row in self.sample if at < len(row) and row[at] not in NO_VALUE]

    def parts(self, texts: Collection[int | None] = ()) -> Iterator[pd.DataFrame]:
        """Read once. The columns in `texts` stay text, whatever they look like."""
        width = len(self.header)
        for block in chain([self._start], self._blocks):
            block = DECORATION.sub("", f"\n{block}".replace(self._header_text, "\n"))
            frame = self._parse(block.rstrip("\n") + "\n", texts)
            fitting = frame[frame.pop(width).isna()].dropna(how="all")
            self.overlong_rows += len(frame.dropna(how="all")) - len(fitting)
            if width > 1 and any(self.header) and not pd.api.types.is_numeric_dtype(fitting[0]):
                for row in fitting[fitting[0].isin(self.header)].head().to_numpy():
                    if row[1] in self.header:
                        raise InvalidInput(
                            f"{self.name} has a second header with other columns; "
                            "put each table in a file of its own, and name their folder"
                        )
            if len(fitting):
                yield fitting

    def quantities(self, cells: pd.Series) -> tuple[Floats, Any]:
        """A column's numbers, and each cell's unit unless none has one."""
        where = f"{self.name}, column {self.header[cells.name] or cells.name + 1}"
        if cells.dtype.kind not in "fiu":
            numbers, units = quantities(cells, where, self.decimal)
            return numbers, units if units.any() else None
        if self.decimal is None:
            quantities(self.cells(cells.name), where)  # pandas took any point for a decimal one.
        return np.where(np.isfinite(cells), cells, np.nan), None

    def numbers(self, cells: pd.Series) -> Floats:
        return self.quantities(cells)[0]

    def _split(self, line: str) -> list[str]:
        line = line.replace("\t", " ").strip() if self.separator == " " else line
        try:
            cells = next(csv.reader([line], delimiter=self.separator, skipinitialspace=True), [])
        except csv.Error as error:
            raise InvalidInput(f"{self.name} is not a table ({error}); save it as CSV") from error
        return [it.strip(' \t\xa0"') for it in cells]

    def _parse(self, block: str, texts: Collection[int | None]) -> pd.DataFrame:
        columns = range(len(self.header) + 1)
        try:
            # The block opens with an empty line, so a long first row is not taken for an index.
            frame = pd.read_csv(
                io.BytesIO(block.replace("\0", "").encode(errors="backslashreplace")),
                sep=r"\s+" if self.separator == " " else self.separator,
                names=columns,
                dtype={at: object for at in columns if at in texts},
                na_values={at: [""] if at in texts else NO_VALUE for at in columns},
                keep_default_na=False,
                decimal="," if self.decimal == "," else ".",
                skipinitialspace=True,
                skip_blank_lines=False,
                on_bad_lines="skip",
                low_memory=False,
            )
        except (ValueError, OverflowError) as error:
            cause = "a quote that is never closed" if "EOF" in str(error) else f"a fault ({error})"
            raise InvalidInput(f"{self.name} has {' '.join(cause.split())}; correct it") from error
        if skipped := block.count("\n") - len(frame):
            self.overlong_rows += skipped - "".join(block.split('"')[1::2]).count("\n")
        return frame


def _commonest(values: Iterable[int]) -> int:
    counts = Counter(values)
    return max(counts, key=lambda value: (counts[value], value), default=0)


def _separator(lines: list[str]) -> str:
    """The one that splits most lines alike; a space, only if no other splits a third of them."""
    bare = [re.sub(r'"[^"]*"|(?<=[,;])\t(?=\S)', "q", it) for it in lines if re.search(r"\w", it)]
    alike = {
        mark: max(Counter(it.count(mark) for it in bare if mark in it).values(), default=0)
        for mark in SEPARATORS
    }
    best = max(SEPARATORS, key=lambda mark: alike[mark])
    return best if 3 * alike[best] > len(bare) else " "


def _header_line(rows: dict[int, list[str]], data: list[list[str]]) -> int:
    """The fullest row of distinct words, which a title or a row of units is not. -1 if none."""
    usual = _commonest(sum(map(bool, row)) for row in data)

    def likeness(at: int) -> tuple[int, int]:
        usual_names = sum(map(bool, map(_USUAL_NAME.search, rows[at])))
        return min(len(set(rows[at]) - {""}), usual), usual_names

    def is_wordy(row: list[str]) -> bool:
        # Machines may be known by number.
        return row[0].lower() in ("time", "timestamp") or not any(map(_VALUE.fullmatch, row))

    least = max(usual - 1, min(usual, 2), 1)
    full = [at for at, row in rows.items() if sum(map(bool, row)) >= least]
    first_values = [at for at in full if not is_wordy(rows[at])]
    # Words far down among the values are a failed sample.
    wordy = [at for at in full if is_wordy(rows[at]) and sum(it < at for it in first_values) < 6]
    return max(wordy, key=likeness, default=-1)
