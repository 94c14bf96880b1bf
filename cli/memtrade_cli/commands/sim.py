"""`memtrade sim`. Each simulation's command has a module of its own."""

import typer

from memtrade_cli.commands.sim_cache import cache
from memtrade_cli.commands.sim_durability import durability
from memtrade_cli.commands.sim_forecast import forecast
from memtrade_cli.commands.sim_harvest import harvest
from memtrade_cli.commands.sim_market import market
from memtrade_cli.commands.sim_pricing import pricing

app = typer.Typer(no_args_is_help=True)
app.command()(forecast)
app.command()(harvest)
app.command()(market)
app.command()(cache)
app.command()(pricing)
app.command()(durability)
