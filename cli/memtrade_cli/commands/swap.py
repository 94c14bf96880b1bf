"""`memtrade swap`. Each of its commands has a module of its own."""

import typer

from memtrade_cli.commands.swap_serve import serve

app = typer.Typer(no_args_is_help=True)
app.command()(serve)
