"""Which versions to keep. A version stays if any rule keeps it."""

from __future__ import annotations

import math
import re
import time
from dataclasses import dataclass

from kvexport.errors import OptionError
from kvexport.format.catalog import BEHIND, CATCH_UP, LIVE, Catalog

MAX_STREAMED = 1000  # Each reader and each commit handles the whole catalog, so it must not grow by the second.
_UNITS = {"": 1, "s": 1, "m": 60, "h": 3600, "d": 86400}


@dataclass(frozen=True)
class Retention:
    newest: int | None = None
    full: int | None = None
    seconds: float | None = None
    spares_full: bool = True  # Whether the full version under the live one stays, and those that are to follow it.

    @staticmethod
    def of(keep: int | None, keep_full: int | None, keep_for: str | float | None) -> Retention:
        for flag, count in (("--keep", keep), ("--keep-full", keep_full)):
            if (count or 0) < 0:
                raise OptionError(f"{flag} cannot be {count}")
        return Retention(keep, keep_full, None if keep_for is None else _seconds(keep_for), keep_full != 0)

    def __bool__(self) -> bool:
        return (self.newest, self.full, self.seconds) != (None, None, None)

    def outdated(self, catalog: Catalog) -> set[int]:
        if not self:
            return set()
        versions, live, head = catalog.versions, catalog.find(LIVE), catalog.head()
        since = math.inf if self.seconds is None else time.time() - self.seconds
        older = {v.number for v in versions[: max(0, len(versions) - (self.newest or 0))] if v.created < since}
        older -= set([version.number for version in reversed(versions) if not version.over][: self.full or 0])
        # Versions that never went live must not push out those that a rollback would return to.
        served = [*catalog.previously_live, *([live.number] if live else [])][::-1]
        older -= set(list(dict.fromkeys(served))[: self.newest or 0])
        if self.full:
            full_of = {version.number: version.full for version in versions}
            older -= set(list(dict.fromkeys(full_of.get(number) for number in served))[: self.full])
        if live and head and (live.over or head.over) and self.spares_full:
            older -= {live.full, *(version.number for version in versions if version.full > live.full)}
        return older - _held(catalog)


def surplus(catalog: Catalog) -> set[int]:
    """Beyond the newest streamed versions, only those that were compacted stay, since they need few batches."""
    streamed = [version for version in catalog.versions if version.streamed]
    return {version.number for version in streamed[:-MAX_STREAMED] if not version.compacted} - _held(catalog)


def _held(catalog: Catalog) -> set[int]:
    """A full version that is behind its run stays until it has caught up, or a later one has taken its place."""
    head, works = catalog.head(), catalog.pending.values()
    behind = (v.number for v in catalog.versions if BEHIND in v.held_back and head and v.number > head.full)
    catching_up = (work.base.number for work in works if work.work == CATCH_UP and work.base)
    return {*catalog.labels.values(), *catalog.waiting[-1:], *behind, *catching_up}


def _seconds(duration: str | float) -> float:
    if not (found := re.fullmatch(r"([0-9]+\.?[0-9]*) ?([smhd]?)", str(duration))):
        raise OptionError(f"--keep-for takes a time such as 90s, 30m, 6h or 7d, not {duration!r:.80}")
    return float(found[1]) * _UNITS[found[2]]
