"""The log of what happened to leases, producers and accounts."""
