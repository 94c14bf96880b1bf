"""Runs the benchmarks named, or all of them, and prints each figure beside its target."""

import argparse
import dataclasses
import importlib
import json

from rich.console import Console
from rich.table import Table

from benchmarks.figures import Figure

SUITES = [
    "agent_cost",
    "beyond_memory",
    "cache_growth",
    "cache_speed",
    "cache_space",
    "cli_start",
    "fleet",
    "gateway_commands",
    "gateway_footprint",
    "gateway_scaling",
    "gateway_speed",
    "gateway_stall",
    "give_back",
    "hit_ratio",
    "interfaces",
    "placement",
    "pool_costs",
    "pool_hit_ratio",
    "pool_interfaces",
    "pool_speed",
    "region_speed",
    "sim_scaling",
    "swap_rebuild",
    "swap_speed",
    "swap_straggler",
    "swap_traffic",
    "tier_speed",
    "trace_reading",
    "ycsb",
]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("suites", nargs="*", metavar="SUITE", help=", ".join(SUITES))
    parser.add_argument("--json", action="store_true")
    parser.add_argument("--producers", type=int, default=10_000, help="for fleet")
    parser.add_argument("--seconds", type=int, default=45, help="of each leasing phase of fleet")
    only = (
        'rows of interfaces or pool_interfaces, such as "loopback get", of ycsb, such as "E 8", '
        'of gateway_speed, such as "1KiB zipf 16", or of gateway_commands, such as "fixed 1"'
    )
    parser.add_argument("--only", default="", help=only)
    smoke = "run the gateway's suites at a tiny scale, whose figures mean nothing"
    parser.add_argument("--smoke", action="store_true", help=smoke)
    arguments = parser.parse_args()
    if unknown := set(arguments.suites) - set(SUITES):
        parser.error(f"no suite {', '.join(unknown)}; choose from {', '.join(SUITES)}")
    if arguments.producers < 100 or arguments.seconds < 1:
        parser.error("give at least 100 producers and 1 second")
    options = {
        "fleet": {"producers": arguments.producers, "seconds": arguments.seconds},
        "gateway_commands": {"only": arguments.only, "smoke": arguments.smoke},
        "gateway_footprint": {"smoke": arguments.smoke},
        "gateway_scaling": {"smoke": arguments.smoke},
        "gateway_speed": {"only": arguments.only, "smoke": arguments.smoke},
        "gateway_stall": {"smoke": arguments.smoke},
        "interfaces": {"only": arguments.only},
        "pool_interfaces": {"only": arguments.only},
        "ycsb": {"only": arguments.only},
    }

    figures: list[Figure] = []
    for suite in arguments.suites or SUITES:
        with Console(stderr=True).status(f"Measuring {suite}", refresh_per_second=1):
            module = importlib.import_module(f"benchmarks.{suite}")
            figures += module.measure(**options.get(suite, {}))
    if arguments.json:
        print(json.dumps([dataclasses.asdict(it) | {"is_met": it.is_met} for it in figures]))
        return
    table = Table("Measure", "Result", "Target", "", "Detail", box=None)
    for figure in figures:
        verdict = "[green]met" if figure.is_met else "[red]MISSED"
        value = f"{figure.value:,.0f}" if figure.value >= 999.5 else f"{figure.value:.3g}"
        cells = figure.name, value, figure.target, figure.target and verdict
        table.add_row(*cells, figure.detail)
    Console().print(table)


if __name__ == "__main__":
    main()
