"""The follow command."""

from __future__ import annotations

import signal
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from kvexport.cli.common import store_option
from kvexport.cli.output import count, print_json, say

if TYPE_CHECKING:
    from kvexport.kafka.follower import Status

_SECONDS = click.FloatRange(0, 86400, min_open=True)


@click.command()
@click.argument("topic")
@click.option("--model", metavar="NAME", required=True, help="The model to update. It must have been exported.")
@click.option("--run", metavar="NAME", help="The training run whose messages to take. [default: the model's]")
@click.option("--interval", type=_SECONDS, default=1.0, help="Seconds between versions. [default: 1]")
@click.option(
    "--kafka-config",
    type=click.Path(exists=True, dir_okay=False, path_type=Path),
    help="librdkafka's settings, such as for TLS and SASL, as lines of NAME=VALUE.",
)
@click.option("--skip-bad", is_flag=True, help="Warn of a bad message and go on, instead of stopping.")
@click.option("--skip-run", "skip_runs", metavar="NAME", multiple=True, help="Pass over this run's messages.")
@click.option("--skip-lost", is_flag=True, help="If Kafka lacks the next offset, go on from its oldest message.")
@click.option("--until-end", is_flag=True, help="Stop at the end of the topic.")
@click.option(
    "--max-row-drop",
    type=float,
    metavar="0..1",
    help="Wait if a table loses more. [default: 0.5]",
)
@click.option("--keep", type=int, metavar="N", help="Prune all but the newest N versions.")
@click.option("--keep-full", type=int, metavar="N", help="Prune all but the newest N full versions.")
@click.option("--keep-for", metavar="TIME", help="Prune versions older than this, such as 30m, 6h or 7d.")
@click.option("--report-every", type=_SECONDS, default=10.0, help="Seconds between reports of the lag. [default: 10]")
@click.option("--json", "as_json", is_flag=True, help="Print each report as a line of JSON.")
@store_option
def follow(topic: str, model: str, store: str | None, kafka_config: Path | None, as_json: bool, **options: Any) -> None:
    """Update a model from a Kafka topic, until stopped.

    TOPIC is kafka://HOST:PORT/NAME. Offsets are stored with the rows, so each message counts once.
    """
    from kvexport.kafka.follower import Follower, FollowOptions
    from kvexport.kafka.settings import read_settings
    from kvexport.store import open_store

    of_stream = {name: options.pop(name) for name in ("interval", "max_row_drop", "keep", "keep_full", "keep_for")}
    settings = read_settings(kafka_config) if kafka_config else {}
    with open_store(store) as opened:
        open_stream = partial(opened.stream, model, **of_stream)
        follower = Follower(topic, open_stream, FollowOptions(settings=settings, **options))
        for stop in (signal.SIGTERM, signal.SIGINT):
            signal.signal(stop, lambda number, frame: follower.stop())
        follower.follow(print_json if as_json else partial(_report, model))


def _report(model: str, status: Status) -> None:
    lag = "unknown" if status.lag is None else f"{status.lag:,}"
    read = f"{count(status.messages, 'message')} read, {status.skipped:,} skipped"
    say(f"{model}: version {status.version} of the run {status.run}; {read}; lag {lag}")
