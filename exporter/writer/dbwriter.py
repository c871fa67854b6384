"""DBWriter: how training code writes a version."""

from __future__ import annotations

import time
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import cached_property
from functools import partial as bound
from types import TracebackType
from typing import Any, TypeVar

from msgspec.structs import replace

from kvexport.boxes import Box
from kvexport.dtypes import Array, name_of
from kvexport.erasure.record import read_erased
from kvexport.errors import CheckpointError
from kvexport.findings import note
from kvexport.format.catalog import LIVE
from kvexport.format.manifest import Manifest, full_names
from kvexport.keys import Keys
from kvexport.options import WriteOptions, added_to, checked, deciding_content
from kvexport.tables.layouts import layout_in
from kvexport.versions.lease import Lease
from kvexport.workers.engines import start_engine, uses_ray
from kvexport.workers.tasks import Progress, Runner
from kvexport.workers.workspace import Workspace
from kvexport.wrappers import Names
from kvexport.writer.arrays import as_array
from kvexport.writer.build import build
from kvexport.writer.calls import Calls, full_name
from kvexport.writer.changes import Changes, into_layers, write
from kvexport.writer.feeds.slices import ArraySlice
from kvexport.writer.forms import choose, default_vector
from kvexport.writer.gate import act
from kvexport.writer.key_maps import unshared
from kvexport.writer.plan import Plan, new_entries, plan_all, plan_stored
from kvexport.writer.publish import Draft, Origin, publish
from kvexport.writer.report import Report
from kvexport.writer.staging import Declared, Part, Staged, Stager, store_part
from kvexport.writer.ties import reshared

_LARGE_BYTES = 16 << 20

Writer = TypeVar("Writer", bound="DBWriter")


class DBWriter:
    """Writes one version, from `Store.writer`. Nothing is visible before `finish`.

    Arrays are copied before a call returns, and memory stays bounded however much is added. After a call has
    failed, the writer can only be aborted: a version must not go live without what that call was to add.
    As a context manager, it finishes on a clean exit and aborts on an exception.
    """

    def __init__(
        self,
        lease: Lease,
        options: WriteOptions,
        origin: Origin,
        *,
        part: int | None = None,
        partial: bool = True,
        recorded: dict[str, Any] | None = None,
        expected_bytes: int = 0,
        progress: Progress | None = None,
        then: Callable[[Report], None] | None = None,
    ) -> None:
        """It takes the lease over. If it is `partial`, what it is not given stays as in the lease's base.

        `recorded` stands in the manifest for the options, where others than these decided the content.
        `then` is given the report once the version is in the catalog, and may change it.
        """
        self.report: Report | None = None
        self.draft_report = Report(lease.model.name)
        self._lease, self._options, self._origin, self._part_number = lease, options, origin, part
        self._partial, self._expected_bytes, self._progress, self._then = partial, expected_bytes, progress, then
        self._started, self._ended = time.monotonic(), ""
        self._workers = ExitStack()
        throttle = options.max_mb_per_s and options.max_mb_per_s * 1e6
        self._workspace = Workspace(lease.model, lease.export, lease.pending.scratch, lease.resumed, throttle)
        self._stager = Stager(self._workspace)
        self._plans: list[Plan] = []
        with self._aborting():
            if expected_bytes:  # Workers can be forked only before the lease starts its thread.
                _ = self.runner
            catalog = lease.model.catalog()
            self._live, self._erased = catalog.find(LIVE), read_erased(lease.model, catalog)
            base = lease.pending.base
            self._base = lease.model.manifest(base) if base else Manifest({}, {}, {})
        self._calls = Calls(lease.model, self._stager, self._base, self._erased.tables, is_delta=base is not None)
        self.layout = layout_in(lease.model.backend)
        self._recorded = recorded or added_to(self._base.options if partial else {}, deciding_content(options))
        self._table_names, self._tensor_names = self._base.table_names(), full_names(self._base.entries)
        lease.keep()
        weakref.finalize(self, lease.release)  # One that is dropped unfinished must not hold its lease for ever.

    def __enter__(self: Writer) -> Writer:
        return self

    def __exit__(self, kind: type[BaseException] | None, error: BaseException | None, _: TracebackType | None) -> None:
        if kind is not None:
            self.abort()
        elif self._ended not in ("finished", "aborted"):
            self.finish()

    def add(self, name: str, values: Any, *, table: bool | None = None) -> None:
        """A whole tensor. `table` says whether a matrix is an embedding table; by default its name and shape do."""
        with self._step(name, self._tensor_names) as name:
            array = as_array(values)
            if not self._wrote_at_once(name, array, checked("table", table, bool)):
                self._calls.add_slice(name, array.shape, (0,) * array.ndim, array, table)

    def add_slice(
        self, name: str, shape: Sequence[int], start: Sequence[int], values: Any, *, table: bool | None = None
    ) -> None:
        """The box of a tensor of `shape` whose lowest corner is `start`. Slices must cover it exactly once."""
        with self._step(name, self._tensor_names) as name:
            self._calls.add_slice(name, shape, start, as_array(values), table)

    def add_rows(self, name: str, keys: Keys, vectors: Any, *, by_row: bool = False) -> None:
        """Rows [n, dim] under integer or string keys, in any order and any number of calls.

        A matrix that has ids takes those, unless its rows are given `by_row`.
        """
        with self._step(name, self._table_names) as name:
            by_row = checked("by_row", by_row, bool)
            self._calls.add_rows(name if by_row else self._calls.taking_ids(name), keys, vectors, by_row=by_row)

    def add_keys(self, name: str, ids: Keys, rows: Keys | None = None) -> None:
        """Lay ids over a matrix, so that its name takes them in lookups. Without `rows`, id `i` names row `i`.

        With `rows` there may be any number of calls, and in a delta the ids join those of the base.
        """
        with self._step(name, self._table_names) as name:
            self._calls.add_keys(self._calls.taking_ids(name), ids, rows)

    def delete_rows(self, name: str, keys: Keys) -> None:
        """In a delta, remove rows. Keys that are not there are ignored; of several calls on a key, the last counts."""
        with self._step(name, self._table_names) as name:
            self._calls.delete_rows(self._calls.taking_ids(name), keys)

    def finish(self) -> Report | None:
        """Publish the version. A job's writer only hands in its part, and gets no report: see `Store.commit`."""
        if self._ended == "finished":
            return self.report
        if self._part_number is None:
            return self.publish()
        with self._aborting(), self._guarded():
            store_part(self._workspace, str(self._part_number), self._stager.close())
            self._lease.release()
            self._lease.check(self._lease.model.catalog())
        self._ended = "finished"
        return None

    def abort(self) -> None:
        """Free what was written. The live version is untouched."""
        if self._ended not in ("finished", "aborted"):
            self._ended = "aborted"
            self._workers.close()  # They must stop before their work is cleaned up.
            self._lease.give_up()

    # The rest is for kvexport's own commands, which stage rows in workers or have them stored already.

    @cached_property
    def runner(self) -> Runner:
        """A writer that expects no size gets workers only on request, since its process is likely to be training."""
        if self._options.engine == "ray" and not uses_ray(self._options):
            local = note("Ray is not running and RAY_ADDRESS is not set, so this runs on local processes")
            act([local], self.draft_report)
        engine = self._workers.enter_context(start_engine(self._options, self._expected_bytes))
        return Runner(self._workspace, engine, self._progress)

    def add_part(self, part: Part) -> None:
        self._stager.part.extend(part)

    def add_plans(self, plans: Iterable[Plan]) -> None:
        self._plans += plans

    def publish(self, last_check: Callable[[], None] | None = None) -> Report:
        report = self.draft_report
        with self._aborting(), self._guarded():
            draft = self._write()
            self._workers.close()
            if last_check:
                last_check()
            publish(self._lease, self._workspace, draft, self._options, report)
        self.report, self._ended = report, "finished"
        if self._then:
            self._then(report)
        report.seconds = round(time.monotonic() - self._started, 3)
        return report

    def _write(self) -> Draft:
        part, report, options = self._stager.close(), self.draft_report, self._options
        base = unshared(self._base, part.key_maps) if self._partial and part.key_maps else self._base
        report.dropped_rows = part.dropped_rows
        plans = self._plans + plan_all(self._workspace, part, options, base.entries, partial=self._partial)
        staying = {
            name: replace(entry, default=default_vector(name, entry, options, entry))
            for name, entry in base.entries.items()
            if self._partial
        }
        if not plans and not staying:
            raise CheckpointError(f"there is nothing to export to {report.model!r}: no tensor or table was added")
        if self._partial and self._lease.pending.base:
            act(new_entries(plans, staying), report)
        steps = base.steps if self._partial else {}
        if options.layout:
            given = {plan.name for plan in plans}
            unpacked = {name: e for name, e in staying.items() if not (name in given or e.is_packed)}
            plans += plan_stored(self._lease.model, unpacked)
        key_maps = base.key_maps if self._partial else {}
        kept = replace(base, entries=staying, steps=steps, key_maps=key_maps, options=self._recorded)
        sink = bound(into_layers, self.runner, report, repack=bool(options.layout) or not self._partial)
        manifest = write(self._workspace, Changes(kept, plans, part.key_maps), self._erased.tables, sink)
        if self._partial and part.key_maps:
            manifest = reshared(self._base, manifest)
        # A checkpoint's increment has a lineage. Though partial, it brings its base up to a whole checkpoint.
        origin, is_update = self._origin, bool(self._partial and self._lease.pending.base and not self._origin.lineage)
        if not is_update:
            manifest = replace(manifest, steps={}, full_step=origin.step, delta_step=None).with_entries({}, {})
        elif origin.step is not None:
            manifest.delta_step = max(origin.step, manifest.delta_step or 0)
        return Draft(manifest, self._base, origin, is_update, {plan.name for plan in plans}, self._last_erasure())

    def _last_erasure(self) -> int:
        """The version holds no key up to that one. There is no telling what a killed attempt at it left out."""
        base = self._lease.pending.base
        return 0 if self._lease.resumed else min(self._erased.erasure, base.erasure) if base else self._erased.erasure

    @contextmanager
    def _aborting(self) -> Iterator[None]:
        try:
            yield
        except BaseException:
            self.abort()
            raise

    @contextmanager
    def _step(self, name: str, full_names: Names) -> Iterator[str]:
        """One call on an entry. Gives its full name, since in a delta a short one means the base's entry."""
        with self._guarded():
            try:
                if not (isinstance(name, str) and name.encode()):
                    raise ValueError("a name must be a string that is not empty")
                yield full_name(full_names, name)
            except CheckpointError:
                raise
            except (ValueError, FloatingPointError) as error:
                raise CheckpointError(f"{name!r}: {error}") from None

    @contextmanager
    def _guarded(self) -> Iterator[None]:
        if self._ended:
            raise CheckpointError(f"this writer has {self._ended} and can publish nothing more; start a new one")
        try:
            yield
        except BaseException as error:
            self._ended = f"failed ({error})"
            raise

    def _wrote_at_once(self, name: str, matrix: Array, table: bool | None) -> bool:
        """A large table that comes whole is in order already. If nothing can change it, it needs no scratch space."""
        options, declared = self._options, Declared(name_of(matrix.dtype), matrix.shape, table=table)
        alone = not (self._lease.pending.base or self._lease.pending.parts or options.workers or options.engine)
        suits = matrix.nbytes >= _LARGE_BYTES and not self._calls.known(name) and not self._erased.tables
        if not (alone and suits and choose(name, declared, options, None).table):
            return False
        part = Part({name: Staged(declared, unstaged=[ArraySlice(Box((0, 0), matrix.shape), matrix)])})
        plans = plan_all(self._workspace, part, options, {}, partial=False)
        entries, segments = build(self.runner, plans, self.layout, self.draft_report)
        self._base.entries |= entries  # From here on it is like an entry that a delta leaves alone.
        self._base.segments |= segments
        return True
