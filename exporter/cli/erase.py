"""Commands that erase keys, list what was erased, and lift it."""

from __future__ import annotations

import os
from typing import Any

import click

import kvexport
from kvexport.cli.common import Function, reporting
from kvexport.cli.output import count, print_json, print_table, say
from kvexport.cli.progress import progress_display


def _with_keys(function: Function) -> Function:
    help = "Take keys from this file: one a line, a JSON list, or FILE:COLUMN of a CSV or Parquet file."
    function = click.option("--encoding", metavar="NAME", help="That of --keys-file. [default: UTF-8]")(function)
    function = click.option("--keys-file", metavar="FILE", multiple=True, help=help)(function)
    return click.argument("keys", metavar="[KEY]...", nargs=-1)(function)


# A negative key looks like an option.
_KEYS_ALLOWED = {"ignore_unknown_options": True, "help_option_names": ["--help"]}


@click.command(context_settings=_KEYS_ALLOWED)
@click.argument("model")
@click.argument("table")
@_with_keys
@click.option("--table", "more", metavar="TABLE", multiple=True, help="Another table to erase them from, in one pass.")
@click.option("--by-row", is_flag=True, help="The keys are row numbers of a matrix that hashes its ids.")
@click.option("--cancel-exports", is_flag=True, help="End the exports in progress, which may hold the keys' bytes.")
@click.option("--yes", is_flag=True, help="Confirm: the rows cannot be brought back.")
@reporting
def erase(
    model: str,
    table: str,
    more: tuple[str, ...],
    by_row: bool,
    cancel_exports: bool,
    yes: bool,
    store: str | None,
    as_json: bool,
    **given: Any,
) -> None:
    """Remove keys from every version, and keep them out of later ones."""
    if not (keys := _keys(**given)):
        raise click.UsageError("give the keys to erase, or --keys-file")
    if not yes:
        raise click.UsageError("erasing cannot be undone; add --yes to confirm")
    with kvexport.open_store(store) as opened, progress_display() as progress:
        report = opened.erase(
            model, [table, *more], keys, by_row=by_row, cancel_exports=cancel_exports, progress=progress
        )
    if as_json:
        print_json(report)
    else:
        rewritten = count(len(report.rewritten), "version")
        tables = ", ".join(report.found or [report.table])
        say(f"Erased {count(report.keys, 'key')} from {tables} of {model}, and rewrote {rewritten}.")
        for name, found in report.found.items():
            say(f"{name} had {found:,} of them.")


@click.command(context_settings=_KEYS_ALLOWED)
@click.argument("model")
@click.argument("table", required=False)
@_with_keys
@reporting
def erased(model: str, table: str | None, store: str | None, as_json: bool, **given: Any) -> None:
    """List the tables with erased keys, or tell which of some keys are erased."""
    keys = _keys(**given)
    if bool(keys) != bool(table):
        raise click.UsageError("give a table and some of its keys, or neither")
    with kvexport.open_store(store) as opened:
        if table:
            answers = opened.is_erased(model, table, keys).tolist()
        else:
            tables = opened.erased(model)
    if as_json:
        print_json({"model": model, "table": table, "erased": answers} if table else {"model": model, "tables": tables})
    elif table:
        for key, answer in zip(keys, answers, strict=True):
            say(f"{os.fsdecode(key) if isinstance(key, bytes) else key}: {'erased' if answer else 'not erased'}")
    elif tables:
        rows = (
            (t.table, f"{t.keys:,}", f"{t.history[-1][0]:%Y-%m-%d %H:%M:%SZ}", "gone" if t.finished else "only hidden")
            for t in tables
        )
        print_table(("TABLE", "KEYS", "LAST CHANGE", "ROWS"), rows)
    else:
        say(f"{model} has no erased keys.")


@click.command(context_settings=_KEYS_ALLOWED)
@click.argument("model")
@click.argument("table", required=False)
@_with_keys
@click.option("--all", "everything", is_flag=True, help="All the erased keys of the table, or else of the model.")
@click.option("--yes", is_flag=True, help="Confirm: the next export or update may bring the keys back.")
@reporting
def lift(
    model: str, table: str | None, everything: bool, yes: bool, store: str | None, as_json: bool, **given: Any
) -> None:
    """Let erased keys be written again. It does not bring their rows back."""
    if bool(keys := _keys(**given)) == everything or (keys and not table):
        raise click.UsageError("give a table and the keys to lift, or else --all")
    if not yes:
        raise click.UsageError("the next export or update may bring these keys back; add --yes to confirm")
    lifted = None
    with kvexport.open_store(store) as opened:
        if table and keys:
            lifted = opened.lift(model, table, keys)
        else:
            opened.lift_all(model, table)
    if as_json:
        print_json({"model": model, "table": table, "lifted": "all" if lifted is None else lifted})
    else:
        which = "all keys" if lifted is None else count(lifted, "key")
        say(f"Lifted the erasure of {which} from {f'{table} of ' if table else ''}{model}.")


def _keys(keys: tuple[str, ...], keys_file: tuple[str, ...], encoding: str | None) -> list[Any]:
    from kvexport.erasure.keys_file import keys_in

    if flags := [key for key in keys if key.startswith("--")]:  # A mistyped flag must not be erased as a key.
        raise click.UsageError(f"there is no option {flags[0]}; if that is a key, give it in --keys-file")
    return [*map(os.fsencode, keys), *(key for source in keys_file for key in keys_in(source, encoding))]


COMMANDS = (erase, erased, lift)
