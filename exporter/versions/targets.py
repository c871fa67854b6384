"""Finding the version that a rollback goes to."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from datetime import datetime
from functools import partial

from kvexport.errors import NotFoundError, OptionError
from kvexport.format.catalog import LIVE, Catalog, Version
from kvexport.versions.model import Model

Target = Callable[[Model, Catalog], Version]


def target_of(step: int | None, when: datetime | str | None, *, full: bool) -> Target:
    if (step is not None) + (when is not None) + full > 1:
        raise OptionError("give only one of --to-step, --to-time and --to-full")
    if step is not None:
        return partial(_at_step, step)
    if when is not None:
        return partial(_at_time, _zoned(when))
    return _last_full if full else _previous


def _previous(model: Model, catalog: Catalog) -> Version:
    live = catalog.labels.get(LIVE)
    earlier = [version for version in _past(catalog) if version.number != live]
    return _last(model, earlier, "was live before this one")


def _last_full(model: Model, catalog: Catalog) -> Version:
    live = model.version(catalog, LIVE)
    fulls = [version for version in _past_and_fulls(catalog) if not version.over and version.number != live.number]
    under_live = [version for version in fulls if version.number == live.over]
    return _last(model, under_live or fulls, "is an earlier full export")


def _at_step(step: int, model: Model, catalog: Catalog) -> Version:
    live = model.version(catalog, LIVE)
    ours = [version for version in _past_and_fulls(catalog) if version.run == live.run or version.number == live.over]
    fitting = [version for version in ours if version.step is not None and version.step <= step]
    return _last(model, sorted(fitting, key=lambda version: version.step or 0), f"has this run's step {step} or less")


def _at_time(when: datetime, model: Model, catalog: Catalog) -> Version:
    fitting = [v for v in _past(catalog) if catalog.promoted.get(v.number, v.created) <= when.timestamp()]
    return _last(model, fitting, f"was live by {when.isoformat()}")


def _past(catalog: Catalog) -> list[Version]:
    """The versions that were live and were not rolled back from. The live one comes last."""
    return _usable(catalog, (*catalog.previously_live, catalog.labels.get(LIVE, 0)))


def _past_and_fulls(catalog: Catalog) -> list[Version]:
    """A full version that went live with streamed rows over it was never live by itself."""
    return _usable(catalog, dict.fromkeys(number for one in _past(catalog) for number in (one.full, one.number)))


def _usable(catalog: Catalog, numbers: Iterable[int]) -> list[Version]:
    listed = {version.number: version for version in catalog.versions if not catalog.abandoned.get(version.number)}
    return [listed[number] for number in numbers if number in listed]


def _last(model: Model, versions: list[Version], what: str) -> Version:
    if not versions:
        raise NotFoundError(
            f"no version of {model.name!r} that {what} is still stored; promote one by its number", "version"
        )
    return versions[-1]


def _zoned(when: datetime | str) -> datetime:
    example = "such as 2027-01-05T02:00Z or 2027-01-05T03:00+01:00"
    try:
        parsed = (
            when if isinstance(when, datetime) else datetime.fromisoformat(str(when).upper().replace("Z", "+00:00"))
        )
    except ValueError:
        raise OptionError(f"--to-time takes a time {example}, not {when!r:.80}") from None
    if parsed.utcoffset() is None:
        raise OptionError(f"--to-time needs a time with its zone, {example}; {when} could be in any")
    return parsed
