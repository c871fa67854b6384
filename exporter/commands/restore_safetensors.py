"""Writes a version as one safetensors file, in the layout that checkpoints/restored/safetensors.py reads."""

from __future__ import annotations

import json
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from msgspec.structs import replace

from kvexport.checkpoints.restored.description import METADATA_KEY, Described, Description
from kvexport.checkpoints.restored.safetensors import Part, parts_of
from kvexport.checkpoints.safetensors_header import DTYPES
from kvexport.commands.restore_entries import Entries
from kvexport.dtypes import Array, dtype_named, raw_bytes

LARGEST_SIZE = 1 << 62  # Stands for sizes that are not yet known, when the header's room is measured.


def write_safetensors(source: Entries, description: Description, path: Path) -> None:
    entries = list(_with_tensor_names(description.entries))
    metadata = {"format": "pt", METADATA_KEY: replace(description, entries=entries).encode()}
    parts = {entry.parts[role]: part for entry in entries for role, part in parts_of(entry).items()}
    with path.open("wb") as file:
        writer = _SafetensorsWriter(file, parts, metadata)
        for entry in entries:
            for role, block in _pieces(source, entry):
                writer.append(entry.parts[role], block)
        writer.finish()


def _with_tensor_names(entries: list[Described]) -> Iterator[Described]:
    """A plain tensor keeps its name. The pieces of anything else are NAME.keys, NAME.values and so on."""
    taken = {entry.name for entry in entries} | {"__metadata__"}
    for entry in entries:
        roles = list(parts_of(entry))
        if roles == ["values"] and entry.name != "__metadata__":
            yield replace(entry, parts={"values": entry.name})
        else:
            yield replace(entry, parts={role: _unused(f"{entry.name}.{role}", taken) for role in roles})


def _unused(name: str, taken: set[str]) -> str:
    while name in taken:
        name += "_"
    taken.add(name)
    return name


def _pieces(source: Entries, entry: Described) -> Iterator[tuple[str, Array]]:
    """The next block of each of an entry's parts, with the part's role."""
    text_size = 0

    def split(role: str, block: Array) -> Iterator[tuple[str, Array]]:
        nonlocal text_size
        if not block.dtype.hasobject:
            yield role, block
            return
        texts = block.tolist()
        yield "offsets", text_size + np.fromiter(map(len, texts), np.int64).cumsum()
        text = b"".join(texts)
        text_size += len(text)
        yield "bytes", np.frombuffer(text, np.uint8)

    if "offsets" in entry.parts:
        yield "offsets", np.zeros(1, np.int64)
    if entry.key_type:
        for keys, vectors in source.scan(entry.name):
            yield from split("keys", keys)
            yield "values", vectors
    else:
        for block in source.tensor_blocks(entry.name):
            yield from split("values", block)


class _SafetensorsWriter:
    """Writes tensors side by side. Those of unknown size go last, and must be appended to one after another."""

    def __init__(self, file: BinaryIO, parts: dict[str, Part], metadata: dict[str, str]) -> None:
        self._file, self._parts, self._metadata = file, parts, metadata
        widest = self._header(dict.fromkeys(parts, (LARGEST_SIZE, 2 * LARGEST_SIZE)))
        self._header_size = len(widest) + -len(widest) % 8
        self._extents: dict[str, tuple[int, int]] = {}  # What has been written of each.
        self._end = 0
        # The widest elements first, so that every tensor is aligned for those who map the file.
        for name, part in sorted(parts.items(), key=lambda item: -dtype_named(item[1].dtype).itemsize):
            if part.shape is not None:
                self._extents[name] = (self._end, self._end)
                self._end += math.prod(part.shape) * dtype_named(part.dtype).itemsize

    def append(self, name: str, block: Array) -> None:
        start, stop = self._extents.get(name, (self._end, self._end))
        self._file.seek(8 + self._header_size + stop)
        stop += self._file.write(raw_bytes(block).data)
        self._extents[name] = start, stop
        self._end = max(self._end, stop)

    def finish(self) -> None:
        header = self._header(dict.fromkeys(self._parts, (self._end, self._end)) | self._extents)
        self._file.seek(0)
        self._file.write(self._header_size.to_bytes(8, "little") + header.ljust(self._header_size))

    def _header(self, extents: dict[str, tuple[int, int]]) -> bytes:
        codes = {dtype: code for code, dtype in DTYPES.items()}
        fields: dict[str, Any] = {"__metadata__": self._metadata}
        for name, (start, stop) in extents.items():
            dtype, shape = self._parts[name]
            shape = (stop - start,) if shape is None else shape
            fields[name] = {"dtype": codes[dtype], "shape": shape, "data_offsets": (start, stop)}
        return json.dumps(fields, separators=(",", ":")).encode()
