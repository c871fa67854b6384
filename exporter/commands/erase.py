"""Erasing keys from every version of a model, listing what was erased, and lifting an erasure."""

from __future__ import annotations

import time
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import datetime, timezone
from functools import partial

import numpy as np

from kvexport.backends.errors import BadObjectError
from kvexport.commands.clearing import Cleared, clear
from kvexport.commands.erased_table import ErasedTable, find_table, keys_as_texts
from kvexport.dtypes import Array
from kvexport.erasure import record
from kvexport.erasure.filters import Drop
from kvexport.erasure.hashes import MAX_KEYS, Erasures
from kvexport.errors import ConflictError, EntryError, NotFoundError, RequestError, StoreError
from kvexport.findings import to_paste
from kvexport.format.catalog import COMPACTION, Catalog, Pending
from kvexport.format.codes import key_codes
from kvexport.keys import Keys, as_sequence, show_key
from kvexport.versions.cleanup import clear_abandoned, discard, is_abandoned, kept_erased_keys, sweep
from kvexport.versions.lease import Lease
from kvexport.versions.model import Model
from kvexport.workers.tasks import Progress
from kvexport.writer.report import log


@dataclass
class ErasureReport:
    model: str
    table: str  # The full name of the first.
    keys: int  # Without repeats.
    new_keys: int = 0  # The others were erased before.
    found: dict[str, int] = field(default_factory=dict)  # How many of the keys each table had in the live version.
    rewritten: list[int] = field(default_factory=list)  # The versions that lost something.
    bytes_written: int = 0
    exports_in_progress: int = 0  # These will not publish the keys, but may hold their bytes until they end.
    warnings: list[str] = field(default_factory=list)  # Notes.
    seconds: float = 0.0


@dataclass(frozen=True)
class ErasedInfo:
    table: str
    by_row: bool  # Whether the keys are row numbers.
    keys: int
    history: list[tuple[datetime, int]]  # When keys were erased and how many. A lift counts as negative.
    finished: bool  # Whether every version has been rewritten without them.


def erase(
    model: Model, names: Sequence[str], keys: Keys, *, by_row: bool, cancel_exports: bool, progress: Progress | None
) -> ErasureReport:
    started, given = time.monotonic(), as_sequence(keys)
    if len(given) > MAX_KEYS:
        raise RequestError(f"{len(given):,} keys are more than the {MAX_KEYS:,} that a model can have erased")
    if not names:
        raise RequestError("name a table to erase the keys from")
    tables = list({table.name: table for table in (find_table(model, name, by_row=by_row) for name in names)}.values())
    wanted = [(table.described(), table.keys(given)) for table in tables]
    report = ErasureReport(model.name, tables[0].name, len(wanted[0][1]))
    for table, (_, listed) in zip(tables, wanted, strict=True):
        report.warnings += _of_keys(table, listed, tables, report)
    with Lease.begin(model) as lease:
        report.new_keys = record.add(lease, wanted if report.keys else ())
        earlier = {export: pending for export, pending in model.catalog().pending.items() if export != lease.export}
        for export, pending in earlier.items():
            if cancel_exports and not _ends_soon(pending):
                discard(model, export, pending)
        clear_abandoned(model)  # A killed attempt must not take the room that this one needs.
        try:
            cleared = clear(lease, progress)
        except (BadObjectError, EntryError) as error:
            raise StoreError(
                f"the keys are hidden, but their bytes are still in the store: {error}. Once the versions that cannot "
                "be read are deleted, erase again"
            ) from error
    report.rewritten, report.bytes_written = sorted(cleared.rewritten), cleared.rewriter.report.bytes_written
    report.exports_in_progress = _wait_for_streams(model, earlier)
    sweep(model)
    _require_reached(model, cleared)
    report.warnings += _of_what_stays(cleared, report.exports_in_progress)
    for note in report.warnings:
        log.warning("%s", note)
    report.seconds = round(time.monotonic() - started, 3)
    return report


def erased_tables(model: Model) -> list[ErasedInfo]:
    catalog = model.catalog()
    if not (tables := record.read_erased(model, catalog).tables):
        model.require(catalog)
    return [
        ErasedInfo(
            keys.table,
            keys.by_row,
            keys.count,
            [(datetime.fromtimestamp(when, timezone.utc), count) for when, count in keys.history],
            record.is_finished(catalog, keys),
        )
        for keys in tables
    ]


def are_erased(model: Model, table: str, keys: Keys) -> Array:
    recorded = _named(model, table, record.read_erased(model, model.catalog()).tables)
    if not recorded:
        find_table(model, table)  # A misspelt name must not pass for a table without erased keys.
    codes = key_codes(keys_as_texts(model, table, keys))
    return Drop(tuple(recorded)).has(codes) if recorded else np.zeros(len(codes), bool)


def lift(model: Model, table: str, keys: Keys | None) -> int:
    """Without keys, all those of the table."""
    erased_tables(model)  # It refuses an unknown model, which a lease would bring into being.
    texts = None if keys is None else keys_as_texts(model, table, keys)
    with Lease.begin(model) as lease:
        lifted = record.remove(lease, partial(_required, model, table), texts)
    sweep(model)
    return lifted


def lift_all(model: Model, table: str | None) -> None:
    """A whole record is dropped even if it cannot be read, which is the way out when the store has lost it."""

    def drop_record(catalog: Catalog) -> None:
        if not catalog.erased:
            model.require(catalog)
        tables: Erasures = ()
        with suppress(StoreError):
            tables = record.read_erased(model, catalog).tables
        record.require_finished(model, catalog, tables)
        catalog.erased = None

    if table is None:
        model.update(drop_record)
        sweep(model)
    else:
        lift(model, table, None)


def _named(model: Model, table: str, tables: Erasures) -> Erasures:
    """The record outlives a table, and follows it to other names."""
    reaching: Erasures = ()
    with suppress(NotFoundError, RequestError):
        reaching = find_table(model, table).reached_by(tables)
    named = [keys for keys in tables if keys.table == table or keys in reaching]
    return named or [keys for keys in tables if keys.short_name == table]


def _required(model: Model, table: str, tables: Erasures) -> Erasures:
    if not (named := _named(model, table, tables)):
        raise NotFoundError(f"{model} has no erased keys in a table {table!r:.200}", "table")
    return named


def _of_keys(table: ErasedTable, keys: Array, tables: Sequence[ErasedTable], report: ErasureReport) -> Iterator[str]:
    """A misspelt key is erased as readily as a right one, so say which the table never had."""
    for name in table.sharing_ids():
        if all(name != other.name for other in tables):
            yield f"{name!r} has the same ids as {table.name!r}; to remove them there too, erase them from it"
    with suppress(StoreError):  # The rewrite reports damage.
        found, erased = table.has(keys)
        report.found[table.name] = int((found & ~erased).sum())
        if len(never := keys[~found & ~erased]):
            yield (
                f"{table.name!r} does not have {len(never)} of the keys, such as {show_key(never[0])}; they are "
                "erased from its other versions and from later ones all the same"
            )


def _of_what_stays(cleared: Cleared, exports: int) -> Iterator[str]:
    for matrix in sorted(cleared.rewriter.traces.shared):
        yield f"{matrix!r} keeps some rows of erased ids, since other ids or unknown ones use those too"
    if exports:
        yield (
            f"{exports} export(s) in progress will leave the keys out, but may hold their bytes until they end. To "
            "end them now, erase again with --cancel-exports"
        )


def _require_reached(model: Model, cleared: Cleared) -> None:
    catalog = model.catalog()
    if numbers := sorted(filter(catalog.find, cleared.unreached)):
        listed = ", ".join(map(str, numbers[:10])) + " and more" * (len(numbers) > 10)
        delete = to_paste("kvexport", "delete", model.name, "--version", numbers[0], "--yes")
        raise ConflictError(
            f"the keys are erased, but version {listed} of {model} may still have their rows in "
            f"{cleared.unreached[numbers[0]][0]!r}, which has another name or another kind of keys there. Delete "
            f"each such version, as with `{delete}`, or erase them from that table too if it takes these keys"
        )


def _wait_for_streams(model: Model, earlier: Collection[str]) -> int:
    """Gives how many exports are left that began before the keys were gone."""
    while True:
        catalog = model.catalog()
        behind = [
            pending
            for export, pending in catalog.pending.items()
            if export in earlier or kept_erased_keys(catalog, pending)
        ]
        if not any(map(_ends_soon, behind)):
            return len(behind)
        time.sleep(0.01)


def _ends_soon(pending: Pending) -> bool:
    """A stream's commit or compaction is waited for, since to cancel it would fail the stream."""
    return (pending.turn > time.time() or pending.work == COMPACTION) and not is_abandoned(pending)
