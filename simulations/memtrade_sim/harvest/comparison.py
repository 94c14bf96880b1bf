"""Runs each rule on each workload, and our own again with one setting changed at a time."""

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, replace

from memtrade_producer.harvest.machine import HarvestPolicy
from memtrade_protocol.units import format_duration, format_size
from memtrade_sim.harvest import rules
from memtrade_sim.harvest.service import DAY_SECONDS, SERVICE_BYTES, WORKLOADS, Service
from memtrade_sim.parallel import Progress, run_all

OUR_RULES = ("memtrade", "memtrade+silo")
OTHER_RULES = ("paper", "senpai", "tmo")
RULES = OUR_RULES + OTHER_RULES
RULES_WITH_SILO = ("memtrade+silo", "paper")
SENSITIVITY_FACTORS = (1 / 4, 4)
TARGET_SLOWDOWN = 0.01


@dataclass(frozen=True)
class Trial:
    workload: str
    rule: str
    policy: HarvestPolicy
    seconds: int
    seed: int
    setting: str = ""
    """What differs from the policy that was asked for."""


@dataclass(frozen=True)
class Outcome:
    workload: str
    rule: str
    setting: str
    harvested: float
    """The mean share of the service's memory that was freed."""
    offered: float | None
    """The part of that which had cooled and was for sale; the other rules sell nothing."""
    slowdown: float
    backoffs_per_day: float
    false_alarms_per_day: float
    """Back-offs when the last six seconds had cost less than the rule itself tolerates."""


@dataclass(frozen=True)
class Comparison:
    rules: list[Outcome]
    sensitivity: list[Outcome]
    target_missed: dict[str, list[str]]
    """For each of our rules, the workloads on which it passed 1% slowdown, or harvested less than
    another rule that did not."""


def run_trial(trial: Trial) -> Outcome:
    silo_seconds = trial.policy.cooling_seconds if trial.rule in RULES_WITH_SILO else 0
    service, rule = Service(WORKLOADS[trial.workload], trial.seed, silo_seconds), _rule_for(trial)
    recent: deque[float] = deque(maxlen=rules.INTERVAL_SECONDS)
    lost_seconds, out_bytes, offered_bytes, false_alarms = 0.0, 0, 0, 0
    for _ in range(trial.seconds):
        seen, backoffs = service.step(), rule.backoffs
        recent.append(service.slowdown)
        lost_seconds += service.slowdown
        out_bytes += service.freed_bytes
        rule.act(seen, service)
        if rule.backoffs > backoffs:
            false_alarms += sum(recent) / len(recent) <= rule.tolerated_slowdown
        if isinstance(rule, rules.Memtrade):
            offered_bytes += rule.harvester.offered_bytes
    byte_seconds, days = SERVICE_BYTES * trial.seconds, trial.seconds / DAY_SECONDS
    return Outcome(
        trial.workload,
        trial.rule,
        trial.setting,
        harvested=out_bytes / byte_seconds,
        offered=offered_bytes / byte_seconds if isinstance(rule, rules.Memtrade) else None,
        slowdown=lost_seconds / trial.seconds,
        backoffs_per_day=rule.backoffs / days,
        false_alarms_per_day=false_alarms / days,
    )


def compare(
    workloads: Sequence[str],
    policy: HarvestPolicy,
    seconds: int,
    seed: int,
    *,
    sensitivity: bool = True,
    progress: Progress | None = None,
) -> Comparison:
    trials = [Trial(name, rule, policy, seconds, seed) for name in workloads for rule in RULES]
    for setting, varied in _variations(policy) if sensitivity else []:
        trials += [Trial(name, "memtrade", varied, seconds, seed, setting) for name in workloads]
    outcomes = run_all(run_trial, trials, progress)
    plain = [outcome for outcome in outcomes if not outcome.setting]
    return Comparison(
        plain,
        [outcome for outcome in outcomes if outcome.setting],
        {
            rule: [name for name in workloads if not _is_best(rule, name, plain)]
            for rule in OUR_RULES
        },
    )


def _is_best(rule: str, workload: str, outcomes: list[Outcome]) -> bool:
    harmless = {
        it.rule: it.harvested
        for it in outcomes
        if it.workload == workload and it.slowdown <= TARGET_SLOWDOWN
    }
    return rule in harmless and all(harmless[rule] >= harmless.get(it, 0) for it in OTHER_RULES)


def _rule_for(trial: Trial) -> rules.Rule:
    match trial.rule:
        case "senpai":
            return rules.Senpai()
        case "tmo":
            return rules.Tmo()
        case "paper":
            return rules.Memtrade(replace(trial.policy, rule="p99"))
    return rules.Memtrade(trial.policy)


def _variations(policy: HarvestPolicy) -> list[tuple[str, HarvestPolicy]]:
    chunks = [max(int(policy.chunk_bytes * factor), 1) for factor in SENSITIVITY_FACTORS]
    coolings = [policy.cooling_seconds * factor for factor in SENSITIVITY_FACTORS]
    thresholds = [policy.threshold * factor for factor in SENSITIVITY_FACTORS]
    return [
        *((f"chunk {format_size(it)}", replace(policy, chunk_bytes=it)) for it in chunks),
        *(
            (f"cooling {format_duration(it)}", replace(policy, cooling_seconds=it))
            for it in coolings
        ),
        *((f"threshold {it * 100:g}%", replace(policy, threshold=it)) for it in thresholds),
    ]
