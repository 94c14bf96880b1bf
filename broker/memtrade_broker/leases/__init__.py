"""Leases: placing them, keeping them filled, and ending them."""
