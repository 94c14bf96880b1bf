"""`memtrade swap`. Each of its commands has a module of its own."""

import typer

from memtrade_cli.commands.swap_on import off, on
from memtrade_cli.commands.swap_serve import serve
from memtrade_cli.commands.swap_status import status

app = typer.Typer(no_args_is_help=True)
app.command()(on)
app.command()(off)
app.command()(status)
app.command()(serve)
