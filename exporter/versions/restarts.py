"""Which versions have steps that a trainer abandoned when it started again. No stream goes on over those."""

from __future__ import annotations

from kvexport.format.catalog import Catalog, Version
from kvexport.versions.admission import FencedError
from kvexport.versions.model import Model

_AGAIN = "Open a new stream, and make the store equal to the model with Publisher(resync=True) or stream.restart()"


def begin(catalog: Catalog, restart: Version) -> None:
    """Until the trainer gives a step, any earlier version of its run may be past its checkpoint."""
    catalog.restarted = restart.number
    in_doubt = (one.number for one in _earlier(catalog, restart) if _is_past(one, -1))
    catalog.abandoned = dict.fromkeys(in_doubt, False) | catalog.abandoned


def settle(catalog: Catalog, version: Version, step: int) -> None:
    """The trainer goes on from this step."""
    for one in _earlier(catalog, version):
        if catalog.abandoned.get(one.number) or _is_past(one, step):
            catalog.abandoned[one.number] = True
        else:
            catalog.abandoned.pop(one.number, None)
    catalog.previously_live = [number for number in catalog.previously_live if not catalog.abandoned.get(number)]


def check(model: Model, catalog: Catalog, head: Version | None, rewinds: int | None) -> None:
    """Before a commit. A restart has `rewinds`, and holds only what differs from the head as it was then."""
    if rewinds not in (None, catalog.rewinds):
        raise FencedError(f"{model} was rolled back or promoted during the restart. {_AGAIN}")
    if rewinds is None and head and head.number in catalog.abandoned:
        raise FencedError(
            f"version {head.number} of {model} may have steps that its trainer abandoned when it started again, which "
            f"would be mixed with this stream's. {_AGAIN}"
        )


def _is_past(version: Version, step: int) -> bool:
    """An update without a step, such as an earlier restart, may be of any."""
    return bool(version.over) if version.step is None else version.step > step


def _earlier(catalog: Catalog, version: Version) -> list[Version]:
    ours = (one for one in catalog.versions if one.run == version.run or one.full == version.full)
    return [one for one in ours if one.number < catalog.restarted]
