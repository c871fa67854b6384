"""The mirror command."""

from __future__ import annotations

import os
import signal
import sys
import time
from typing import TYPE_CHECKING

import click

from kvexport.cli.output import count, print_json, printable, say, size

if TYPE_CHECKING:
    from kvexport.mirror.model import Mirrored


@click.command()
@click.argument("source")
@click.argument("target")
@click.option("--model", metavar="NAME", help="Only this model. [default: all]")
@click.option("--follow", is_flag=True, help="Go on until stopped, and ride out failures.")
@click.option(
    "--interval",
    type=click.FloatRange(0, 86400, min_open=True),
    default=1.0,
    help="Seconds between passes. [default: 1]",
)
@click.option("--replace", is_flag=True, help="Discard what the target has of --model, even if the source lacks it.")
@click.option("--metrics-port", type=click.IntRange(1, 65535), metavar="N", help="Serve the lag for Prometheus.")
@click.option("--metrics-host", default="127.0.0.1", metavar="ADDRESS", help="Where to serve it. [default: 127.0.0.1]")
@click.option("--json", "as_json", is_flag=True, help="Print the result as JSON, one line for each model.")
def mirror(
    source: str,
    target: str,
    model: str | None,
    follow: bool,
    interval: float,
    replace: bool,
    metrics_port: int | None,
    metrics_host: str,
    as_json: bool,
) -> None:
    """Keep a copy of an LMDB or RocksDB store up to date.

    SOURCE and TARGET are stores. One of them may instead be in object storage, such as s3://BUCKET/PREFIX.
    """
    if replace and (follow or not model):
        raise click.UsageError("--replace needs --model, and cannot go with --follow")
    # A mirror may be killed at any point, so there is no reason to wait for a transfer or a stalled server.
    for stop in (signal.SIGTERM, signal.SIGINT):
        signal.signal(stop, lambda number, frame: os._exit(0 if follow else 128 + number))

    from kvexport.mirror.metrics import serve_metrics
    from kvexport.mirror.store import Mirror

    running, first = Mirror(source, target, model), True
    if metrics_port:
        serve_metrics(running, metrics_host, metrics_port)
    failures: set[str] = set()
    while True:
        started, earlier, failures = time.monotonic(), failures, set()
        for outcome in running.update(replace=replace):
            if isinstance(outcome, Exception):
                failures.add(str(outcome))
                if str(outcome) not in earlier:
                    click.echo(printable(f"{'Will try again' if follow else 'Error'}: {outcome}"), err=True)
            elif outcome.changed or first:
                print_json(outcome) if as_json else say(_described(outcome))
        if not follow:
            sys.exit(1 if failures else 0)
        if earlier and not failures:
            click.echo("The mirror is up to date again.", err=True)
        first = False
        time.sleep(max(0, started + interval - time.monotonic()))


def _described(result: Mirrored) -> str:
    state = f"{count(result.versions, 'version')}, {'none' if result.live is None else result.live} is live"
    work = f"sent {count(result.objects_sent, 'object')} ({size(result.bytes_sent)}), removed {result.objects_removed}"
    return f"{result.model}: {state}; {work if result.changed else 'up to date'}"
