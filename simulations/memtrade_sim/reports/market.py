"""What a fleet's consumers were served and saved, for each size of producer."""

from memtrade_protocol.units import (
    GIB,
    counted,
    format_duration,
    format_rounded_usd,
    format_size,
    format_usd,
)
from memtrade_sim.forecast import WARM_UP_STEPS
from memtrade_sim.market import Fleet, Outcome, Rules, Split
from memtrade_sim.market.plan import Plan
from memtrade_sim.market.replay import STEP_HOURS
from memtrade_sim.memory_trace import STEP_SECONDS
from memtrade_sim.report import Plot, Report, Table

SHOWN_MACHINES = 10


def report(
    outcomes: list[Outcome], plan: Plan, notes: list[str], dropped: dict[str, int]
) -> Report:
    markets = [{k: v for k, v in vars(it).items() if not isinstance(v, list)} for it in outcomes]
    figures = {"notes": notes, "dropped": dropped, "markets": markets, "plan": plan}
    return Report(
        "Market simulation", figures, notes, [_table(outcomes)], _plots(outcomes), plan=_plan(plan)
    )


def _plan(plan: Plan) -> list[Table]:
    def machines(title: str, amount: str, sizes_bytes: dict[str, int], note: str) -> Table:
        rows = [[name, format_size(it)] for name, it in sizes_bytes.items()]
        if len(rows) > SHOWN_MACHINES:
            note += f" {len(rows) - SHOWN_MACHINES:,} more follow; --json lists all."
        return Table(title, ["Machine", amount], rows[:SHOWN_MACHINES], note)

    if not plan.producers:
        return [Table("Plan", ["Machine"], [], "Nothing was leased, so enrolling saves nothing.")]
    price = f"{format_usd(plan.price_nanousd_per_gib_hour)} per GiB-hour"
    which = "today's" if plan.is_price_given else "a typical"
    money = {
        "Memory not bought": plan.owning_nanousd_per_month,
        "Rent paid instead": plan.rent_nanousd_per_month,
        "Saving": plan.saving_nanousd_per_month,
    }
    return [
        machines("Plan: enrol these first, as producers", "Offers on average", plan.producers,
                 f"Their offers cover {plan.covered_share:.0%} of what was leased."),
        machines("Then let these lease their peaks", "Need not own", plan.consumers, ""),
        Table(
            f"The saving at {which} price of {price}",
            ["", "A month"],
            [[name, format_rounded_usd(it)] for name, it in money.items()],
            "Within one company, the rent less the commission goes to its own producers."
            + ("" if plan.is_price_given else " For today's price, pass --spot USD or --spot aws."),
        ),
    ]  # fmt: skip


def describe(fleet: Fleet, split: Split, rules: Rules) -> list[str]:
    notes = [
        f"{counted(len(fleet.consumer_bytes), 'consumer')} and "
        f"{counted(len(fleet.producer_bytes), 'producer')} trade for "
        f"{format_duration(fleet.seconds)}, after a warm-up of "
        f"{format_duration(fleet.warm_up_seconds)}",
        f"A consumer owns {split.kept_share:.0%} of its median use, and leases the rest for "
        f"{format_duration(split.term_seconds)} at a time",
    ]
    if fleet.warm_up_seconds < WARM_UP_STEPS * STEP_SECONDS:
        notes.append("The warm-up is cut short; a trace of 4 days or more gives better forecasts")
    if rules.spot.records and rules.spot.end_seconds - rules.spot.start_seconds < fleet.seconds:
        notes.append("The spot history is shorter than the trading, so its last price holds")
    return notes


def _table(outcomes: list[Outcome]) -> Table:
    def percent(share: float | None, digits: int = 1) -> str | None:
        return None if share is None else f"{share:.{digits}%}"

    figures = [
        {
            "Requests": f"{it.requests:,}",
            "Filled whole": percent(it.filled),
            "Filled in part": percent(it.partly_filled),
            "Need served": percent(it.need_served),
            "Producers' utilisation before": percent(it.utilisation_before),
            "Producers' utilisation after": percent(it.utilisation_after),
            "Slabs revoked": percent(it.revoked, 2),
            "Memory not bought": format_size(it.avoided_bytes),
            "As a share of the fleet's": percent(it.avoided_share),
            "Its cost at spot": format_rounded_usd(it.owning_nanousd),
            "Rent paid instead": format_rounded_usd(it.rent_nanousd),
            "Saving on that cost": percent(it.saving),
        }
        for it in outcomes
    ]
    columns = ["Producers' memory", *(format_size(it.producer_bytes) for it in outcomes)]
    return Table("Results", columns, [[name, *(it[name] for it in figures)] for name in figures[0]])


def _plots(outcomes: list[Outcome]) -> list[Plot]:
    first = outcomes[0].steps
    hours = [step * STEP_HOURS for step in range(len(first))]
    memory = {"needed": (hours, [it.needed_bytes / GIB for it in first])}
    use = {"owners alone": (hours, [100 * it.owner_share for it in first])}
    for outcome in outcomes:
        size = format_size(outcome.producer_bytes)
        memory[f"served, {size} of producers"] = (
            hours,
            [it.served_bytes / GIB for it in outcome.steps],
        )
        use[f"with leases, {size}"] = hours, [100 * it.busy_share for it in outcome.steps]
    return [
        Plot("Consumers' use beyond their own memory", "Hours", "GiB", memory, against_first=True),
        Plot("Utilisation of producers' memory", "Hours", "%", use, against_first=True),
    ]
