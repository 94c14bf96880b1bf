"""Generated NUMA nodes and tiering settings, laid out as Linux 6.12 has them."""

from memtrade_producer.tiering import knobs
from memtrade_protocol.units import GIB

OWNERS_SETTINGS = {
    knobs.DEMOTION: "false",
    knobs.BALANCING: "1",
    knobs.WATERMARKS: "10",
    knobs.PROMOTION_LIMIT: "65536",
}


def set_node(machine, number, *, cpus="", total=4 * GIB, free=2 * GIB, inactive_file=0):
    sizes = {"MemTotal": total, "MemFree": free, "Active(file)": 0, "Inactive(file)": inactive_file}
    lines = (f"Node {number} {name}: {size >> 10:>12} kB" for name, size in sizes.items())
    machine.write(f"sys/devices/system/node/node{number}/meminfo", "\n".join(lines))
    machine.write(f"sys/devices/system/node/node{number}/cpulist", cpus)


def set_tier(machine, tier, nodes):
    machine.write(f"sys/devices/virtual/memory_tiering/memory_tier{tier}/nodelist", nodes)


def add_slow_node(machine):
    """Node 0 has the CPUs, and node 1 is slow."""
    set_node(machine, 0, cpus="0-3")
    set_node(machine, 1)
    set_tier(machine, 4, "0")
    set_tier(machine, 22, "1")
    machine.write("proc/sys/kernel/random/boot_id", "first")
    for knob, value in OWNERS_SETTINGS.items():
        machine.write(knob, value)


def settings_of(machine):
    return {knob: knobs.read_knob(machine.root, knob) for knob in knobs.KNOBS}
