"""Copies a market to one file, and back into an empty database of either kind."""
