"""Reads the memory of instance types from a list of them."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from memtrade_broker.files.sources import json_documents, open_sources
from memtrade_protocol.errors import InvalidInput
from memtrade_protocol.units import GIB, MIB


def read_instance_sizes(path: Path | str) -> dict[str, int]:
    """Bytes by type, from `describe-instance-types` or from ec2instances.info's instances.json."""
    sizes = {
        name: size_bytes
        for source in open_sources(path)
        for document in json_documents("".join(source.blocks()), source.name)
        for name, size_bytes in _sizes_in(document)
    }
    if not sizes:
        raise InvalidInput(
            f"{path} lists no instance sizes; save the JSON of aws ec2 describe-instance-types"
        )
    return sizes


def _sizes_in(document: Any) -> Iterator[tuple[str, int]]:
    rows = document.get("InstanceTypes", [document]) if isinstance(document, dict) else document
    for row in rows if isinstance(rows, list) else []:
        try:
            if "MemoryInfo" in row:
                name, size_bytes = row["InstanceType"], int(row["MemoryInfo"]["SizeInMiB"]) * MIB
            else:
                name, size_bytes = row["instance_type"], round(float(row["memory"]) * GIB)
        except (KeyError, TypeError, ValueError, OverflowError):
            continue  # Its prices are counted as of unknown memory size.
        if size_bytes > 0:
            yield str(name).lower(), size_bytes
