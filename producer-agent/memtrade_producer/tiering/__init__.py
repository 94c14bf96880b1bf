"""Tiered memory: NUMA nodes that are slower than the rest, and the kernel's use of them."""
