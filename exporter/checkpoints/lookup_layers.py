"""Key maps from the layers of a model that turn ids into row numbers, whichever file described them."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from typing import NamedTuple, TextIO

import numpy as np

from kvexport.checkpoints.checkpoint import Checkpoint, SavedKeyMap, Table, Tensor
from kvexport.checkpoints.entries import not_followed
from kvexport.checkpoints.vocabularies.ids import IdRows, Ids, Vocabulary
from kvexport.dtypes import KeyType
from kvexport.errors import CheckpointError
from kvexport.format.fallbacks import Fallback, rows_needed

BLOCK_TOKENS = 1 << 15
MAX_TOKEN = 1 << 18


class NotFollowed(Exception):
    """A mapping that we recognise, but cannot repeat. The message says why."""


@dataclass(frozen=True, eq=False)
class Mapper:
    """A lookup layer, or without `ids` a hashing layer."""

    layer: str
    key_type: KeyType
    ids: Ids | None
    fallback: Fallback | None

    @property
    def origin(self) -> str:
        kind = "Hashing" if self.ids is None else "StringLookup" if self.key_type == "string" else "IntegerLookup"
        return f"Keras {kind}"


class Feed(NamedTuple):
    mapper: Mapper
    embedding: str  # The layer's name.
    matrix: Tensor


def numbered(tokens: Iterable[bytes], first: int = 0) -> Iterator[IdRows]:
    rest = iter(tokens)
    while block := list(islice(rest, BLOCK_TOKENS)):
        yield IdRows.of(block, np.arange(first, first + len(block)))
        first += len(block)


def lines_of(text: TextIO, origin: object, *, keep_last: bool = False) -> Iterator[bytes]:
    """Only a newline ends one. What follows the last is a line if it is not empty, or with `keep_last`."""
    rest = b""
    while block := text.read(MAX_TOKEN):
        *lines, rest = (rest + block.encode()).split(b"\n")
        if len(rest) > MAX_TOKEN:
            raise CheckpointError(f"{origin} has a line of over {MAX_TOKEN} bytes, so it is no vocabulary")
        yield from lines
    if rest or keep_last:
        yield rest


def unsigned_salt(halves: Sequence[int]) -> tuple[int, int]:
    return halves[0] % (1 << 64), halves[1] % (1 << 64)


def with_mask(ids: Ids, mask: bytes | None) -> Ids:
    """The mask token has row 0, whatever else is listed."""
    if mask is None:
        return ids

    def read() -> Iterator[IdRows]:
        yield IdRows.of([mask], [0])
        for keys, rows in ids.read():
            kept = [key != mask for key in keys] if keys.dtype.hasobject else keys != int(mask)
            yield IdRows(keys[kept], rows[kept])

    return replace(ids, read=read)


def add_key_maps(checkpoint: Checkpoint, feeds: Iterable[Feed]) -> None:
    """A map takes its layer's name, or LAYER/EMBEDDING where that name feeds several."""
    unique = list({(feed.mapper, feed.matrix.name): feed for feed in feeds}.values())
    uses = Counter(feed.mapper.layer for feed in unique)
    names = [m.layer if uses[m.layer] == 1 else f"{m.layer}/{embedding}" for m, embedding, _ in unique]
    read = {mapper: mapper.ids and Vocabulary.of(mapper.ids, mapper.key_type) for mapper in {f.mapper for f in unique}}
    tables: dict[Mapper, Table | None] = {}
    key_maps = []
    for name, (mapper, _, matrix) in zip(names, unique, strict=True):
        vocabulary = read[mapper]
        needed = max(vocabulary.length if vocabulary else 0, rows_needed(mapper.fallback))
        if names.count(name) > 1 or needed > matrix.shape[0]:
            clash = f"other layers are named {name!r} too; rename them"
            reason = clash if names.count(name) > 1 else f"it needs {needed} rows, and there are {matrix.shape[0]}"
            not_followed(checkpoint, f"{mapper.origin} {mapper.layer!r}", reason, matrix)
            continue
        table = tables.setdefault(mapper, vocabulary.table(name) if vocabulary else None)
        key_maps.append(SavedKeyMap(name, matrix.name, table, mapper.fallback, mapper.key_type, mapper.origin))
    checkpoint.key_maps = [*checkpoint.key_maps, *key_maps]
