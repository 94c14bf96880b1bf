"""Readers of recorded workloads, for the demo and for simulations."""
