"""The log of what happened to leases and producers."""
