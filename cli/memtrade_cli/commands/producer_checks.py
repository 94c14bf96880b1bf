"""`memtrade producer doctor`, `profile` and `undo`: the commands that need no running agent."""

import logging
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from rich.progress import BarColumn, Progress, TextColumn
from rich.table import Table

from memtrade_cli import output
from memtrade_cli.amounts import format_price
from memtrade_cli.commands import producer_stores
from memtrade_cli.commands.producer_options import StateDirOption
from memtrade_cli.flags import ConfigOption, JsonOption, TokenOption, UrlOption
from memtrade_cli.interrupts import interrupt_on_termination
from memtrade_cli.output import cell
from memtrade_protocol.errors import InvalidInput
from memtrade_protocol.units import (
    NANOUSD_PER_USD,
    format_duration,
    format_size,
    parse_duration,
    parse_usd,
)

if TYPE_CHECKING:
    from memtrade_producer.profile.profiler import Profile

DEFAULT_WINDOWS = "1m,5m,30m"
STATUS_STYLES = {"ok": "green", "note": "dim", "warning": "yellow", "failure": "bold red"}

KernelRootOption = Annotated[
    Path | None, typer.Option(metavar="DIR", help="Where proc/ and sys/ are. Default: /.")
]

FabricOption = Annotated[
    list[str] | None,
    typer.Option(
        "--fabric",
        metavar="KIND:NAME",
        help="Serve over host, rdma, dax or ivshmem as well as TCP; may be repeated.",
    ),
]


def doctor(
    swap: Annotated[
        str | None, typer.Option(metavar="SETTING", help="Check a swap setting, like zram:4GiB.")
    ] = None,
    fabric: FabricOption = None,
    store_server: producer_stores.ServerOption = None,
    store_user: producer_stores.UserOption = None,
    store_cgroup: producer_stores.SubtreeOption = None,
    store_tls_certificate: producer_stores.CertificateOption = None,
    store_tls_key: producer_stores.KeyOption = None,
    store_tls_ca: producer_stores.AuthorityOption = None,
    state_dir: StateDirOption = None,
    kernel_root: KernelRootOption = None,
    as_json: JsonOption = False,
    url: UrlOption = None,
    token: TokenOption = None,
    config: ConfigOption = None,
) -> None:
    """Say what this machine supports, and how to fix what it lacks. Changes nothing."""
    from memtrade_producer.doctor import examine
    from memtrade_producer.service.files import find_config, load_settings

    settings = load_settings(
        find_config(config, state_dir),
        swap=swap,
        fabrics=fabric or None,
        state_dir=state_dir,
        store_server=store_server,
        store_user=store_user,
        store_cgroup=store_cgroup,
        store_tls_certificate=store_tls_certificate,
        store_tls_key=store_tls_key,
        store_tls_ca=store_tls_ca,
        kernel_root=kernel_root,
        url=url,
        token=token,
    )
    findings = examine(settings)
    can_run = all(finding.status != "failure" for finding in findings)
    if as_json:
        output.print_json({"can_run": can_run, "findings": findings})
    else:
        grid = Table.grid(padding=(0, 2))
        grid.add_column(no_wrap=True)
        grid.add_column(style="cyan", no_wrap=True)
        grid.add_column(overflow="fold")
        for it in findings:
            grid.add_row(cell(it.status, STATUS_STYLES[it.status]), cell(it.name), cell(it.detail))
            if it.fix:
                grid.add_row("", "", cell(f"Fix: {it.fix}", "bold"))
        output.make_console().print(grid)
    if not can_run:
        raise typer.Exit(1)


def profile(
    cgroup: Annotated[
        list[str] | None, typer.Option(metavar="PATH", help="A cgroup. May be repeated.")
    ] = None,
    unit: Annotated[
        list[str] | None, typer.Option(metavar="NAME", help="A systemd unit. May be repeated.")
    ] = None,
    pid: Annotated[
        list[int] | None,
        typer.Option("--pid", metavar="PID", help="A process and its children. May be repeated."),
    ] = None,
    windows: Annotated[
        list[str] | None,
        typer.Option(
            "--windows",
            "--window",
            metavar="DURATIONS",
            help=f"How long memory must stay untouched. Default: {DEFAULT_WINDOWS}.",
        ),
    ] = None,
    price: Annotated[
        str | None,
        typer.Option(metavar="USD", help="Per GiB-hour. Default: the broker's, or else 0.0004."),
    ] = None,
    kernel_root: KernelRootOption = None,
    as_json: JsonOption = False,
    url: UrlOption = None,
    token: TokenOption = None,
    config: ConfigOption = None,
) -> None:
    """Measure idle memory and its worth, reclaiming nothing. Default: the whole machine."""
    from memtrade_producer.profile import profiler
    from memtrade_producer.profile.earnings import find_tariff
    from memtrade_producer.profile.scope import Scope
    from memtrade_producer.service.files import find_config, load_settings

    settings = load_settings(find_config(config), kernel_root=kernel_root, url=url, token=token)
    windows_seconds = _parse_windows(windows or [DEFAULT_WINDOWS])
    scope = Scope(cgroup or [], unit or [], pid or [], settings.kernel_root)
    tariff = find_tariff(settings, None if price is None else parse_usd(price))
    total_seconds = max(windows_seconds)
    bar = Progress(
        BarColumn(),
        TextColumn("{task.description}"),
        console=output.make_console(stderr=True),
        auto_refresh=False,
        transient=True,
        disable=not sys.stderr.isatty(),
    )
    task = bar.add_task("", total=total_seconds)

    def show_progress(elapsed_seconds: float) -> None:
        left = format_duration(round(total_seconds - elapsed_seconds))
        text = f"{left} left; Ctrl-C reports what is known so far"
        bar.update(task, completed=elapsed_seconds, description=text, refresh=True)

    with interrupt_on_termination(), bar:
        found = profiler.profile(scope, windows_seconds, tariff, show_progress)
    if as_json:
        output.print_json(found)
    else:
        _print_profile(found)


def _parse_windows(lists: list[str]) -> list[float]:
    seconds = [parse_duration(word) for text in lists for word in text.split(",") if word.strip()]
    if not seconds or min(seconds) <= 0:
        raise InvalidInput(f"a window must last some time; write --windows {DEFAULT_WINDOWS}")
    return seconds


def _print_profile(found: "Profile") -> None:
    ending = "" if found.is_complete else " (ended early)"
    output.print_line(f"Idle memory in {found.scope}{ending}", "bold")
    columns = ["Idle for", "Anonymous", "File", "Per month"]
    rows = [
        (
            format_duration(window.window_seconds),
            f"{format_size(window.anonymous_idle_bytes)} of {format_size(window.anonymous_bytes)}",
            f"{format_size(window.file_idle_bytes)} of {format_size(window.file_bytes)}",
            f"${window.earnings_nanousd_per_month / NANOUSD_PER_USD:,.2f}",
        )
        for window in found.windows
    ]
    output.print_table(columns, rows, right=columns[1:])
    tariff = found.tariff
    output.print_line(
        f"Earnings are for memory that is always leased, less {tariff.commission * 100:g}% "
        f"commission, at {format_price(tariff.price_nanousd_per_gib_hour)} ({tariff.source})."
    )
    for note in found.notes:
        output.print_line(note)


def undo(
    state_dir: Annotated[
        Path | None,
        typer.Option(metavar="DIR", help="The agent's. Default: ~/.local/state/memtrade/producer."),
    ] = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only list the changes.")] = False,
    kernel_root: KernelRootOption = None,
    as_json: JsonOption = False,
    config: ConfigOption = None,
) -> None:
    """Undo the changes to this machine that a stopped or killed agent left behind."""
    from memtrade_producer.journal import Journal, UndoReport
    from memtrade_producer.service.files import find_config, load_settings
    from memtrade_producer.settings import ProducerSettings
    from memtrade_producer.state import StateDirectory

    try:
        settings = load_settings(
            find_config(config, state_dir), state_dir=state_dir, kernel_root=kernel_root
        )
    except InvalidInput:
        if state_dir is None:
            raise
        # A mistake in some other setting must not keep a limit in place.
        settings = ProducerSettings.model_construct(
            state_dir=state_dir, kernel_root=kernel_root or Path("/")
        )
    logging.getLogger("memtrade_producer").setLevel(logging.ERROR)  # The report says it all.
    report = UndoReport()
    if settings.state_dir.exists():
        with StateDirectory(settings.state_dir) as state:
            journal = Journal(state.path, settings.kernel_root)
            if dry_run:
                report.left = [f"would undo {change}" for change in reversed(journal.changes)]
            else:
                report = journal.undo_all()
    if as_json:
        output.print_json(report)
    else:
        lines = [f"undid {change}" for change in report.undone] + report.left
        for line in lines or [f"nothing to undo in {settings.state_dir}"]:
            output.print_line(line)
    if report.left and not dry_run:
        raise typer.Exit(1)
