"""The machine's NUMA nodes, and which of them the kernel ranks as slower."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from memtrade_producer.kernel import NODES, read_node_sizes, read_number, read_text
from memtrade_protocol.errors import InvalidInput

TIERS = Path("sys/devices/virtual/memory_tiering")
MAX_NODE = 1023

NodeChoice = int | Literal["slow"]


@dataclass(frozen=True)
class Node:
    number: int
    cpus: str
    """As the kernel lists them, such as `0-3,8`. Empty if it has none."""
    tier: int | None
    """Lower is faster."""
    is_slow: bool
    total_bytes: int
    free_bytes: int
    read_latency_ns: int | None
    """The firmware's claim, if it makes one."""


def find_nodes(root: Path) -> list[Node]:
    """Those that have memory."""
    paths = {int(path.name[4:]): path for path in (root / NODES).glob("node[0-9]*")}
    cpus = {number: read_text(path / "cpulist").strip() for number, path in paths.items()}
    tiers = _tiers(root)
    # As in the kernel: every tier down to the last one that has a CPU is fast.
    last_fast_tier = max((tier for node, tier in tiers.items() if cpus.get(node)), default=None)
    nodes = []
    for number, path in sorted(paths.items()):
        sizes, tier = read_node_sizes(path), tiers.get(number)
        if sizes.get("MemTotal"):
            node = Node(
                number=number,
                cpus=cpus[number],
                tier=tier,
                is_slow=tier is not None and last_fast_tier is not None and tier > last_fast_tier,
                total_bytes=sizes["MemTotal"],
                free_bytes=sizes.get("MemFree", 0),
                read_latency_ns=read_number(path / "access0/initiators/read_latency") or None,
            )
            nodes.append(node)
    return nodes


def why_no_slow_tier(nodes: list[Node]) -> str | None:
    if any(node.is_slow for node in nodes):
        return None
    without_cpus = [node for node in nodes if not node.cpus]
    if not nodes:
        cause = "the kernel shows no NUMA nodes"
    elif len(nodes) == 1:
        cause = "all its memory is on one NUMA node"
    elif all(node.tier is None for node in nodes):
        cause = "the kernel does not rank its nodes, which takes Linux 6.1 or later"
    elif without_cpus:
        cause = (
            f"node {without_cpus[0].number} has no CPUs, but the kernel does not rank it as "
            "slower; add it with `daxctl reconfigure-device -m system-ram`, or try a newer kernel"
        )
    else:
        cause = "each of its NUMA nodes has CPUs"
    return f"this machine has no slower tier: {cause}"


def choose_node(choice: NodeChoice, root: Path) -> Node:
    """`slow` is the largest node of the slowest tier."""
    nodes = find_nodes(root)
    if choice == "slow":
        if reason := why_no_slow_tier(nodes):
            raise InvalidInput(f"leave numa_node unset, because {reason}")
        slow_nodes = (node for node in nodes if node.is_slow)
        return max(slow_nodes, key=lambda node: (node.tier, node.total_bytes))
    for node in nodes:
        if node.number == choice:
            return node
    others = ", ".join(str(node.number) for node in nodes)
    remedy = f"set numa_node to one of {others}" if others else "leave numa_node unset"
    raise InvalidInput(f"this machine has no NUMA node {choice} with memory; {remedy}")


def parse_node_choice(value: object) -> NodeChoice | None:
    if value is None:
        return None
    text = str(value).strip().lower()
    if text == "slow":
        return "slow"
    if re.fullmatch(r"[0-9]{1,4}", text) and int(text) <= MAX_NODE:
        return int(text)
    raise ValueError(f"{value!r} is not a NUMA node; give its number, or slow")


def _tiers(root: Path) -> dict[int, int]:
    tiers = {}
    for path in (root / TIERS).glob("memory_tier[0-9]*"):
        for first, last in re.findall(r"(\d+)(?:-(\d+))?", read_text(path / "nodelist")):
            for node in range(int(first), int(last or first) + 1):
                tiers[node] = int(path.name.removeprefix("memory_tier"))
    return tiers
