"""`memtrade sim durability`."""

from typing import TYPE_CHECKING, Annotated

import typer

from memtrade_cli import output
from memtrade_cli.amounts import format_chance
from memtrade_cli.extras import needs_extra
from memtrade_cli.flags import JsonOption
from memtrade_protocol.durability import parse_durability
from memtrade_protocol.units import counted, parse_share

if TYPE_CHECKING:
    from memtrade_sim.durability import Comparison, Outcome


def durability(
    servers: Annotated[int, typer.Option(metavar="N", min=1, max=100_000)] = 1000,
    scheme: Annotated[
        str, typer.Option("--durability", metavar="D", help="ec:K+R or replicas:N.")
    ] = "ec:8+2",
    spare: Annotated[
        int, typer.Option(metavar="L", min=0, max=100, help="A group's members beyond a stripe's.")
    ] = 2,
    slabs: Annotated[int, typer.Option(metavar="N", min=1, help="On an average server.")] = 16,
    failing: Annotated[
        str, typer.Option(metavar="SHARE", help="The servers that fail together.")
    ] = "1%",
    trials: Annotated[int, typer.Option(metavar="N", min=1, max=10_000_000)] = 100_000,
    seed: int = 0,
    as_json: JsonOption = False,
) -> None:
    """Compare the broker's placement of stripes with a random one, when servers fail together."""
    with needs_extra("sim"):
        from memtrade_sim.durability import Scenario, compare

    canonical = str(parse_durability(scheme))
    found = compare(Scenario(servers, canonical, spare, slabs, parse_share(failing), trials, seed))
    if as_json:
        output.print_json(found)
    else:
        _print(found)


def _print(found: "Comparison") -> None:
    scenario = found.scenario
    output.print_line(
        f"{counted(found.stripes, 'stripe')} of {scenario.durability} on "
        f"{counted(scenario.servers, 'generated server')}; {found.failing_servers:,} failing "
        f"together in each of {counted(scenario.trials, 'trial')}",
        "bold",
    )
    interval = f"{found.confidence:.0%} interval"
    figures = ["Any loss", interval, "Formula", "Stripes a loss", "Most slabs"]
    rows = [["random", *_figures(found.random)], ["CodingSets", *_figures(found.coding_sets)]]
    output.print_table(["Placement", *figures], rows, right=figures)


def _figures(outcome: "Outcome") -> list[object]:
    return [
        format_chance(outcome.loss_probability),
        " to ".join(map(format_chance, outcome.loss_probability_interval)),
        format_chance(outcome.formula_loss_probability),
        outcome.stripes_per_loss and f"{outcome.stripes_per_loss:.1f}",
        outcome.most_slabs_on_a_server,
    ]
