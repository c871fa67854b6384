"""What a version records of its export's options, and how a delta or a check of it takes them up again."""

from __future__ import annotations

import posixpath
import re
from collections.abc import Mapping
from dataclasses import replace
from pathlib import PurePosixPath
from typing import Any

from kvexport.checkpoints.files import URL, Location
from kvexport.checkpoints.options import GIVEN, GivenIds
from kvexport.checkpoints.registry import open_checkpoint
from kvexport.checkpoints.vocabularies.sources import directory_of, files_named, saved_in
from kvexport.commands.source import Source
from kvexport.errors import CheckpointError
from kvexport.options import ExportOptions, deciding_content, flag

_BESIDE = "keys_beside"  # The sources of --keys that lay in or above the checkpoint's directory, relative to it.
_CUT = " (without its credentials)"


def recorded(source: Source) -> dict[str, Any]:
    """Files of ids are recorded by their whole paths, since the next export may run in another directory."""
    options, home = deciding_content(source.options), directory_of(source.location)
    for glob, text in dict(options.get("keys", {})).items():
        text = GIVEN if isinstance(text, GivenIds) else text
        files = [] if text == GIVEN or saved_in(source.checkpoint, text) else files_named(text, [home])
        for file, selector in files[:1]:
            column = "" if selector is None else f":{selector}"
            text = file.path + column
            if _lies_in(file, home) or (home.is_local and _lies_in(home, file.parent)):
                options.setdefault(_BESIDE, {})[glob] = posixpath.relpath(str(file), str(home)) + column
        options["keys"][glob] = _without_credentials(text)
    if "ini" in options:
        options["ini"] = _without_credentials(options["ini"])
    return options


def inherited(given: ExportOptions, earlier: Mapping[str, Any], path: str) -> ExportOptions:
    """Fills in the options that were not given, for the checkpoint at `path`."""
    options = given.inheriting(earlier)
    _require_usable("ini", options.ini)
    if given.keys is not None or not options.keys:
        return replace(options, first_row=given.first_row)  # It belongs to the earlier ids.
    if open_checkpoint(path, options, with_ids=False).has_restored_maps:  # Deltas may have changed the ids since.
        return replace(options, keys=None, first_row=given.first_row, unknown_row=given.unknown_row)
    home, beside = directory_of(Location.parse(path)), earlier.get(_BESIDE, {})
    keys = {glob: _own_ids(home, text, beside.get(glob)) for glob, text in earlier["keys"].items()}
    files = {file.location for text in keys.values() for file in files_named(text, [])[:1]}
    for file in (file for file in files if file.is_local):
        for other in file.parent.children():
            if other not in files and re.sub("[0-9]+", "0", other.name) == re.sub("[0-9]+", "0", file.name):
                raise CheckpointError(
                    f"the last export took its ids from {file}, but there is {other.name}; pass --keys"
                )
    return replace(options, keys=keys)


def _own_ids(home: Location, earlier: str, relative: str | None) -> str:
    """Ids that lay beside the earlier checkpoint must lie beside this one, since they may have changed with it."""
    is_above = relative and relative.startswith("../")
    if relative is None or (is_above and any(_lies_in(home, file.parent) for file, _ in files_named(earlier, []))):
        _require_usable("keys", earlier)
        return earlier
    beside = f"{home.path}/{relative}" if home.is_local else (home / relative).path
    if not files_named(beside, []):
        raise CheckpointError(f"{home} lacks the ids {relative!r} that the last checkpoint had; pass --keys")
    return beside


def _lies_in(place: Location, folder: Location) -> bool:
    return PurePosixPath(str(place)).is_relative_to(str(folder))


def _require_usable(name: str, text: str | None) -> None:
    if text and (text == GIVEN or text.endswith(_CUT)):
        raise CheckpointError(f"{flag(name)} was {text}, which are never stored; pass {flag(name)} again")


def inherited_note(given: ExportOptions, options: ExportOptions, version: int) -> list[str]:
    before = deciding_content(given)
    flags = [flag(name) for name in deciding_content(options) if name not in before]
    sources = dict.fromkeys(_shown(rule.value) for rule in options.key_rules() if given.keys is None)
    ids = f"; the ids come from {', '.join(sources)}" if sources else ""
    return [f"using {', '.join(flags)} as version {version} was exported with{ids}"] if flags else []


def _shown(text: str) -> str:
    return str(Location(text)) if URL.match(text) else text


def _without_credentials(text: str) -> str:
    """What is left of a signed URL may name something else, so it is marked as of no further use."""
    return text if _shown(text) == text else _shown(text) + _CUT
