"""Named leases that many workers use at once."""
