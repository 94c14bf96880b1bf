"""Budgets and the worth of a hit, as people type them."""

import re
from decimal import Decimal

from memtrade_protocol.errors import InvalidInput
from memtrade_protocol.units import NANOUSD_PER_USD, parse_duration

Money = str | float | Decimal

# Not `units.parse_usd`, which rounds to nano-dollars: one hit can be worth less than that.
_AMOUNT = re.compile(
    r"(?:us\$|usd|\$)? ?"
    r"(?P<number>[1-9]\d{0,2}(?:,\d{3}){1,5}\.\d*|(?:\d{1,20}(?:\.\d*)?|\.\d+)(?:e[-+]?\d{1,2})?)"
    r" ?(?:\$|usd|dollars?|(?P<cents>¢|c|cents?))?"
    r"(?:(?: ?/ ?| (?:per|an?) )(?P<per>.+))?",
    re.ASCII,
)
_HITS = re.compile(r"([1-9]\d{0,2}(?:,\d{3}){1,4}|[1-9]\d{0,14})? ?([a-z]*?) ?(?:hits?)?", re.ASCII)
_HITS_BY_WORD = {
    "": 1,
    **dict.fromkeys(("k", "thousand"), 10**3),
    **dict.fromkeys(("m", "million"), 10**6),
    **dict.fromkeys(("b", "billion"), 10**9),
}
# The month is the one that clouds bill by.
_HOURS_BY_WORD = {"mo": 730, "month": 730, "y": 8760, "yr": 8760, "year": 8760}
_BUDGET_HINT = 'write one like "$0.05/h" or "$30/month"'
_VALUE_HINT = 'write one like "$0.10/million" or 1e-7'


def parse_budget(budget: Money) -> int:
    """Nano-dollars an hour from `$0.05/h`, `30 USD per month` or bare dollars an hour."""
    nanousd, per = _split(budget, _BUDGET_HINT)
    if per == "m":
        raise InvalidInput(f"{budget!r} could be by the minute or the month; write /min or /month")
    return int(nanousd / _hours(per or "h", budget))


def parse_value_per_hit(value: Money) -> float:
    """Nano-dollars a hit from `$0.10/million`, `1 cent per 1000 hits` or bare dollars a hit."""
    nanousd, per = _split(value, _VALUE_HINT)
    match = _HITS.fullmatch(per or "")
    if match is None or match[2] not in _HITS_BY_WORD:
        raise InvalidInput(f"{value!r} is not for a number of hits; {_VALUE_HINT}")
    return float(nanousd / (int((match[1] or "1").replace(",", "")) * _HITS_BY_WORD[match[2]]))


def _split(money: Money, hint: str) -> tuple[Decimal, str | None]:
    match = _AMOUNT.fullmatch(" ".join(str(money).lower().split()))
    if match is None or not (amount := Decimal(match["number"].replace(",", ""))):
        raise InvalidInput(f"{money!r} is not an amount of dollars above zero; {hint}")
    return amount * NANOUSD_PER_USD / (100 if match["cents"] else 1), match["per"]


def _hours(period: str, budget: Money) -> Decimal:
    if period in _HOURS_BY_WORD:
        return Decimal(_HOURS_BY_WORD[period])
    try:
        seconds = parse_duration(period if period[0].isdigit() else f"1{period}")
    except InvalidInput:
        seconds = 0
    if not seconds or period.isdigit():
        raise InvalidInput(f"{budget!r} is not for a length of time; {_BUDGET_HINT}")
    return Decimal(seconds) / 3600
