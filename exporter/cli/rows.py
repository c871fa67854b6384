"""Commands that read a version's rows."""

from __future__ import annotations

import os
from collections.abc import Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Any

import click

import kvexport
from kvexport.cli.common import reporting, version_option
from kvexport.cli.output import print_json, say

if TYPE_CHECKING:
    from kvexport.dtypes import Array
    from kvexport.snapshots.snapshot import Snapshot

by_row_option = click.option("--by-row", is_flag=True, help="The keys of TABLE are row numbers, even if it has ids.")


@click.command(context_settings={"ignore_unknown_options": True, "help_option_names": ["--help"]})
@click.argument("model")
@click.argument("table")
@click.argument("keys", metavar="KEY...", nargs=-1, required=True)
@by_row_option
@version_option
@reporting
def lookup(
    model: str, table: str, keys: tuple[str, ...], by_row: bool, version: str, store: str | None, as_json: bool
) -> None:
    """Print the rows of some keys."""
    with kvexport.open_store(store) as opened:
        snapshot = opened.snapshot(model, version)
        vectors, found = snapshot.lookup(table, _typed(snapshot, table, keys, by_row), by_row=by_row)
        dtype = snapshot.table_info(table, by_row=by_row).dtype
    if as_json:
        rows = {"dtype": dtype, "shape": vectors.shape, "vectors": _listed(vectors), "found": found}
        print_json({"model": model, "version": snapshot.version, "tables": {table: rows}})
        return
    for key, vector, present in zip(keys, vectors, found, strict=True):
        say(f"{key}: " + (" ".join(map(str, vector)) if present else "not found"))


@click.command()
@click.argument("model")
@click.argument("table")
@click.option("--like", required=True, metavar="[TABLE:]KEY", help="Search with this key's row, from TABLE by default.")
@click.option("--top", type=int, default=10, metavar="N", help="How many keys to give. [default: 10]")
@click.option("--cosine", is_flag=True, help="Score by cosine, and not by dot product.")
@click.option("--exclude", metavar="KEY", multiple=True, help="Leave this key out.")
@click.option("--search-mb", type=float, metavar="X", help="The most memory that the search may take. [default: 4096]")
@by_row_option
@version_option
@reporting
def search(
    model: str,
    table: str,
    like: str,
    top: int,
    cosine: bool,
    exclude: tuple[str, ...],
    search_mb: float | None,
    by_row: bool,
    version: str,
    store: str | None,
    as_json: bool,
) -> None:
    """Print the keys of a table whose rows score highest against one row, best first."""
    with kvexport.open_store(store, search_mb=search_mb) as opened:
        snapshot = opened.snapshot(model, version)
        source, key = _source_of(snapshot, like) or (table, like)
        numbered = by_row and source == table
        query = {"table": source, "keys": _typed(snapshot, source, [key], numbered), "by_row": numbered}
        asked = {"table": table, "top": top, "exclude": _typed(snapshot, table, exclude, by_row), "by_row": by_row}
        entries = {"like": query, "best": asked | {"cosine" if cosine else "dot": "like"}}
        best = snapshot.lookup_many(entries, missing="error")["best"]
    keys = [key.decode(errors="backslashreplace") if isinstance(key, bytes) else key for key in best.keys.tolist()]
    if as_json:
        found = {"keys": keys, "scores": best.scores}
        print_json({"model": model, "version": snapshot.version, "tables": {table: found}})
        return
    for key, score in zip(keys, best.scores, strict=True):
        say(f"{key}: {score!s}")


def _source_of(snapshot: Snapshot, like: str) -> tuple[str, str] | None:
    """Names and keys may both hold a colon, so the text is cut where a table's name ends."""
    for at in (at for at in reversed(range(len(like))) if like[at] == ":"):
        with suppress(kvexport.NotFoundError):
            snapshot.table_info(like[:at])
            return like[:at], like[at + 1 :]
    return None


def _typed(snapshot: Snapshot, table: str, keys: Sequence[str], by_row: bool) -> list[Any]:
    is_text = snapshot.table_info(table, by_row=by_row).key_type == "string"
    return [os.fsencode(key) if is_text else key for key in keys]


def _listed(vectors: Array) -> Any:
    if vectors.dtype.kind == "O":
        return [[text.decode(errors="replace") for text in row] for row in vectors.tolist()]
    if vectors.dtype.kind == "c":
        return vectors.view(vectors.real.dtype).reshape(*vectors.shape, 2).tolist()
    return vectors.tolist()


COMMANDS = (lookup, search)
