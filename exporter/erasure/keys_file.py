"""The keys to erase, from any file that `--keys` can take ids from. One that has a second reading is refused."""

from __future__ import annotations

from typing import Any

from kvexport.checkpoints.columns.keys import Survey, as_keys
from kvexport.checkpoints.columns.text import quoted
from kvexport.checkpoints.vocabularies.opening import readings_of_file
from kvexport.checkpoints.vocabularies.reading import Reading
from kvexport.checkpoints.vocabularies.sources import files_named
from kvexport.erasure.hashes import MAX_KEYS
from kvexport.errors import CheckpointError
from kvexport.findings import to_paste


def keys_in(source: str, encoding: str | None) -> list[Any]:
    """The source is FILE or FILE:COLUMN. Digits in text stay text, since the table tells what they are."""
    files = files_named(source, [])
    if not files:
        raise CheckpointError(f"there is no file {source!r} to read keys from")
    file, [reading, *others] = files[0].location, readings_of_file(files[0], encoding, None)
    if others or reading.trust != "stated":
        choices = (
            f"{to_paste('--keys-file', f'{file}:{one.selector}')} gives {', '.join(map(quoted, one.ids.cells[:3]))}"
            for one in [reading, *others[:5]]
        )
        raise CheckpointError(f"{file} can be read in more than one way, so say which is right: {'; '.join(choices)}")
    for doubt in reading.sheet.doubts():
        if doubt.kind != "note":
            raise CheckpointError(doubt.text)
    if keys := _keys(reading):
        return keys
    raise CheckpointError(f"{file} holds no keys; write one a line")


def _keys(reading: Reading) -> list[Any]:
    survey, blocks, count = Survey(reading.ids), [], 0
    for cells, _, where in reading.blocks():
        survey.see(cells, where)
        blocks.append((cells, where))
        if (count := count + len(cells)) > MAX_KEYS:
            raise CheckpointError(f"{reading.sheet.origin} has more than the {MAX_KEYS:,} keys that a model can erase")
    key_type = "string" if reading.ids.spelling == "string" else survey.key_type([])
    are_numbers = key_type != "string" and (reading.ids.dtype is not None or "float" in survey.first)
    as_type, trim = key_type if are_numbers else "string", key_type != "string"
    keys = [key for cells, where in blocks for key in as_keys(cells, where, as_type, trim=trim).tolist()]
    if key_type == "string" and reading.ids.spelling != "string" and reading.selector != "@lines":
        # A wrong guess would leave one key in the store and destroy another.
        for key in (key.decode() for key in keys if key != key.strip()):
            raise CheckpointError(
                f"{reading.sheet.origin} has spaces around the key {quoted(key)}. Remove them or, if they belong to "
                "the key, give the keys as a JSON list"
            )
    return keys
