"""One module per command. Each has a Typer `app` and leaves heavy imports to its functions."""
