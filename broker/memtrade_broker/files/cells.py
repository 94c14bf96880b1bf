"""Columns of numbers and of times. One that can be read in two ways is refused."""

import re
import unicodedata
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from memtrade_protocol.errors import InvalidInput

Floats = NDArray[np.float64]

_QUANTITY = re.compile(
    r"(?:\$|usd)? ?([-+]?[.,]?\d[\d.,]*(?:e[-+]?\d+)?) ?(%|[kmgt]i?b?|b|bytes)?(?: ?(?:\$|usd))?"
)
# By decimal mark: a number whose other mark, if any, groups thousands.
_NUMBER = {
    mark: re.compile(rf"[-+]?(\d*|[1-9]\d{{0,2}}([{other}]\d{{3}})+)([{mark}]\d*)?(e[-+]?\d+)?")
    for mark, other in (".,", ",.")
}
_YEAR_LAST = re.compile(r"(?<![\d:])(\d\d?)([-/.]) ?(\d\d?)\2 ?(\d{4}|\d\d)(?!\d)")
_HAS_DATE = re.compile(r"\d{4}[-/.]\d|JAN|FEB|MA[RY]|APR|JU[NL]|AUG|SEP|OCT|NOV|DEC")
_ZONE = re.compile(r"\b(?:(?:UTC|GMT)(?=[-+]\d)|(?!OCT|SEPT|SAT)(UTC|[A-Z]{2,4}T)\b)")
# pandas knows no zone by its abbreviation. Any other shifts a whole machine, and changes no share.
_ZONE_HOURS = {"BST": 1, "CET": 1, "CEST": 2, "EET": 2, "EEST": 3, "JST": 9, "EST": -5, "EDT": -4,
               "CST": -6, "CDT": -5, "MST": -7, "MDT": -6, "PST": -8, "PDT": -7}  # fmt: skip
_SPREADSHEET_DAY_OF_1970 = 25_569


def distinct(cells: Any) -> tuple[NDArray[np.intp], list[str]]:
    """For each cell its position among the distinct ones, and those as stripped text."""
    codes, found = pd.factorize(np.asarray(cells, object))
    texts = [str(it).strip(' \t\xa0\0"') for it in found]
    return codes % (len(texts) + 1), texts + [""] * bool((codes < 0).any())


def split_quantity(cell: str) -> tuple[str, str]:
    """The digits and the lower-cased unit of a cell such as '1,5 GiB'; empty if it is neither."""
    plain = unicodedata.normalize("NFKC", cell).lower()
    found = _QUANTITY.fullmatch(re.sub(r"(?<=\d)[ '\u2019](?=\d{3})|^'", "", plain))
    return (found[1], found[2] or "") if found else ("", "")


def decimal_mark(numerals: Iterable[str]) -> str | None:
    """The mark that most numerals prove: 1,5 proves a comma, but 1,500 nothing."""
    lead = sum(
        bool(_NUMBER["."].fullmatch(it)) - bool(_NUMBER[","].fullmatch(it)) for it in numerals
    )
    return "." if lead > 0 else "," if lead < 0 else None


def quantities(cells: Any, where: str, usual_mark: str | None = None) -> tuple[Floats, Any]:
    """Each cell's number, or NaN, and its unit."""
    codes, texts = distinct(cells)
    numerals, units = np.array([split_quantity(it) for it in texts], object).reshape(-1, 2).T
    mark = decimal_mark(numerals) or usual_mark
    doubts = (it for it in numerals if re.search("[.,]", it) and _NUMBER["."].fullmatch(it))
    if mark is None and (doubt := next(doubts, None)):
        raise InvalidInput(
            f"{where}: the mark in {doubt} may be for decimals or thousands; save the file "
            "with no thousands separators, or for a memory trace pass --decimal point or comma"
        )
    mark, grouping = ",." if mark == "," else ".,"
    valid = [it if _NUMBER[mark].fullmatch(it) and len(it) < 99 else "" for it in numerals]
    numbers = np.array([it.replace(grouping, "").replace(",", ".") or "nan" for it in valid], float)
    return np.where(np.isfinite(numbers), numbers, np.nan)[codes], units[codes]


@dataclass
class Calendar:
    """Reads times. Whether 03/04/2025 has the day first is settled by all the dates it sees."""

    day_first: bool | None = None
    # A date that was read with the month first while the order was still open.
    open_date: str | None = None

    def seconds(self, cells: Any, *, is_date: bool = False) -> Floats:
        """Unix seconds, and NaN for a cell that is no time. A time without a zone is UTC.

        `is_date` says that a whole number is no time from a start, but may be a spreadsheet's day.
        """
        if pd.api.types.is_numeric_dtype(cells):
            return _from_numbers(np.asarray(cells, float), is_date)
        codes, texts = distinct(cells)
        if 2 * sum(bool(split_quantity(it)[0]) for it in texts[:50]) >= len(texts[:50]) and not any(
            map(_YEAR_LAST.match, texts[:50])
        ):
            return _from_numbers(quantities(texts, "a time", ".")[0], is_date)[codes]
        seconds = _parse([it.removesuffix(" UTC") for it in texts], "ISO8601")
        rest = np.flatnonzero(np.isnan(seconds))
        seconds[rest] = _parse(self._respelled([texts[at] for at in rest]), "mixed")
        return seconds[codes]

    def _respelled(self, texts: list[str]) -> list[str]:
        """With the year first, as pandas would otherwise swap a day and a month to fit."""
        dates = [it for it in map(_YEAR_LAST.search, texts) if it and int(it[1]) != int(it[3])]
        # Nobody puts the month first with points.
        proof = next((it for it in dates if it[2] == "." or max(int(it[1]), int(it[3])) > 12), None)
        if self.day_first is None and proof:
            self.day_first = int(proof[3]) <= 12
        elif self.day_first is None and dates:
            self.open_date = dates[0][0]
        day_first = self.day_first

        def year_first(date: re.Match[str]) -> str:
            day, month = (date[1], date[3]) if day_first else (date[3], date[1])
            if int(month) > 12:
                raise InvalidInput(
                    f"the date {date[0]} does not have the {'day' if day_first else 'month'} "
                    "first, as other dates or --dates say; write all dates as 2025-04-03"
                )
            return f"{'20' * (len(date[4]) == 2)}{date[4]}-{month:0>2}-{day:0>2}"

        def offset(zone: re.Match[str]) -> str:
            return f"{_ZONE_HOURS.get(zone[1], 0):+03}00" if zone[1] else ""

        dated = (_ZONE.sub(offset, _YEAR_LAST.sub(year_first, it.upper())) for it in texts)
        return [it.replace("_", " ") if _HAS_DATE.search(it) else "" for it in dated]


def _parse(texts: list[str], spelling: str) -> Floats:
    moments = pd.to_datetime(pd.Index(texts, object), format=spelling, utc=True, errors="coerce")
    seconds = moments.as_unit("ms").asi8 / 1000
    return np.where(seconds >= 0, seconds, np.nan)  # A date without a year is in the year 1.


def _from_numbers(numbers: Floats, is_date: bool) -> Floats:
    """Unix time in any unit, time from a start, 20250313120000, or a spreadsheet's days."""
    known = numbers[np.isfinite(numbers)]
    typical = np.sort(known)[len(known) // 2] if len(known) else 0
    if re.fullmatch(r"20\d\d[01]\d[0-3]\d(\d{4}|\d{6})?", f"{typical:.0f}") and known.min() > 2e7:
        return _parse([f"{it:.0f}".ljust(14, "0") for it in numbers], "%Y%m%d%H%M%S")
    has_days = len(known) and (is_date or (known % 1).any())
    if has_days and 36_526 <= known.min() <= known.max() <= 55_000:  # 2000 to 2050.
        return np.round((numbers - _SPREADSHEET_DAY_OF_1970) * 86_400)
    return numbers / next((1000**it for it in range(3) if typical < 1e11 * 1000**it), 10**9)
