"""Twitter's table of cache clusters, whose object sizes and request rates scale the curves."""

import re
from pathlib import Path
from typing import NamedTuple

from memtrade_broker.files.sources import open_sources
from memtrade_broker.files.table import Table
from memtrade_protocol.errors import InvalidInput

_FILE_NAME = re.compile(r"(.*cluster.?stat.*|.*2020mar.*)\.(md|csv|tsv|txt)(\.\w+)?", re.IGNORECASE)
_COLUMNS = ("cluster", "key.?size", "value.?size", "request.?rate")


class Cluster(NamedTuple):
    object_bytes: float | None
    requests_per_second: float | None


def is_statistics(head: str) -> bool:
    lines = head.lower().splitlines()[:60]
    return any(all(re.search(column, line) for column in _COLUMNS) for line in lines)


def clusters_from_text(text: str, name: str) -> dict[str, Cluster]:
    table = Table(name, [text])
    found = [at for column in _COLUMNS for at in table.matching(f"{column}.*")[:1]]
    if len(found) < len(_COLUMNS):
        raise InvalidInput(
            f"{name} is not a table of cache clusters; it needs the columns cluster, key size, "
            "value size and request rate (kqps)"
        )
    rate_unit = 1000 if "kqps" in table.header[found[-1]].lower() else 1
    return {
        str(cluster).strip().lower(): Cluster(
            key + value if key + value > 0 else None,
            round(rate * rate_unit, 6) if rate > 0 else None,
        )
        for part in table.parts(found[:1])
        for cluster, key, value, rate in zip(
            part[found[0]], *(table.numbers(part[at]).tolist() for at in found[1:]), strict=True
        )
    }


def read_statistics(path: Path | str) -> dict[str, Cluster]:
    clusters: dict[str, Cluster] = {}
    for source in open_sources(path):
        clusters |= clusters_from_text("".join(source.blocks()), source.name)
    return clusters


def statistics_beside(path: Path) -> Path | None:
    try:
        files = sorted(path.absolute().parent.iterdir())
    except OSError:
        return None
    return next((it for it in files if _FILE_NAME.fullmatch(it.name) and it.is_file()), None)
