"""The flags that describe a page store, which `swap on`, `swap serve` and `run` share."""

from typing import Annotated

import typer

from memtrade_cli.flags import option

DurabilityOption = Annotated[
    str | None,
    option(
        "D",
        "ec:K+R, replicas:N or disk:PATH. Default: the cheapest that outlives a producer.",
        "--durability",
    ),
]
PoolOption = Annotated[
    str, option("SIZE", "Keep this much of the newest pages here, compressed.", "--pool")
]
RemoteOption = Annotated[
    str | None,
    option("SIZE", "Lease room for only this much; older pages go to the spill file.", "--remote"),
]
SpillOption = Annotated[
    str,
    option(
        "PATH",
        "Where pages go if the lease cannot hold them: a directory, a new file, auto, or none.",
        "--spill",
    ),
]
CompressOption = Annotated[
    bool, typer.Option("--compress/--no-compress", help="Compress pages before encrypting them.")
]
PrefetchOption = Annotated[
    bool, typer.Option("--prefetch/--no-prefetch", help="Read ahead along the trend of reads.")
]
DurationOption = Annotated[
    str | None,
    option("DURATION", "The term. Default: long enough to move every page to disk.", "--duration"),
]
TimeoutOption = Annotated[
    str | None,
    option("DURATION", "A producer that is silent this long is down. Default: 2s.", "--timeout"),
]
PatienceOption = Annotated[
    str | None,
    option("DURATION", "How long I/O waits for producers to return. Default: 60s.", "--patience"),
]
NameOption = Annotated[str, typer.Option("--name", help="A label for lists and bills.")]
QueueOption = Annotated[
    str | None, option("DURATION", "How long to wait for supply at the start.", "--queue")
]
