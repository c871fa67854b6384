"""Exporting each new checkpoint in a directory once it is complete."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path

from kvexport.errors import CheckpointError, StoreError
from kvexport.layout.catalog import Model
from kvexport.options import ExportOptions
from kvexport.readers.files import Location
from kvexport.readers.registry import KNOWN_BY_LOOK, READERS, recognised
from kvexport.writing.report import Report, log
from kvexport.writing.source import Source

_UNFINISHED_OR_PIECE = re.compile(r"^\.|\d-of-\d|\.distcp$|(^|[._-])(te?mp|temporary|part|partial|incomplete)($|[._-])")
_RECENT = 16  # Older entries of the directory are not opened at every look.


class Watcher:
    """A checkpoint is complete once it opens and its files are the same at two looks in a row.

    Only one newer than all that were handled is exported, so a model never goes back by itself.
    """

    def __init__(self, model: Model, directory: str, options: ExportOptions, export: Callable[[str], Report]) -> None:
        self._model, self._directory, self._options, self._export = model, Location.parse(directory), options, export
        self._handled: set[str] = set()
        self._refused: set[str] = set()
        self._seen_before: set[str] = set()
        self._complaints: set[str] = set()
        self._has_begun = False

    def look(self) -> Iterator[Report]:
        """Export what has become ready. Failures are logged; those of the store are tried again at the next look."""
        try:
            self._handled |= {version.fingerprint or "" for version in self._model.catalog().versions}
            for source in self._ready():
                try:
                    report = self._export(source.location.path)
                except CheckpointError as error:
                    self._refused.add(source.fingerprint)
                    self._complain(f"skipped until it changes: {error}")
                else:
                    self._handled.add(source.fingerprint)
                    self._has_begun = True
                    yield report
        except (StoreError, CheckpointError) as error:
            self._complain(f"will try again: {error}")

    def _ready(self) -> list[Source]:
        """Oldest first. At the start only the newest counts, since the others would be replaced at once."""
        new = []
        for source in self._newest_first():
            if source.fingerprint in self._handled:
                self._has_begun = True
                break
            if source.fingerprint not in self._refused:
                new.append(source)
        seen_before, self._seen_before = self._seen_before, {source.fingerprint for source in new}
        ready = [source for source in new if source.fingerprint in seen_before]
        return ready[::-1] if self._has_begun else ready[:1]

    def _newest_first(self) -> Iterator[Source]:
        for candidate in self._candidates()[:_RECENT]:
            try:
                source = Source(candidate.path, self._options)
                if not any(len(entry.shape) == 2 for entry in source.chosen()):
                    raise CheckpointError(f"{candidate} holds no table or matrix")
            except CheckpointError as error:
                self._complain(f"not exported: {error}")
            else:
                yield source

    def _candidates(self) -> list[Location]:
        directory, stated = self._directory, self._options.format
        if not directory.is_dir():
            raise CheckpointError(f"{directory} is not a directory")
        if recognised(directory, ["tensorflow"]):  # It names its own newest checkpoint, and any increment of that.
            return [directory]
        # A log of metrics looks like a table of vectors, so text counts only when it is asked for.
        formats = [stated] if stated else [name for name in READERS if name not in KNOWN_BY_LOOK]
        whole = (child for child in directory.children() if not _UNFINISHED_OR_PIECE.search(child.name.lower()))
        children = [child for child in whole if child.is_dir() or recognised(child, formats)]
        return _by_age(children)[::-1] or [directory] * bool(recognised(directory, formats))

    def _complain(self, message: str) -> None:
        if message not in self._complaints:
            self._complaints.add(message)
            log.warning("%s", message)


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
