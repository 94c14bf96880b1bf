"""A comparison as a table, as plots and as a CSV of its steps."""

import csv
from collections.abc import Iterable
from pathlib import Path

import numpy as np

from memtrade_broker.pricing.book import Floats
from memtrade_protocol.units import GIB, NANOUSD_PER_USD, SLAB_BYTES, format_size, format_usd
from memtrade_sim.memory_trace.model import STEP_SECONDS, STEPS_PER_DAY
from memtrade_sim.pricing.comparison import Comparison
from memtrade_sim.report import Plot, Table

COLUMNS = ["Policy", "$/GiB-h", "Volume", "Revenue", "Hit ratio", "Saving", "Distance", "Shortfall"]
LEGEND = (
    "The price and the saving against spot are those of the median step. Distance is from each "
    "step's best price in hindsight for the policy's objective, and shortfall is the share of "
    "that objective given up."
)
CSV_COLUMNS = [
    "policy",
    "step",
    "seconds",
    "spot_nanousd_per_gib_hour",
    "price_nanousd_per_gib_hour",
    "best_price_nanousd_per_gib_hour",
    "offered_slabs",
    "wanted_slabs",
    "sold_slabs",
    "revenue_nanousd",
    "hit_ratio",
]


def summary(found: Comparison) -> Table:
    rows = [
        [
            it.policy,
            f"{it.price_nanousd_per_gib_hour / NANOUSD_PER_USD:.6f}",
            format_size(it.volume_bytes),
            format_usd(_to_cents(it.revenue_nanousd)),
            f"{it.hit_ratio:.1%}",
            *(None if x is None else f"{x:.1%}" for x in (it.saving, it.distance, it.shortfall)),
        ]
        for it in found.outcomes
    ]
    return Table("Policies", COLUMNS, rows)


def _to_cents(amount_nanousd: int) -> int:
    return round(amount_nanousd, -7) if amount_nanousd >= NANOUSD_PER_USD else amount_nanousd


def plots(found: Comparison) -> list[Plot]:
    days = np.arange(len(found.conditions.offered_slabs)) / STEPS_PER_DAY
    runs = found.steps.items()

    def plot(title: str, unit: str, lines: Iterable[tuple[str, Floats]], scale: float) -> Plot:
        return Plot(title, "day", unit, {name: (days, ys * scale) for name, ys in lines})

    usd, gib = 1 / NANOUSD_PER_USD, SLAB_BYTES / GIB
    prices = [(name, it.prices) for name, it in runs]
    spot = found.conditions.spot_nanousd_per_gib_hour.astype(np.float64)
    sold = [
        *((name, it.sold_slabs) for name, it in runs),
        ("offered", found.conditions.offered_slabs),
    ]
    paid = [(name, np.cumsum(it.paid_nanousd, dtype=np.float64)) for name, it in runs]
    against_best = (
        plot(
            f"{it.policy} against the best price for {it.objective}",
            "$ per GiB-hour",
            [("best", found.best[it.objective].prices), ("posted", found.steps[it.policy].prices)],
            usd,
        )
        for it in found.outcomes
    )
    return [
        plot("Price", "$ per GiB-hour", [*prices, ("spot", spot)], usd),
        plot("Volume", "GiB", sold, gib),
        plot("Revenue so far", "$", paid, usd),
        plot("Mean hit ratio", "%", [(name, it.hit_ratios) for name, it in runs], 100),
        *against_best,
    ]


def write_steps(path: Path, found: Comparison) -> None:
    conditions = found.conditions
    with path.open("w", newline="", encoding="utf-8", errors="replace") as file:
        writer = csv.writer(file)
        writer.writerow(CSV_COLUMNS)
        for outcome in found.outcomes:
            steps, best = found.steps[outcome.policy], found.best[outcome.objective]
            # A spreadsheet would run a name such as =x.py:A as a formula.
            name = f"'{outcome.policy}" if outcome.policy[0] in "=+-@" else outcome.policy
            for step, paid_nanousd in enumerate(steps.paid_nanousd):
                amounts = (
                    conditions.spot_nanousd_per_gib_hour[step],
                    steps.prices[step],
                    best.prices[step],
                    conditions.offered_slabs[step],
                    steps.wanted_slabs[step],
                    steps.sold_slabs[step],
                    paid_nanousd,
                )
                hit_ratio = f"{steps.hit_ratios[step]:.6f}"
                writer.writerow([name, step, step * STEP_SECONDS, *map(int, amounts), hit_ratio])
