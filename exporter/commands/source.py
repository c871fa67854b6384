"""A checkpoint as an export sees it: what is chosen from it, and whether it is still the same."""

from __future__ import annotations

import dataclasses
import os
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

from msgspec.structs import replace
from xxhash import xxh3_128, xxh3_128_hexdigest

from kvexport.backends.contract import Backend, Load
from kvexport.checkpoints.checkpoint import Checkpoint, SavedEntry, SavedKeyMap, Table, Tensor
from kvexport.checkpoints.files import Location
from kvexport.checkpoints.options import ReadOptions
from kvexport.checkpoints.registry import open_checkpoint
from kvexport.commands.renaming import renamed
from kvexport.dtypes import name_of
from kvexport.errors import CheckpointError
from kvexport.findings import Finding, note, refusal, to_paste
from kvexport.format.manifest import KeyMap, vocabulary_name
from kvexport.format.totals import Totals
from kvexport.options import ExportOptions, deciding_content, flag
from kvexport.rules import as_list, matches, parse_rules
from kvexport.tables.layouts import LAYOUTS
from kvexport.writer.forms import choose
from kvexport.writer.staging import Declared, Part

_GLOBS = ("include", "exclude", "table", "no_table", "by_row")
_PER_TABLE = [f.name for f in dataclasses.fields(ExportOptions) if f.metadata["metavar"].startswith("[GLOB=]")]

_reopened: dict[str, Checkpoint] = {}  # In a worker: the checkpoint of the export that it last served.


class Source:
    """Goes to workers without its checkpoint, which they open again, though not its files of ids."""

    def __init__(self, path: str | os.PathLike[str], options: ExportOptions) -> None:
        self.location = Location.parse(path).pinned()
        self.options = options
        self._checkpoint: Checkpoint | None = self._opened(with_ids=True)
        self.changes_only = False  # Whether only an incremental checkpoint's changes are exported.
        self._of_files, self._of_ids = fingerprint_of(self._checkpoint.files), fingerprint_of(self._checkpoint.id_files)
        self.fingerprint = digest_text(self._of_files, self._of_ids) if self._checkpoint.id_files else self._of_files

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "entries"} | {"_checkpoint": None}

    @property
    def checkpoint(self) -> Checkpoint:
        if self._checkpoint is None:
            key = digest_text(self.location.path, self.fingerprint, self.options)
            self._checkpoint = _reopened.get(key) or self._opened(with_ids=False)
            if key not in _reopened:
                self.check_unchanged()
                _reopened.clear()
                _reopened[key] = self._checkpoint
        return self._checkpoint

    def _opened(self, *, with_ids: bool) -> Checkpoint:
        checkpoint = open_checkpoint(self.location.path, self.options, with_ids=with_ids)
        self._saved_names, by_row = _names_in(checkpoint), as_list(self.options.by_row)
        checkpoint = renamed(_by_row(checkpoint, by_row), self.options.rename, str(self.location), strict=with_ids)
        return _by_row(checkpoint, by_row)

    def left_out(self, entry: SavedEntry) -> str | None:
        """Why, if it is."""
        names, include = (entry.name, entry.short_name), as_list(self.options.include)
        if any(matches(glob, *names) for glob in as_list(self.options.exclude)):
            return "excluded"
        if include and not any(matches(glob, *names) for glob in include):
            return "not included"
        return "optimizer state" if entry.optimizer and not self.options.with_optimizer else None

    def chosen(self) -> list[SavedEntry]:
        increment = self.checkpoint.increment
        entries = increment.changes if increment and self.changes_only else self.checkpoint.entries
        return [entry for entry in entries if not self.left_out(entry)]

    def key_maps(self) -> dict[str, KeyMap]:
        key_maps, first_with = {}, dict[str, str]()
        for saved in self._saved_key_maps():
            first = first_with.setdefault(saved.vocabulary.name, saved.name) if saved.vocabulary else None
            ids = None if first is None else vocabulary_name(first)
            key_maps[saved.name] = KeyMap(saved.matrix, ids, saved.fallback, saved.key_type, saved.origin)
        return key_maps

    def vocabularies(self) -> dict[str, Table]:
        """Those of the key maps, under the names that they are stored by."""
        key_maps = self.key_maps()
        named = ((key_maps[saved.name].vocabulary, saved.vocabulary) for saved in self._saved_key_maps())
        return {name: dataclasses.replace(ids, name=name) for name, ids in named if name and ids}

    @cached_property
    def entries(self) -> dict[str, SavedEntry]:
        return {entry.name: entry for entry in self.to_read()}

    def to_read(self) -> list[SavedEntry]:
        return [*self.chosen(), *self.vocabularies().values()]

    def _saved_key_maps(self) -> list[SavedKeyMap]:
        """A key map is exported whenever its matrix is."""
        chosen = {entry.name for entry in self.chosen()}
        return [saved for saved in self.checkpoint.key_maps if saved.matrix in chosen]

    def declarations(self) -> Part:
        """Every entry, without its data. Of tied weights, the first that is exported stands for the others."""
        part, tied = Part(key_maps=self.key_maps()), defaultdict[str, list[str]](list)
        is_table = {key_map.vocabulary: False for key_map in part.key_maps.values()}
        is_table |= {key_map.matrix: True for key_map in part.key_maps.values()}
        for entry in self.to_read():
            if entry.name in part.entries:
                raise CheckpointError(f"{self.location} holds two things named {entry.name!r}")
            described = declared(entry)
            part.declare(entry.name, replace(described, table=is_table.get(entry.name, described.table)))
            tied[getattr(entry, "same_as", None) or entry.name].append(entry.name)
        for names in (names for names in tied.values() if len(names) > 1):
            table = any(choose(name, part.entries[name].declared, self.options, None).table for name in names)
            for name in names:
                staged = part.entries[name]
                staged.declared = replace(staged.declared, table=table, same_as=None if name == names[0] else names[0])
        return part

    def loads(self, backend: Backend, layout: str) -> list[Load]:
        """About what the entries will be in a store."""
        declarations, loads = self.declarations().entries, []
        for entry in self.to_read():
            if not declarations[entry.name].declared.same_as:
                form = choose(entry.name, declarations[entry.name].declared, self.options, None).form
                loads.append(
                    LAYOUTS[layout].load(
                        backend, form, Totals(entry.rows if isinstance(entry, Table) else form.records)
                    )
                )
        return loads

    def findings(self, given: ExportOptions) -> Iterator[Finding]:
        """The readers' findings that the options have not settled, and those of the `given` options."""
        left_out = {entry.name for entry in self.checkpoint.entries if self.left_out(entry)}
        keyed = {saved.matrix for saved in self.checkpoint.key_maps}
        for finding in self.checkpoint.findings:
            if finding.entry not in left_out and not (finding.unless_keyed and finding.entry in keyed):
                yield finding
        yield from self._of_options(dataclasses.replace(given, exclude=self.options.exclude))

    def _of_options(self, given: ExportOptions) -> Iterator[Finding]:
        """An inherited glob may outlive its table, but one of --exclude may have lost sight of it."""
        stored = _names_in(self.checkpoint)
        globs = {key: as_list(getattr(given, key)) for key in _GLOBS}
        for key in _PER_TABLE:
            globs[key] = [rule.glob for rule in parse_rules(getattr(given, key), flag(key)) if rule.glob]
        for key, some in globs.items():
            is_read = hasattr(
                ReadOptions, key
            )  # Readers know the checkpoint's names, and all else those after --rename.
            names = [*self._saved_names, *stored] if key == "by_row" else self._saved_names if is_read else stored
            for glob in some:
                if not matches(glob, *names):
                    said = to_paste(flag(key), glob)
                    yield refusal(f"{said} matches nothing in {self.location}; `kvexport inspect` lists the names")
        staged = self.declarations().entries
        if not any(choose(name, one.declared, self.options, None).table for name, one in staged.items()):
            if bare := [rule.value for rule in parse_rules(self.options.dtype, "--dtype") if rule.glob is None]:
                yield note(f"--dtype {bare[-1]} applies to tables, and there are none; name some with --table")
            elif staged:
                yield note(
                    f"no embedding table is exported from {self.location}, only other tensors. If a matrix is one, "
                    "name it with --table; if the tables were saved apart from this, export them too"
                )

    def lineage(self) -> str:
        """The same for a full checkpoint and its increments, when they are exported alike."""
        increment = self.checkpoint.increment
        base = fingerprint_of(increment.base_files) if increment else self.fingerprint
        return digest_text(base, deciding_content(self.options))

    def identity(self) -> str:
        """Stricter than the fingerprint, for a resumed export: it tells a rewrite that kept the size and time."""
        files = [*self.checkpoint.files, *self.checkpoint.id_files]
        touched = [Path(file.path).stat().st_ctime_ns for file in files if file.is_local]
        return digest_text(self.fingerprint, touched, deciding_content(self.options))

    def check_unchanged(self) -> None:
        if fingerprint_of(self.checkpoint.files) != self._of_files:
            raise CheckpointError(f"{self.location} changed while it was being read; export it once it is complete")
        if self.checkpoint.id_files and fingerprint_of(self.checkpoint.id_files) != self._of_ids:
            raise CheckpointError(f"the ids of {self.location} changed while they were being read; export it again")

    def is_current(self) -> bool:
        """Whether opening it again would give the same, which this tells without reading the ids."""
        files = open_checkpoint(self.location.path, self.options, with_ids=False).files
        return (fingerprint_of(files), fingerprint_of(self.checkpoint.id_files)) == (self._of_files, self._of_ids)


def _names_in(checkpoint: Checkpoint) -> list[str | None]:
    names = [name for entry in checkpoint.entries for name in (entry.name, entry.short_name)]
    return [*names, *(saved.name for saved in checkpoint.key_maps)]


def _by_row(checkpoint: Checkpoint, globs: list[str]) -> Checkpoint:
    """The globs settle the doubts about ids. A matrix that one picks out is there to be looked up, so it is a table."""

    def matching(some: list[str]) -> set[str]:
        return {e.name for e in checkpoint.entries if any(matches(glob, e.name, e.short_name) for glob in some)}

    settled, tables = matching(globs), matching([glob for glob in globs if glob != "*"])
    checkpoint.findings = [one for one in checkpoint.findings if not (one.unless_keyed and one.entry in settled)]
    checkpoint.entries = [
        dataclasses.replace(e, embedding=True) if e.name in tables and isinstance(e, Tensor) else e
        for e in checkpoint.entries
    ]
    return checkpoint


def declared(entry: SavedEntry) -> Declared:
    if isinstance(entry, Table):
        return Declared(name_of(entry.dtype), (entry.dim,), entry.key_type, short_name=entry.short_name)
    dtype, table = name_of(entry.dtype), entry.embedding
    return Declared(
        dtype, entry.shape, table=table, short_name=entry.short_name, quantised=entry.quantised, blank=entry.blank
    )


def fingerprint_of(files: Sequence[Location]) -> str:
    """Names, sizes, times and first bytes. Not the directory, so that a checkpoint can be moved."""
    digest = xxh3_128()
    for file in sorted(files, key=str):
        fresh = Location(file.path)  # Without the size that it remembers.
        digest.update(ascii((file.name, fresh.stamp())).encode() + fresh.head(1 << 16))
    return digest.hexdigest()


def digest_text(*parts: object) -> str:
    return xxh3_128_hexdigest(ascii(parts).encode())
