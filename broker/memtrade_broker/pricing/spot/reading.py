"""Reads a spot history from a file, a folder or an archive."""

from collections import Counter
from collections.abc import Callable, Sequence
from pathlib import Path

from memtrade_broker.files.sources import read_each
from memtrade_broker.pricing.spot.catalog import read_instance_sizes
from memtrade_broker.pricing.spot.ec2 import Ec2
from memtrade_broker.pricing.spot.history import (
    LINUX,
    PER_GIB,
    SpotHistory,
    SpotRecord,
    build_history,
)
from memtrade_broker.pricing.spot.instances import memory_from_name, region_of
from memtrade_broker.pricing.spot.records import records_from_text
from memtrade_protocol.errors import InvalidInput
from memtrade_protocol.units import MIB, parse_size


def read_spot_history(
    path: Path | str,
    zone: str | None = None,
    instance_type: str | None = None,
    instance_memory: int | str | None = None,
    instances: Path | str | None = None,
    product: str = LINUX,
    day_first: bool | None = None,
) -> SpotHistory:
    """The cheapest GiB-hour over time, among the zones and types selected.

    A type's memory is `instance_memory` (bytes, or a size such as `16GiB`), or else comes from
    `instances` (a JSON list of types, or `aws` to ask the API), or else from its name.
    """
    dropped: Counter[str] = Counter()
    records = read_records(path, dropped, day_first)
    types = [instance_type.strip().lower()] if instance_type else _types_in(records)
    if instance_memory is not None:
        memory_of = _stated_memory(instance_memory, types)
    else:
        memory_of = _listed_memory(instances, types, zone or records[0].zone)
    return build_history(records, instance_type, zone, product, memory_of, dropped)


def read_records(
    path: Path | str, dropped: Counter[str], day_first: bool | None = None
) -> list[SpotRecord]:
    """Never empty. What is left out is counted in `dropped`."""
    found, skipped = read_each(
        path, lambda it: records_from_text("".join(it.blocks()), it.name, day_first)
    )
    records = [record for file in found for record in file if record]
    dropped["unreadable"] += sum(map(len, found)) - len(records)
    dropped.update(["file(s) without spot prices"] * len(skipped))
    if records:
        return records
    if dropped["unreadable"]:
        raise InvalidInput(
            f"none of the {dropped['unreadable']:,} rows of {path} has both a time and a price "
            "above zero; check those columns"
        )
    raise InvalidInput(f"{path} holds no spot prices; fetch a longer history")


def _types_in(records: Sequence[SpotRecord]) -> list[str]:
    return sorted({record.instance_type for record in records} - {PER_GIB})


def _stated_memory(memory: int | str, types: Sequence[str]) -> Callable[[str], int | None]:
    size_bytes = parse_size(memory)
    if size_bytes < MIB:
        raise InvalidInput(f"an instance memory of {memory} means bytes; write a size like 16GiB")
    if len(types) > 1:
        raise InvalidInput(
            f"the history has {len(types)} instance types; name the one that has this memory"
        )
    return lambda _: size_bytes


def _listed_memory(
    instances: Path | str | None, types: Sequence[str], zone: str
) -> Callable[[str], int | None]:
    sizes: dict[str, int] = {}
    if str(instances) == "aws":
        sizes = Ec2(region_of(zone.strip().lower())).memory_bytes(types)
    elif instances is not None:
        sizes = read_instance_sizes(instances)
    return lambda name: sizes.get(name) or memory_from_name(name)
