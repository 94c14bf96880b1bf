"""One file, in each shape that a reader may want: text, JSON or a table."""

import re
from collections import defaultdict
from collections.abc import Iterator
from functools import cached_property
from itertools import chain
from typing import Any

from memtrade_broker.files.sources import Source, WrongKind, is_json, json_documents
from memtrade_broker.files.table import Table
from memtrade_sim.memory_trace.readings import machine_of_file


class File:
    """Any reader may look at `head` and the table's header. One then reads on."""

    def __init__(self, source: Source, decimal: str | None) -> None:
        self.name, self.machine, self.decimal = source.name, machine_of_file(source.name), decimal
        rest = source.blocks()
        self.blocks = chain([first := next(rest, "")], rest)
        self.head, self.is_json = first[: 1 << 16], is_json(first[: 1 << 16])
        if re.match(r"(?i)\s*<(!doctype|html|\?xml)", self.head):
            raise WrongKind(f"{self.name} is a web page or XML; export the data as CSV or JSON")

    def lines(self) -> Iterator[str]:
        return (it for block in self.blocks for it in block.replace("\xa0", " ").split("\n"))

    def sections(self, header_line: str) -> Iterator[tuple[str, str]]:
        """Of a file that has several tables: a header, and some of the rows under it."""
        header = ""
        for block in self.blocks:
            pieces, bodies = [header, *re.split(header_line, block)], defaultdict(list)
            for header, body in zip(pieces[::2], pieces[1::2], strict=True):
                bodies[header].append(body)
            yield from ((it, "".join(bodies[it])) for it in bodies if it)

    def documents(self) -> list[Any]:
        """Lists are opened."""
        found = json_documents("".join(self.blocks), self.name)
        return [it for each in found for it in (each if isinstance(each, list) else [each])]

    @cached_property
    def table(self) -> Table:
        if not self.is_json:
            return Table(self.name, self.blocks, self.decimal)
        records = []
        for document in self.documents():
            match document:
                case {"labels": [*_], "data": [*_]} | {"result": {"labels": [*_], "data": [*_]}}:
                    chart = document if "labels" in document else document["result"]  # netdata's.
                    names, rows = [*map(str, chart["labels"])], chart["data"]
                    records += [
                        dict(zip(names, it, strict=False)) for it in rows if type(it) is list
                    ]
                case dict() if not any(isinstance(it, dict | list) for it in document.values()):
                    records.append(document)
                case _:
                    raise WrongKind(
                        f"{self.name} is JSON, but not from Prometheus, CloudWatch, sadf or "
                        "netdata, nor a list of flat records; export it as one of those, or as CSV"
                    )
        return Table.of_records(self.name, records)
