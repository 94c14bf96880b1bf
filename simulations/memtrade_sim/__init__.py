"""Trace readers, and simulations that run the production code on a virtual clock."""
