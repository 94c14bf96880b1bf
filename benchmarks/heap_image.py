"""Writes pages of a real heap to standard output: its own, after parsing the standard library.

Pages of zeros are left out, since they are never sent, compressed or not.
"""

import ast
import sys
import sysconfig
from collections.abc import Iterator
from pathlib import Path

PAGE_BYTES = 4096


def _anonymous_pages() -> Iterator[bytes]:
    mappings = [line.split() for line in Path("/proc/self/maps").read_text().splitlines()]
    with Path("/proc/self/mem").open("rb", buffering=0) as memory:
        for span, permissions, _offset, _device, _inode, *name in mappings:
            if permissions == "rw-p" and name in ([], ["[heap]"]):
                start, end = (int(address, 16) for address in span.split("-"))
                memory.seek(start)
                yield from (memory.read(PAGE_BYTES) for _ in range(start, end, PAGE_BYTES))


def main() -> None:
    sources = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    trees = [ast.parse(source.read_bytes()) for source in sources]
    sys.stdout.buffer.writelines(page for page in _anonymous_pages() if any(page))
    del trees  # They had to live until now.


if __name__ == "__main__":
    main()
