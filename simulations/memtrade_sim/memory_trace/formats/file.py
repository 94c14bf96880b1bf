"""One file, in each shape that a reader may want: text, JSON or a table."""

import re
from functools import cached_property
from itertools import chain
from typing import Any

from memtrade_broker.files.sources import Source, WrongKind, is_json, json_documents
from memtrade_broker.files.table import Table
from memtrade_sim.memory_trace.readings import machine_of_file


class File:
    """Any reader may look at `head`, `documents` and the table's header. One then reads on."""

    def __init__(self, source: Source, decimal: str | None) -> None:
        self.name, self.machine, self.decimal = source.name, machine_of_file(source.name), decimal
        rest = source.blocks()
        self._first = next(rest, "")
        self.blocks, self._rest = chain([self._first], rest), rest
        self.head = self._first[: 1 << 16].replace("\xa0", " ")
        self.is_json = is_json(self.head)
        if re.match(r"(?i)\s*<(!doctype|html|\?xml)", self.head):
            raise WrongKind(f"{self.name} is a web page or XML; export the data as CSV or JSON")

    @cached_property
    def text(self) -> str:
        return "".join(self.blocks).replace("\xa0", " ")

    @cached_property
    def documents(self) -> list[Any]:
        """Lists are opened. Empty unless the file is JSON."""
        found = json_documents(self.text, self.name) if self.is_json else ()
        return [it for each in found for it in (each if isinstance(each, list) else [each])]

    @cached_property
    def table(self) -> Table:
        if not self.is_json:
            return Table(self.name, chain([self._first], self._rest), self.decimal)
        records = []
        for document in self.documents:
            match document:
                case {"result": {"labels": [*names], "data": [*rows]}} | {
                    "labels": [*names],
                    "data": [*rows],
                }:  # netdata's.
                    records += [
                        dict(zip(map(str, names), it, strict=False))
                        for it in rows
                        if isinstance(it, list)
                    ]
                case dict() if not any(isinstance(it, dict | list) for it in document.values()):
                    records.append(document)
                case _:
                    raise WrongKind(
                        f"{self.name} is JSON, but not from Prometheus, CloudWatch, sadf or "
                        "netdata, nor a list of flat records; export it as one of those, or as CSV"
                    )
        return Table.of_records(self.name, records)
