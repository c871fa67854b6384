"""Commands on what a store holds."""

from __future__ import annotations

from dataclasses import asdict
from itertools import groupby
from typing import TYPE_CHECKING, Any

import click

import kvexport
from kvexport.checkpoints.options import ReadOptions
from kvexport.checkpoints.remote import without_secrets
from kvexport.cli.common import flags_of, given, reporting, version_option
from kvexport.cli.output import count, print_json, print_table, say, size
from kvexport.cli.progress import progress_display
from kvexport.options import ContentOptions, SelectOptions

if TYPE_CHECKING:
    from kvexport.snapshots.snapshot import Snapshot
    from kvexport.versions.history import ModelInfo, VersionInfo


@click.command("list")
@click.argument("model", required=False)
@click.option("--all", "unfolded", is_flag=True, help="Give each delta a line, rather than one line to a run of them.")
@reporting
def list_(model: str | None, unfolded: bool, store: str | None, as_json: bool) -> None:
    """List the models, or one model's versions and labels."""
    with kvexport.open_store(store) as opened:
        models = [opened.history(name) for name in ([model] if model else opened.models())]
        if as_json:
            print_json(models[0] if model else {"models": models})
        elif model:
            _print_history(models[0], opened.snapshot(model) if models[0].live else None, unfolded=unfolded)
        elif models:
            rows = ((m.name, m.live, len(m.versions), _when(m.versions[-1])) for m in models)
            print_table(("MODEL", "LIVE", "VERSIONS", "LAST EXPORT"), rows)
        else:
            say(f"There are no models in {opened.location}.")


@click.command()
@click.argument("model")
@reporting
def events(model: str, store: str | None, as_json: bool) -> None:
    """Show the last moves of a model's labels, oldest first."""
    with kvexport.open_store(store) as opened:
        moves = opened.history(model).events
    if as_json:
        print_json({"model": model, "events": moves})
        return
    rows = (
        (f"{e.at.astimezone():%Y-%m-%d %H:%M:%S}", e.command, e.label, e.old or "", e.new or "", e.by) for e in moves
    )
    print_table(("WHEN", "COMMAND", "LABEL", "FROM", "TO", "BY"), rows)


@click.command()
@click.argument("model")
@click.argument("version")
@click.option("--label", default="live", metavar="NAME", help="The label to move. [default: live]")
@reporting
def promote(model: str, version: str, label: str, store: str | None, as_json: bool) -> None:
    """Point a label at a version. Promoting to live lifts a hold."""
    with kvexport.open_store(store) as opened:
        number = opened.promote(model, version, label)
    _done(as_json, f"Version {number} of {model} is now {label}.", model=model, version=number, label=label)


@click.command()
@click.argument("model")
@click.argument("label")
@reporting
def unlabel(model: str, label: str, store: str | None, as_json: bool) -> None:
    """Remove a label, so that its version can be pruned."""
    with kvexport.open_store(store) as opened:
        opened.unlabel(model, label)
    _done(as_json, f"{model} no longer has the label {label}.", model=model, label=label)


@click.command()
@click.argument("model")
@click.option("--to-step", type=int, metavar="N", help="To the last version of this run with no later step.")
@click.option("--to-time", metavar="TIME", help="To the version that was live then, such as 2027-01-05T02:00Z.")
@click.option("--to-full", is_flag=True, help="To the last full export.")
@click.option("--hold", is_flag=True, help="Keep later exports staged until someone promotes.")
@reporting
def rollback(model: str, hold: bool, store: str | None, as_json: bool, **target: Any) -> None:
    """Go back to the version that was live before this one, or further. A stream then waits for `resume`."""
    with kvexport.open_store(store) as opened:
        number = opened.rollback(model, hold=hold, **target)
        paused = opened.history(model).paused
    notes = " Exports stay staged until someone promotes." * hold + f" {_paused(model, paused)}" * bool(paused)
    message = f"Version {number} of {model} is live again.{notes}"
    _done(as_json, message, model=model, version=number, hold=hold, paused=paused)


@click.command()
@click.argument("model")
@reporting
def resume(model: str, store: str | None, as_json: bool) -> None:
    """Let a stream go on after a rollback. What it has stored since goes live."""
    with kvexport.open_store(store) as opened:
        number = opened.resume(model)
    _done(as_json, f"Version {number} of {model} is live, and its stream goes on.", model=model, version=number)


@click.command()
@click.argument("model")
@version_option
@click.option("--against", metavar="SOURCE", help="Also compare with this checkpoint, read as the export read it.")
@reporting
@flags_of(SelectOptions, ContentOptions, ReadOptions)
def verify(model: str, version: str, against: str | None, store: str | None, as_json: bool, **options: Any) -> None:
    """Reread a version, and check it against its digests."""
    with kvexport.open_store(store) as opened, progress_display() as progress:
        verdict = opened.verify(model, version, against=against, progress=progress, **given(options))
    if as_json:
        print_json({**asdict(verdict), "ok": verdict.ok})
    if not verdict.ok:
        problems = "; ".join(
            text if repr(name) in text else f"{name!r}: {text}" for name, text in verdict.problems.items()
        )
        raise kvexport.StoreError(f"version {verdict.version} of {model} failed verification: {problems}")
    if not as_json:
        also = f", and equals {without_secrets(against)}" if against else ""
        say(f"Version {verdict.version} of {model} is whole{also}: {count(verdict.records, 'record')} checked.")


@click.command()
@click.argument("model")
@click.argument("old", required=False)
@click.argument("new", default="live")
@reporting
def diff(model: str, old: str | None, new: str, store: str | None, as_json: bool) -> None:
    """Show how NEW differs from OLD. By default: live, and the version stored before it."""
    with kvexport.open_store(store) as opened:
        result = opened.diff(model, old, new)
    if as_json:
        print_json(result)
        return
    say(f"From version {result.old} to version {result.new} of {model}:")
    rows = (
        (name, t.added, t.removed, t.changed, f"{t.mean_distance:.3g}", f"{t.max_distance:.3g}", f"{t.drift:.3g}")
        for name, t in result.tables.items()
    )
    print_table(("TABLE", "ADDED", "REMOVED", "CHANGED", "MEAN MOVE", "LARGEST MOVE", "DRIFT"), rows)
    moves = {name: (f"{moved.max_change:.3g}", f"{moved.drift:.3g}") for name, moved in result.moved.items()}
    if tensors := [(n, status, *moves.get(n, ("", ""))) for n, status in result.tensors.items() if status != "same"]:
        print_table(("TENSOR", "STATUS", "LARGEST CHANGE", "DRIFT"), tensors)


@click.command()
@click.argument("model")
@click.option("--keep", type=click.IntRange(0), metavar="N", help="Keep the newest N versions.")
@click.option("--keep-full", type=click.IntRange(0), metavar="N", help="Keep the newest N full versions.")
@click.option("--keep-for", metavar="TIME", help="Keep the versions that are younger than this, such as 6h or 7d.")
@reporting
def prune(model: str, store: str | None, as_json: bool, **rules: Any) -> None:
    """Free the versions that no rule keeps, and what killed exports left. Labelled versions stay."""
    with kvexport.open_store(store) as opened:
        _removed(as_json, model, opened.prune(model, **rules))


@click.command()
@click.argument("model")
@click.option("--version", type=int, help="Only this version, which must have no label.")
@click.option("--yes", is_flag=True, help="Confirm: it cannot be undone.")
@reporting
def delete(model: str, version: int | None, yes: bool, store: str | None, as_json: bool) -> None:
    """Delete a whole model, or one version."""
    if not yes:
        raise click.UsageError("deleting cannot be undone; add --yes to confirm")
    with kvexport.open_store(store) as opened:
        _removed(as_json, model, opened.delete(model, version))


def _done(as_json: bool, message: str, **result: object) -> None:
    if as_json:
        print_json(result)
    else:
        say(message)


def _removed(as_json: bool, model: str, numbers: list[int]) -> None:
    which = f": {', '.join(map(str, numbers if len(numbers) < 20 else [numbers[0], '...', numbers[-1]]))}" * bool(
        numbers
    )
    _done(as_json, f"Removed {count(len(numbers), 'version')} of {model}{which}.", model=model, removed=numbers)


def _print_history(model: ModelInfo, live: Snapshot | None, *, unfolded: bool) -> None:
    lines = [[version] for version in model.versions] if unfolded else _folded(model.versions)
    columns = ("VERSION", "LABELS", "CREATED", "RUN", "STEP", "ROWS", "SIZE", "WRITTEN", "SOURCE")
    rows = [dict(zip(columns, _line(versions), strict=True)) for versions in lines]
    shown = [column for column in columns if column != "RUN" or any(version.run for version in model.versions)]
    print_table(shown, ([row[column] for column in shown] for row in rows))
    for *_, version in lines:
        if version.held:
            say(f"Version {version.version} was held back: {'; '.join(version.held_back)}.")
    if model.paused:
        say(_paused(model.name, model.paused))
    if model.hold:
        say("On hold: exports stay staged until someone promotes.")
    if model.exports_in_progress:
        say(f"{count(model.exports_in_progress, 'export')} in progress or killed.")
    if live and live.tables:
        tables = ((t.name, t.key_type, f"{t.rows:,}", t.dim, t.dtype, size(t.nbytes)) for t in live.tables.values())
        say("")
        print_table(("LIVE TABLE", "KEYS", "ROWS", "DIM", "DTYPE", "SIZE"), tables)


def _folded(versions: list[VersionInfo]) -> list[list[VersionInfo]]:
    """Three or more deltas in a row share a line, unless a label or a reason to hold one back sets them apart."""
    lines = []
    for (is_plain, *_), alike in groupby(versions, lambda v: (not (v.full or v.labels), v.run, v.held)):
        some = list(alike)
        lines += [some] if is_plain and len(some) >= 3 else [[version] for version in some]
    return lines


def _line(versions: list[VersionInfo]) -> tuple[object, ...]:
    first, last = versions[0], versions[-1]
    state = f"{last.rows:,}", size(last.nbytes)
    if first is last:
        source = last.source or ("stream" if last.streamed else None)
        return last.version, ",".join(last.labels), _when(last), last.run, last.step, *state, _written(last), source
    steps = last.step if first.step in (None, last.step) else f"{first.step}-{last.step}"
    written, source = size(sum(version.bytes_written for version in versions)), f"{len(versions)} deltas"
    return f"{first.version}-{last.version}", "", _when(last), last.run, steps, *state, written, source


def _paused(model: str, run: str | None) -> str:
    return f"Updates from the run {run} are stored, but wait for `kvexport resume {model}`."


def _when(version: VersionInfo) -> str:
    return version.created.strftime("%Y-%m-%d %H:%M:%SZ")


def _written(version: VersionInfo) -> str:
    return size(version.bytes_written) + (f" over {version.base}" if version.base else "")


COMMANDS = (list_, events, promote, unlabel, rollback, resume, verify, diff, prune, delete)
