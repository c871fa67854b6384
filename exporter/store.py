"""The Python API: a store, and all that can be done with its models."""

from __future__ import annotations

import math
import os
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

from kvexport.backends.connect import DEFAULT_TIMEOUT, open_backend
from kvexport.commands import erase as erasure
from kvexport.commands.clearing import repack
from kvexport.commands.copy import copy
from kvexport.commands.export import export as export_checkpoint
from kvexport.commands.model_names import default_model_name, require_same_source
from kvexport.commands.verify import Verdict, verify
from kvexport.commands.watch import Watcher
from kvexport.erasure.record import require_cleared
from kvexport.errors import NotFoundError, OptionError, StoreError
from kvexport.format.catalog import LIVE
from kvexport.format.retention import Retention
from kvexport.memory.tier import CacheStats, MemoryTier
from kvexport.names import is_name
from kvexport.options import ExportOptions, PublishOptions, WriteOptions, check_run, checked, flag
from kvexport.search.memory import DEFAULT_SEARCH_MB, SearchMemory
from kvexport.snapshots import diff
from kvexport.snapshots.library import Library
from kvexport.streams.catch_up import catch_up, finish_export
from kvexport.streams.stream import Stream
from kvexport.versions import cleanup, labels
from kvexport.versions.history import ModelInfo, model_info
from kvexport.versions.lease import Lease
from kvexport.versions.model import Address, Model
from kvexport.versions.targets import target_of
from kvexport.workers.engines import uses_ray
from kvexport.workers.workspace import scratch_root
from kvexport.writer.dbwriter import DBWriter
from kvexport.writer.publish import Origin
from kvexport.writer.staging import job_parts

if TYPE_CHECKING:
    from collections.abc import Iterable
    from datetime import datetime

    from kvexport.dtypes import Array
    from kvexport.keys import Keys
    from kvexport.snapshots.snapshot import Snapshot
    from kvexport.streams.stream import Refused
    from kvexport.workers.tasks import Progress
    from kvexport.writer.report import Report

PathLike = str | os.PathLike[str]


def open_store(
    url: PathLike | None = None,
    *,
    cache_mb: float | None = None,
    search_mb: float | None = None,
    timeout: float = DEFAULT_TIMEOUT,
) -> Store:
    """Without a URL: $KVEXPORT_STORE, else LMDB in ./kvexport-data. Nothing is read or created until it is needed.

    `cache_mb` keeps up to that many MiB of rows in memory, and searches may take `search_mb`.
    A read from Redis fails after `timeout` seconds.
    """
    return Store(url, cache_mb=cache_mb, search_mb=search_mb, timeout=timeout)


def export(source: PathLike, *, store: PathLike | None = None, model: str | None = None, **options: Any) -> Report:
    """Export a checkpoint as a new version. Each flag of `kvexport export` is a keyword: `with_optimizer=True`."""
    with open_store(store) as opened:
        return opened.export(source, model, **options)


class Store:
    """Safe to share between threads. A `version` is a number or a label."""

    def __init__(
        self, url: PathLike | None, *, cache_mb: float | None, timeout: float, search_mb: float | None = None
    ) -> None:
        cache_mb, timeout = checked("cache_mb", cache_mb, float), checked("timeout", timeout, float)
        search_mb = DEFAULT_SEARCH_MB if search_mb is None else checked("search_mb", search_mb, float)
        for name, mebibytes in (("--cache-mb", cache_mb or 0), ("--search-mb", search_mb)):
            if not 0 <= mebibytes < math.inf:
                raise OptionError(f"{name} cannot be {mebibytes}")
        given = os.fspath(url or os.environ.get("KVEXPORT_STORE") or "")
        self._backend = open_backend(given, timeout=timeout)
        self.location = self._backend.location
        self.remote = self._backend.remote
        self._url = given if self.remote else self.location  # For workers, whose directory may be another.
        self._address = Address(self._url, timeout)
        self._library = Library(MemoryTier(int(cache_mb * (1 << 20))) if cache_mb else None, SearchMemory(search_mb))

    def __enter__(self) -> Store:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<Store {self.location}>"

    def close(self) -> None:
        self._library.close()
        self._backend.close()

    def cache_stats(self) -> CacheStats | None:
        return self._library.tier.stats() if self._library.tier else None

    def search_bytes(self) -> int:
        """How much memory is kept for searches."""
        return self._library.search_memory.nbytes

    def models(self) -> list[str]:
        """With those whose catalog is damaged or lost, which raise a StoreError when they are read."""
        return [name for name in sorted({*self._backend.models(), *self._library.models_seen}) if self._is_listed(name)]

    def history(self, model: str) -> ModelInfo:
        found = self._existing(model)
        return model_info(model, found.require(self._library.catalog(found)))

    def snapshot(self, model: str, version: int | str | None = None) -> Snapshot:
        """The live version by default. It reads the catalog each time; the snapshot itself never changes."""
        return self._library.snapshot(self._existing(model), LIVE if version is None else version)

    def export(
        self, source: PathLike, model: str | None = None, *, progress: Progress | None = None, **options: Any
    ) -> Report:
        path = os.fspath(source)
        target = self._target(path, model)
        report = export_checkpoint(target, path, chosen := ExportOptions(**options), progress)
        finish_export(target, chosen, report)
        return report

    def watcher(self, directory: PathLike, model: str | None = None, **options: Any) -> Watcher:
        """Each `look()` of the result exports the checkpoints in the directory that have become complete."""
        if options.get("step") is not None:
            raise OptionError("--step is that of one checkpoint, so it cannot go with watch")
        path = os.fspath(directory)
        target = self._target(path, model)
        return Watcher(target, path, ExportOptions(**options), lambda found: self.export(found, target.name, **options))

    def writer(
        self,
        model: str,
        base: int | str | None = None,
        *,
        source: str | None = None,
        step: int | None = None,
        run: str | None = None,
        job: str | None = None,
        part: int | None = None,
        parts: int | None = None,
        **options: Any,
    ) -> DBWriter:
        """A new version; with a `base`, a delta over that one. `source`, `step` and `run` go into the history.

        With a `job`, the writer is number `part` of `parts` that make one version together, which `commit` publishes.
        """
        target, chosen = self._model(model), WriteOptions(**options)
        part, parts = checked("part", part, int), checked("parts", parts, int)
        origin, root = (
            _origin(source, step, run),
            scratch_root(target, chosen.scratch_dir, shared=bool(job) or uses_ray(chosen)),
        )
        if (job, part, parts) == (None, None, None):
            return DBWriter(
                Lease.begin(target, base, None, root), chosen, origin, then=partial(finish_export, target, chosen)
            )
        if not job or part is None or parts is None or not 0 <= part < parts:
            raise ValueError(f"a job's writer needs job, parts, and a part from 0 to parts - 1, not {part} of {parts}")
        if late := sorted(options.keys() - {"scratch_dir", "max_mb_per_s"}):
            raise ValueError(f"give {', '.join(map(flag, late))} to the job's commit, not to its writers")
        return DBWriter(Lease.join(target, job, parts, base, root), chosen, origin, part=part)

    def commit(
        self,
        model: str,
        job: str,
        *,
        source: str | None = None,
        step: int | None = None,
        run: str | None = None,
        **options: Any,
    ) -> Report:
        """Publish a job's parts as one version. If it fails, the parts stay, so that some can be written again."""
        chosen, lease = WriteOptions(**options), Lease.of_job(self._existing(model), job)
        try:
            then = partial(finish_export, lease.model, chosen)
            with DBWriter(lease, chosen, _origin(source, step, run), then=then) as writer:
                for part in job_parts(writer.runner.workspace, lease.pending):
                    writer.add_part(part)
                return writer.publish()
        except StoreError:
            lease.check(lease.model.catalog())  # Another commit of the job may have cleared its parts away.
            raise

    def discard(self, model: str, job: str) -> None:
        """Free the parts of a job that will not be committed."""
        lease = Lease.of_job(self._existing(model), job)
        cleanup.discard(lease.model, lease.export, lease.pending)

    def stream(
        self,
        model: str,
        run: str | None = None,
        *,
        interval: float = 1.0,
        allow_changes: bool = False,
        allow_nan: bool = False,
        max_row_drop: float | None = None,
        keep: int | None = None,
        keep_full: int | None = None,
        keep_for: str | float | None = None,
        on_refused: Refused | None = None,
    ) -> Stream:
        """Updates from a training run, published as a version at least every `interval` seconds."""
        checks: dict[str, Any] = {"allow_changes": allow_changes, "allow_nan": allow_nan, "max_row_drop": max_row_drop}
        options = WriteOptions(keep=keep, keep_full=keep_full, keep_for=keep_for, **checks)
        return Stream(self._model(model), run, interval, options, on_refused)

    def promote(self, model: str, version: int | str, label: str = LIVE) -> int:
        """Point a label at a version. Promoting to live lifts a hold."""
        found = self._existing(model)
        while (number := labels.promote(found, version, label)) is None:
            version = catch_up(found, version, PublishOptions()).version
        return number

    def resume(self, model: str) -> int:
        """After a rollback, let the stream go on. What it has stored since goes live."""
        return labels.resume(self._existing(model))

    def rollback(
        self,
        model: str,
        *,
        hold: bool = False,
        to_step: int | None = None,
        to_time: datetime | str | None = None,
        to_full: bool = False,
    ) -> int:
        """Back to the version that was live before, or further. A stream then waits for `resume`.

        With `hold`, exports stay staged until someone promotes.
        """
        target = target_of(checked("to_step", to_step, int), to_time, full=bool(checked("to_full", to_full, bool)))
        return labels.rollback(self._existing(model), target, hold=bool(checked("hold", hold, bool)))

    def unlabel(self, model: str, label: str) -> None:
        labels.remove_label(self._existing(model), label)

    def prune(
        self, model: str, keep: int | None = None, *, keep_full: int | None = None, keep_for: str | float | None = None
    ) -> list[int]:
        """Free the versions that have no label and that no rule keeps. Returns the numbers that went."""
        found = self._existing(model)
        retention = Retention.of(checked("keep", keep, int), checked("keep_full", keep_full, int), keep_for)
        if not retention:
            raise OptionError("say what to keep, with --keep, --keep-full or --keep-for")
        if not any(version.streamed for version in found.catalog().versions) and retention == Retention(keep):
            retention = replace(retention, spares_full=False)  # Whoever gives only a count means just that many.
        removed = cleanup.prune(found, retention)
        repack(found)
        return removed

    def delete(self, model: str, version: int | None = None) -> list[int]:
        """A whole model, or one version that has no label. Returns the numbers that went."""
        found = self._existing(model)
        return cleanup.delete_model(found) if version is None else [cleanup.delete_version(found, version)]

    def erase(
        self,
        model: str,
        table: str | Iterable[str],
        keys: Keys,
        *,
        by_row: bool = False,
        cancel_exports: bool = False,
        progress: Progress | None = None,
    ) -> erasure.ErasureReport:
        """Remove keys from every version, and keep them out of later ones. If it is interrupted, call it again.

        Several tables take one pass. `by_row` is for a matrix that hashes its ids.
        """
        tables, by_row = [table] if isinstance(table, str) else list(table), bool(checked("by_row", by_row, bool))
        found, cancel = self._existing(model), bool(checked("cancel_exports", cancel_exports, bool))
        try:
            return erasure.erase(found, tables, keys, by_row=by_row, cancel_exports=cancel, progress=progress)
        finally:
            with suppress(NotFoundError, StoreError):
                self._library.refresh(found)

    def erased(self, model: str) -> list[erasure.ErasedInfo]:
        """The tables that have erased keys."""
        return erasure.erased_tables(self._existing(model))

    def is_erased(self, model: str, table: str, keys: Keys) -> Array:
        return erasure.are_erased(self._existing(model), table, keys)

    def lift(self, model: str, table: str, keys: Keys) -> int:
        """Let erased keys be written again. Returns how many of them were erased."""
        return erasure.lift(self._existing(model), table, keys)

    def lift_all(self, model: str, table: str | None = None) -> None:
        """Let all the erased keys of a table, or of the whole model, be written again."""
        erasure.lift_all(self._existing(model), table)

    def verify(
        self,
        model: str,
        version: int | str = LIVE,
        *,
        against: PathLike | None = None,
        progress: Progress | None = None,
        **options: Any,
    ) -> Verdict:
        """Reread a version against its digests and, if given, a checkpoint read with the export's own options."""
        found = self._existing(model)
        source = None if against is None else os.fspath(against)
        return verify(found, found.version(found.catalog(), version), source, ExportOptions(**options), progress)

    def diff(self, model: str, old: int | str | None = None, new: int | str = LIVE) -> diff.Diff:
        """Without `old`, from the version stored before `new`."""
        after = self.snapshot(model, new)
        earlier = [info.version for info in self.history(model).versions if info.version < after.version]
        if old is None and not earlier:
            raise NotFoundError(f"{model!r} has no version before {after.version} to compare it with", "version")
        return diff.diff(self.snapshot(model, earlier[-1] if old is None else old), after)

    def copy(
        self,
        model: str,
        to: Store,
        version: int | str = LIVE,
        *,
        as_model: str | None = None,
        progress: Progress | None = None,
        **options: Any,
    ) -> Report:
        """Make a version the next one of a model in another store, as an export would."""
        found, chosen = self._existing(model), WriteOptions(**vars(PublishOptions(**options)))
        target = to._model(as_model or model)
        report = copy(found, found.version(found.catalog(), version), target, chosen, progress)
        finish_export(target, chosen, report)
        return report

    def restore(self, model: str, out: PathLike, version: int | str = LIVE, *, format: str | None = None) -> None:
        """Write a version as safetensors or Parquet, to a path or an fsspec URL. It can be exported again."""
        from kvexport.commands.restore import restore

        found = self._existing(model)
        require_cleared(found, found.version(found.catalog(), version))
        restore(self.snapshot(model, version), out, format)

    def _is_listed(self, name: str) -> bool:
        try:
            return bool(self._library.catalog(self._existing(name)).versions)
        except StoreError:
            self._backend.models()  # Raises if the fault is the whole store's.
            return True

    def _existing(self, name: str) -> Model:
        if not is_name(name):
            raise NotFoundError(
                f"there is no model {name!r:.140}: a name is letters, digits, '.', '_' and '-'", "model"
            )
        return self._model(name)

    def _target(self, path: str, name: str | None) -> Model:
        model = self._model(default_model_name(path) if name is None else name)
        if name is None:
            require_same_source(model, path)
        return model

    def _model(self, name: str) -> Model:
        return Model(self._address, self._backend, name)


def _origin(source: str | None, step: int | None, run: str | None) -> Origin:
    return Origin(None if source is None else str(source), None if step is None else int(step), run=check_run(run))
