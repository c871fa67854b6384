"""Commands that move data between checkpoints and stores."""

from __future__ import annotations

import os
import signal
import sys
import time
from contextlib import suppress
from itertools import islice
from typing import TYPE_CHECKING, Any

import click

import kvexport
from kvexport.checkpoints.options import ReadOptions
from kvexport.checkpoints.remote import without_secrets
from kvexport.cli.common import HELD_BACK, flags_of, given, reporting, version_option
from kvexport.cli.output import count, print_json, print_table, printable, say, size
from kvexport.cli.progress import progress_display
from kvexport.options import ContentOptions, ExportOptions, PublishOptions, RunOptions, SelectOptions, UpdateOptions

if TYPE_CHECKING:
    from kvexport.commands.inspect import Inspected, Inspection
    from kvexport.writer.report import Report

_MOST_TABLES_SHOWN = 40

export_flags = flags_of(SelectOptions, ContentOptions, UpdateOptions, PublishOptions, RunOptions, ReadOptions)
model_option = click.option("--model", metavar="NAME", help="The model to export to. [default: from the source's name]")


@click.command()
@click.argument("source")
@reporting
@flags_of(SelectOptions, ContentOptions, ReadOptions)
def inspect(source: str, store: str | None, as_json: bool, **options: Any) -> None:
    """Show what a checkpoint holds, and what an export would do with it.

    With --store, also whether it would fit there. Nothing is written.
    """
    from kvexport.commands.inspect import inspect

    found = inspect(source, ExportOptions(**given(options)), store)
    if as_json:
        print_json(found)
        return
    say(f"{found.source}: {found.format}" + (f", step {found.step}" if found.step is not None else ""))
    rows = ((_name(e), e.kind, e.dtype, list(e.shape), size(e.nbytes), _decision(e)) for e in found.entries)
    print_table(("NAME", "KIND", "DTYPE", "SHAPE", "SIZE", "EXPORT"), rows)
    _print_keys(found)
    chosen = [entry for entry in found.entries if not entry.left_out]
    tables = sum(entry.kind == "table" for entry in chosen)
    for outcome, reasons in (("fail", found.refusals), ("be stored, but not go live", found.holds)):
        for reason in reasons:
            say(f"An export would {outcome}: {reason}")
    if found.refusals:
        return
    room = "" if found.estimated_bytes is None else f"; about {size(found.estimated_bytes)} in the store"
    say(
        f"An export would take {count(tables, 'table')} and {count(len(chosen) - tables, 'tensor')} "
        f"({size(sum(entry.nbytes for entry in chosen))}), and leave out {len(found.entries) - len(chosen)}{room}."
    )


@click.command()
@click.argument("source")
@model_option
@reporting
@export_flags
def export(source: str, model: str | None, store: str | None, as_json: bool, **options: Any) -> None:
    """Store a checkpoint as a new version, and make it live.

    Exit status 3 means that it is stored, but that a check or a hold kept it from going live.
    """
    if options["max_mb_per_s"]:
        os.nice(10)  # A server on this machine comes first, also while rows are read and sorted.
    with kvexport.open_store(store) as opened, progress_display() as progress:
        report = opened.export(source, model, progress=progress, **given(options))
    _print_report(report, opened.location, as_json)
    sys.exit(HELD_BACK if report.held_back else 0)


@click.command()
@click.argument("directory")
@model_option
@click.option(
    "--interval", type=click.FloatRange(0, min_open=True), default=1.0, help="Seconds between looks. [default: 1]"
)
@reporting
@export_flags
def watch(directory: str, model: str | None, interval: float, store: str | None, as_json: bool, **options: Any) -> None:
    """Export each new checkpoint in a directory once it is complete, until stopped."""
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with kvexport.open_store(store) as opened, suppress(KeyboardInterrupt):
        watcher = opened.watcher(directory, model, **given(options))
        click.echo(printable(f"watching {without_secrets(directory)}"), err=True)
        while True:
            for report in watcher.look():
                _print_report(report, opened.location, as_json)
            time.sleep(interval)


@click.command()
@click.argument("model")
@click.option("--to", required=True, metavar="URL", help="The store to copy to.")
@click.option("--as", "as_model", metavar="NAME", help="The model's name there. [default: the same]")
@version_option
@reporting
@flags_of(PublishOptions)
def copy(
    model: str, to: str, as_model: str | None, version: str, store: str | None, as_json: bool, **options: Any
) -> None:
    """Copy a version to another store, where it becomes the model's next version."""
    with kvexport.open_store(store) as opened, kvexport.open_store(to) as target, progress_display() as progress:
        report = opened.copy(model, target, version, as_model=as_model, progress=progress, **given(options))
    _print_report(report, target.location, as_json)
    sys.exit(HELD_BACK if report.held_back else 0)


@click.command()
@click.argument("model")
@click.option(
    "--out", required=True, metavar="PATH", help="A new .safetensors or .parquet file, or a directory. May be a URL."
)
@click.option(
    "--format", type=click.Choice(["safetensors", "parquet"]), help="What to write. [default: from the name of --out]"
)
@version_option
@reporting
def restore(model: str, out: str, format: str | None, version: str, store: str | None, as_json: bool) -> None:
    """Write a version back out as safetensors or Parquet."""
    with kvexport.open_store(store) as opened:
        number = opened.snapshot(model, version).version
        opened.restore(model, out, number, format=format)
    out = without_secrets(out)
    if as_json:
        print_json({"model": model, "version": number, "out": out})
    else:
        say(f"Wrote version {number} of {model} to {out}.")


def _name(entry: Inspected) -> str:
    return f"{entry.name} ({entry.short_name})" if entry.short_name else entry.name


def _decision(entry: Inspected) -> str:
    if entry.left_out:
        return f"no: {entry.left_out}"
    if entry.refusal:
        return "refused: see below"
    notes = [
        entry.key_type and f"{entry.key_type} keys",
        entry.parts > 1 and f"from {entry.parts} parts",
        entry.stored_dtype != entry.dtype and f"as {entry.stored_dtype}",
        entry.same_as and f"tied to {entry.same_as}",
    ]
    return ", ".join(["yes", *(note for note in notes if isinstance(note, str))])


def _print_keys(found: Inspection | Report) -> None:
    for name, keys in islice(found.keyed_by.items(), _MOST_TABLES_SHOWN):
        samples = ", ".join(found.sample_keys.get(name, ()))
        say(f"  {name} is looked up by {keys}" + (f", such as {samples}" if samples else ""))
    if len(found.keyed_by) > _MOST_TABLES_SHOWN:
        say(f"  --json shows the other {len(found.keyed_by) - _MOST_TABLES_SHOWN}.")


def _print_report(report: Report, location: str, as_json: bool) -> None:
    if as_json:
        print_json(report)
        return
    state = "live" if report.live else "stored, but not live," if report.held_back else "staged"
    labels = "".join(f", labelled {label}" for label in report.labels if label != "live")
    say(f"Version {report.version} of {report.model} is {state} in {location}{labels}.")
    tables = f"{count(report.tables, 'table')} with {count(report.rows, 'row')}"
    say(f"It holds {tables}, and {count(report.tensors, 'other tensor')}.")
    _print_keys(report)
    over = f" and deleted {report.rows_deleted:,} over version {report.base}" if report.base else ""
    say(f"Wrote {count(report.rows_written, 'row')}{over}: {size(report.bytes_written)} in {report.seconds:.1f} s.")
    if report.optimizer_entries_left_out:
        left_out = f"{count(report.optimizer_entries_left_out, 'tensor')}, {size(report.optimizer_bytes_left_out)}"
        say(f"Left out the optimizer state ({left_out}); --with-optimizer keeps it.")
    for name, rows in report.dropped_rows.items():
        say(f"Dropped {count(rows, 'row')} of {name}.")
    for name, errors in report.precision.items():
        say(f"{name}: largest error {errors['max_error']:.3g}, mean error {errors['mean_error']:.3g}.")
    if report.pruned:
        say(f"Pruned version {', '.join(map(str, report.pruned))}.")


COMMANDS = (inspect, export, watch, copy, restore)
