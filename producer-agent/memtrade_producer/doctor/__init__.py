"""`memtrade producer doctor`: what this machine supports, and how to fix what it lacks.

It only reads, and needs no privileges.
"""

from memtrade_producer.doctor import agent, memory, stores, swapping, tiers
from memtrade_producer.doctor.finding import Finding
from memtrade_producer.settings import ProducerSettings

__all__ = ["Finding", "examine"]


def examine(settings: ProducerSettings) -> list[Finding]:
    root = settings.kernel_root
    findings = [
        memory.machine(root),
        memory.cgroups(root),
        memory.reclaim(root),
        memory.pressure(root),
        memory.oom_killer(root),
        swapping.swap(settings),
        swapping.setting(settings),
        swapping.silo(settings),
        swapping.zram(root),
        memory.huge_pages(root),
        memory.damon(root),
        agent.privileges(root),
        agent.locked_memory(root),
        agent.cgroup_manager(root),
        agent.slabd(),
        *stores.examine(settings),
        *tiers.examine(settings),
    ]
    return [*findings, agent.broker(settings)] if settings.url else findings
