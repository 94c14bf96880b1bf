"""Leased memory as a block device, and as swap."""
