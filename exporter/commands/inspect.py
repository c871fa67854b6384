"""What an export would do with a checkpoint, found by reading no more than a few keys of its data."""

from __future__ import annotations

from contextlib import closing, suppress
from dataclasses import dataclass

from kvexport.backends.connect import open_backend
from kvexport.checkpoints.checkpoint import Table
from kvexport.commands.source import Source, declared
from kvexport.errors import CheckpointError, StoreError
from kvexport.keys import show_key
from kvexport.options import ExportOptions
from kvexport.snapshots.info import keying
from kvexport.tables.layouts import layout_in
from kvexport.writer.forms import choose
from kvexport.writer.report import log
from kvexport.writer.tally import SAMPLE_KEYS

_SAMPLE_ROWS = 1000  # Some may be empty slots.


@dataclass
class Inspected:
    name: str
    short_name: str | None
    kind: str  # "table" or "tensor".
    dtype: str
    stored_dtype: str
    shape: tuple[int, ...]
    key_type: str | None  # None where rows are found by their number.
    parts: int
    nbytes: int
    left_out: str | None
    same_as: str | None
    refusal: str | None = None  # Why an export that takes it would fail.


@dataclass
class Inspection:
    source: str
    format: str
    step: int | None
    entries: list[Inspected]
    estimated_bytes: int | None  # In the store, if one was named.
    warnings: list[str]
    keyed_by: dict[str, str]  # This and the next are by table, as in an export's report.
    sample_keys: dict[str, list[str]]
    refusals: list[str]  # Why an export would fail.
    holds: list[str]  # Why it would not go live, whatever the store holds.


def inspect(path: str, options: ExportOptions, store: str | None = None) -> Inspection:
    source = Source(path, options)
    chosen, key_maps, entries = source.declarations().entries, source.key_maps(), []
    for entry in source.checkpoint.entries:
        described = chosen[entry.name].declared if entry.name in chosen else declared(entry)
        stored = choose(entry.name, described, source.options, None)
        entries.append(
            Inspected(
                name=entry.name,
                short_name=None if entry.short_name in key_maps else entry.short_name,
                kind="table" if stored.table else "tensor",
                dtype=stored.form.dtype,
                stored_dtype=stored.form.stored_dtype,
                shape=stored.form.shape if described.quantised else entry.shape,
                key_type=described.key_type,
                parts=len(entry.streams),
                nbytes=entry.nbytes,
                left_out=source.left_out(entry),
                same_as=described.same_as,
                refusal=None if isinstance(entry, Table) else entry.refusal,
            )
        )
    findings, estimate = list(source.findings(options)), None
    refusals, holds, warnings = ([f.text for f in findings if f.kind == kind] for kind in ("refusal", "hold", "note"))
    if store is not None:
        with closing(open_backend(store)) as backend:
            try:
                estimate, advice = backend.check_room(source.loads(backend, layout_in(backend)))
            except StoreError as error:
                advice = [f"an export would fail: {error}"]
        warnings += advice
    for warning in warnings:
        log.warning("%s", warning)
    checkpoint, keys = source.checkpoint, _keys(source, entries)
    return Inspection(
        str(source.location), checkpoint.format, checkpoint.step, entries, estimate, warnings, *keys, refusals, holds
    )


def _keys(source: Source, entries: list[Inspected]) -> tuple[dict[str, str], dict[str, list[str]]]:
    keyed = {entry.name: entry for entry in source.to_read() if isinstance(entry, Table)}
    listing = {e.name: keyed.get(e.name) for e in entries if e.kind == "table" and not (e.left_out or e.refusal)}
    keyed_by = {
        name: keying("key", table.key_type) if table else keying("row number") for name, table in listing.items()
    }
    for name, key_map in source.key_maps().items():
        ids = listing[name] = keyed.get(key_map.vocabulary or "")
        keyed_by[name] = keying("key map" if ids else "hash", (ids or key_map).key_type, key_map.origin)
    return keyed_by, {name: _sample_keys(table) for name, table in listing.items() if table}


def _sample_keys(table: Table) -> list[str]:
    """Reads the first block at most. Damage is the export's to report."""
    with suppress(CheckpointError):
        for stream in (stream for stream in table.streams if stream.rows):
            for block in stream.read_range(0, min(stream.rows, _SAMPLE_ROWS)) if stream.read_range else stream.read():
                return list(map(show_key, block.keys[:SAMPLE_KEYS]))
    return []
