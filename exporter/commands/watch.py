"""Exporting each new checkpoint in a directory once it is complete."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from kvexport.checkpoints.files import Location
from kvexport.checkpoints.registry import KNOWN_BY_LOOK, READERS, recognised
from kvexport.checkpoints.vocabularies.stated import stated_files
from kvexport.commands.inherited import inherited
from kvexport.commands.source import Source
from kvexport.errors import CheckpointError, StoreError, UnreachableError
from kvexport.format.catalog import LIVE
from kvexport.options import ExportOptions
from kvexport.versions.model import Model
from kvexport.writer.report import Report, log

_UNFINISHED_OR_PIECE = re.compile(r"^\.|\d-of-\d|\.distcp$|(^|[._-])(te?mp|temporary|part|partial|incomplete)($|[._-])")
_RECENT = 16  # Older entries of the directory are not opened at every look.

_State = tuple[str, str]  # A path and its stamp.


class Watcher:
    """A checkpoint is complete once it opens and its files are the same at two looks in a row.

    Only one newer than all that were handled is exported, so a model never goes back by itself.
    """

    def __init__(self, model: Model, directory: str, options: ExportOptions, export: Callable[[str], Report]) -> None:
        self._model, self.directory, self._options, self._export = (
            model,
            Location.parse(directory).path,
            options,
            export,
        )
        self._handled: set[str] = set()
        self._refused: set[str] = set()
        self._passed: set[_State] = set()
        self._seen_before: set[str] = set()
        self._complaints: set[str] = set()
        self._has_begun = False
        self._earlier: dict[str, Any] = {}  # The options that a delta inherits.
        self._with_ids: dict[Location, Source] = {}  # Opening one reads all its ids, so it is kept between looks.

    def look(self) -> Iterator[Report]:
        """Export what has become ready. Failures are logged; the store's and the network's are tried again."""
        try:
            catalog = self._model.catalog()
            self._handled |= {*catalog.removed, *(version.fingerprint or "" for version in catalog.versions)}
            live = catalog.find(LIVE) if self._options.delta else None
            self._earlier = self._model.manifest(live).options if live else {}
            states = {candidate: _state(candidate) for candidate in self._candidates()}
            candidates = {candidate: state for candidate, state in states.items() if state not in self._passed}
            self._with_ids = {place: source for place, source in self._with_ids.items() if place in candidates}
            for source, older in self._ready(candidates):
                try:
                    report = self._export(source.location.path)
                except UnreachableError:
                    raise
                except ValueError as error:
                    self._refused.add(source.fingerprint)
                    self._complain(f"skipped until it changes: {error}")
                else:
                    self._handled.add(source.fingerprint)
                    self._pass(older)
                    yield report
        except (StoreError, CheckpointError) as error:
            self._complain(f"will try again: {error}")

    def _ready(self, candidates: dict[Location, _State]) -> list[tuple[Source, list[_State]]]:
        """Oldest first, each with those older than it. At the start only the newest counts."""
        new, states = [], list(candidates.values())
        for place, candidate in enumerate(list(candidates)[:_RECENT]):
            source = self._opened(candidate)
            if source and source.fingerprint in self._handled:
                self._pass(states[place + 1 :])
                break
            if source and source.fingerprint not in self._refused:
                new.append((source, states[place + 1 :]))
        seen_before, self._seen_before = self._seen_before, {source.fingerprint for source, _ in new}
        ready = [(source, older) for source, older in new if source.fingerprint in seen_before]
        return ready[::-1] if self._has_begun else ready[:1]

    def _pass(self, older: list[_State]) -> None:
        """They stay passed even when the newer checkpoint is removed or overwritten."""
        self._passed.update(older)
        self._has_begun = True

    def _opened(self, candidate: Location) -> Source | None:
        try:
            options = inherited(self._options, self._earlier, candidate.path)
            source = self._with_ids.pop(candidate, None)
            if not (source and source.options == options and source.is_current()):
                source = Source(candidate.path, options)
            if source.checkpoint.id_files:
                self._with_ids[candidate] = source
            if any(len(entry.shape) == 2 for entry in source.chosen()):
                return source
            raise CheckpointError(f"{candidate} holds no table or matrix")
        except UnreachableError:
            raise  # Going on without this one could export an older one in its place.
        except CheckpointError as error:
            self._complain(f"not exported: {error}")
            return None

    def _candidates(self) -> list[Location]:
        directory, stated = Location(self.directory), self._options.format  # Afresh, as a Location remembers.
        directory.require_access()
        if not directory.is_dir():
            raise CheckpointError(f"{directory} is not a directory")
        if recognised(directory, ["tensorflow"], self._options):  # It names its newest checkpoint and increment.
            return [directory]
        # A log of metrics looks like a table of vectors, so text counts only when it is asked for.
        formats = [stated] if stated else [name for name in READERS if name not in KNOWN_BY_LOOK]
        ids = stated_files(self._options.inheriting(self._earlier), directory)
        others = (child for child in directory.children() if child not in ids)
        whole = (child for child in others if not _UNFINISHED_OR_PIECE.search(child.name.lower()))
        children = [child for child in whole if child.is_dir() or recognised(child, formats, self._options)]
        return _by_age(children)[::-1] or [directory] * bool(recognised(directory, formats, self._options))

    def _complain(self, message: str) -> None:
        if message not in self._complaints:
            self._complaints.add(message)
            log.warning("%s", message)


def _state(location: Location) -> _State:
    try:
        return location.path, location.stamp()
    except UnreachableError:
        raise
    except CheckpointError:
        return location.path, ""


def _by_age(locations: list[Location]) -> list[Location]:
    """By their numbers where the names differ in nothing else, since copying upsets times."""
    by_number = sorted(locations, key=lambda location: list(map(int, re.findall(r"[0-9]+", location.name))))
    if len({re.sub(r"[0-9]+", "0", location.name) for location in locations}) < 2 or not locations[0].is_local:
        return by_number
    times = {}
    for location in by_number:
        with suppress(OSError):  # The trainer may be removing old ones.
            times[location] = Path(location.path).stat().st_mtime_ns
    return sorted(times, key=times.__getitem__)
