"""`memtrade sim`. Each simulation's command has a module of its own."""

import typer

from memtrade_cli.commands.sim_harvest import harvest

app = typer.Typer(no_args_is_help=True)
app.command()(harvest)
