"""What memory costs in each zone."""
