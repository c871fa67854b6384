"""Reading a checkpoint into parts, in tasks that each take some rows of some streams."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

from kvexport.checkpoints.checkpoint import SavedEntry, Stream, Table
from kvexport.commands.source import Source, declared, digest_text
from kvexport.commands.unstaged import keys_in_file, stays_in_file, unstaged_slices
from kvexport.errors import StoreError
from kvexport.workers.engines import uses_ray
from kvexport.workers.tasks import HERE, Runner
from kvexport.workers.workspace import Workspace
from kvexport.writer.sort.repeats import mark_for
from kvexport.writer.staging import Part, Stager, load_part, store_part

PART_BYTES = 64 << 20
_MOST_PARTS = 4096


class StreamRows(NamedTuple):
    name: str
    stream: int
    nbytes: int
    rows: tuple[int, int] | None = None  # None stands for all of them.
    check_only: bool = False
    in_file: bool = False  # Only the keys are read.


def read_source(runner: Runner, source: Source) -> Part:
    whole = source.declarations()
    untied = [entry for entry in source.to_read() if not whole.entries[entry.name].declared.same_as]
    for entry in untied:
        whole.entries[entry.name].unstaged = list(unstaged_slices(source, entry))
    unstaged = {name for name, staged in whole.entries.items() if staged.unstaged}
    ids = source.vocabularies()
    rows, shared = [entry for entry in untied if entry.name not in ids], runner.engine.workers > 1
    if shared and not uses_ray(source.options):  # Only local workers share a page cache, and may safely map a file.
        unstaged |= {entry.name for entry in rows if stays_in_file(entry)}
    parts = _read_all(runner, "reading", source, list(_grouped(rows, unstaged, shared=shared)))
    if ids:  # A worker would have to read all the ids once more, only to learn their number and type.
        here = Runner(runner.workspace, HERE, runner.progress)
        parts += _read_all(here, "reading ids", source, list(_grouped(list(ids.values()), set(), shared=False)))
    source.check_unchanged()
    for part in parts:
        whole.extend(part)
    return whole


def _read_all(runner: Runner, stage: str, source: Source, groups: Sequence[list[StreamRows]]) -> list[Part]:
    earlier = [_finished(runner.workspace, group) if runner.workspace.resumed else None for group in groups]
    left = [group for group, part in zip(groups, earlier, strict=True) if not part]
    tasks = [(partial(_read, runner.workspace, source, group), sum(some.nbytes for some in group)) for group in left]
    fresh = iter(runner.run(stage, tasks))
    return [part or next(fresh) for part in earlier]


def _read(workspace: Workspace, source: Source, group: Sequence[StreamRows]) -> Part:
    """A task."""
    dropped_before = dict(source.checkpoint.dropped_rows)
    stager = Stager(workspace)
    for some in group:
        entry = source.entries[some.name]
        stream: Stream[Any] = entry.streams[some.stream]
        if some.check_only and stream.check:
            stream.check()
            continue
        stager.part.declare(entry.name, declared(entry))
        mark = mark_for(some.stream, stream.keep) if stream.keep else 0
        if some.in_file and isinstance(entry, Table):
            for keys, rows_in_file in keys_in_file(entry, stream):
                stager.add_rows_in_file(entry.name, keys, rows_in_file, mark)
            continue
        for block in stream.read_range(*some.rows) if some.rows and stream.read_range else stream.read():
            if isinstance(entry, Table):
                stager.add_rows(entry.name, entry.key_type, block.keys, block.vectors, mark)
            else:
                stager.add_slice(entry.name, entry.shape, block.start, block.values)
            workspace.advance(block[1].nbytes)
    part = stager.close()
    for name, rows in source.checkpoint.dropped_rows.items():
        if rows > dropped_before.get(name, 0):
            part.dropped_rows[name] = rows - dropped_before.get(name, 0)
    store_part(workspace, digest_text(group), part)
    return part


def _grouped(entries: Sequence[SavedEntry], unstaged: set[str], *, shared: bool) -> Iterator[list[StreamRows]]:
    size = max(PART_BYTES, sum(entry.nbytes for entry in entries) // _MOST_PARTS)
    group: list[StreamRows] = []
    held = 0
    for some in (some for entry in entries for some in _cut(entry, size, entry.name not in unstaged, shared)):
        if group and held + some.nbytes > size:
            yield group
            group, held = [], 0
        group.append(some)
        held += some.nbytes
    if group:
        yield group


def _cut(entry: SavedEntry, size: int, staged: bool, shared: bool) -> Iterator[StreamRows]:
    streams: Sequence[Stream[Any]] = entry.streams
    row_bytes = entry.nbytes / max(1, sum(stream.rows for stream in streams))
    for number, stream in enumerate(streams):
        nbytes = int(stream.rows * row_bytes)
        if not staged:
            yield from [StreamRows(entry.name, number, nbytes, check_only=True)] * bool(stream.check)
            if isinstance(entry, Table):
                yield StreamRows(entry.name, number, 8 * stream.rows, in_file=True)
            continue
        # Cutting a stream that has one checksum costs a second reading, which only several workers make up for.
        if nbytes <= size or stream.read_range is None or (stream.check and not shared):
            yield StreamRows(entry.name, number, nbytes)
            continue
        if stream.check:
            yield StreamRows(entry.name, number, size, check_only=True)
        step = -(-stream.rows // -(-nbytes // size))
        for start in range(0, stream.rows, step):
            stop = min(start + step, stream.rows)
            yield StreamRows(entry.name, number, int((stop - start) * row_bytes), (start, stop))


def _finished(workspace: Workspace, group: Sequence[StreamRows]) -> Part | None:
    with suppress(StoreError):
        return load_part(workspace, digest_text(group))
    return None
