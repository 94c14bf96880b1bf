"""How the keys of a shared lease are divided among its stores."""

PARTITIONS = 256


def partition_prefix(number: int, generation: int) -> str:
    """What a partition's keys start with, such as `3f.12:`. No prefix starts with another."""
    return f"{number:02x}.{generation}:"
