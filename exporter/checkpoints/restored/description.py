"""The metadata that `restore` writes and these readers read, as JSON under the key "kvexport"."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Annotated, Literal

import msgspec

from kvexport.boxes import boxes_of
from kvexport.checkpoints.arrays import check_shape
from kvexport.checkpoints.checkpoint import Checkpoint, KeyedRows, SavedKeyMap, Slice, Stream, Table, Tensor
from kvexport.checkpoints.files import Location
from kvexport.dtypes import Array, KeyType, dtype_named
from kvexport.errors import CheckpointError
from kvexport.format.manifest import KeyMap

METADATA_KEY = "kvexport"
PARQUET_INDEX = "_kvexport.json"  # Spark and pyarrow skip names that start with an underscore.
NUMBER_OR_STRING = r"^(string|bool|u?int\d+|b?float\d+(_\w+)?|complex\d+)$"


class Described(msgspec.Struct, frozen=True, omit_defaults=True):
    name: str
    dtype: Annotated[str, msgspec.Meta(pattern=NUMBER_OR_STRING)]
    shape: tuple[int, ...]  # Rows and width, for a table.
    table: bool
    key_type: KeyType | None = None  # None for a tensor, even one that is a table by its row numbers.
    short_name: str | None = None
    parts: dict[str, str] = {}  # Where its pieces are: tensors of the safetensors file, or a Parquet file.
    blank: tuple[Annotated[int, msgspec.Meta(ge=0, le=(1 << 63) - 1)], ...] = ()  # The erased rows of a matrix.

    def as_tensor(self, streams: Sequence[Stream[Slice]]) -> Tensor:
        dtype = dtype_named(self.dtype)
        return Tensor(
            self.name, dtype, self.shape, streams, embedding=self.table, short_name=self.short_name, blank=self.blank
        )

    def as_table(self, streams: Sequence[Stream[KeyedRows]]) -> Table:
        assert self.key_type
        dtype = dtype_named(self.dtype)
        return Table(self.name, dtype, self.shape[1], self.key_type, streams, short_name=self.short_name)


class Description(msgspec.Struct):
    model: str
    version: int
    entries: list[Described]
    format: Literal[1, 2] = 1  # 2 has key maps.
    key_maps: dict[str, KeyMap] = {}  # Their vocabularies are among the entries.

    def of_only(self, entry: Described) -> Description:
        key_maps = {name: key_map for name, key_map in self.key_maps.items() if key_map.matrix == entry.name}
        return Description(self.model, self.version, [entry], 2 if key_maps else 1, key_maps)

    def with_key_maps(self, checkpoint: Checkpoint) -> Checkpoint:
        """Moves the vocabularies from a checkpoint's entries into its key maps."""
        tables = {entry.name: entry for entry in checkpoint.entries if isinstance(entry, Table)}
        key_maps = []
        for name, key_map in self.key_maps.items():
            ids = tables.get(key_map.vocabulary or "")
            if key_map.vocabulary and not ids:
                raise CheckpointError(
                    f"{checkpoint.files[0]} holds the rows of {name!r}, but not its ids; pass the whole directory"
                )
            key_type = ids.key_type if ids else key_map.key_type
            key_maps.append(SavedKeyMap(name, key_map.matrix, ids, key_map.fallback, key_type, key_map.origin))
        vocabularies = {key_map.vocabulary for key_map in self.key_maps.values()}
        entries = [entry for entry in checkpoint.entries if entry.name not in vocabularies]
        return replace(checkpoint, entries=entries, key_maps=key_maps, has_restored_maps=bool(key_maps))

    def encode(self) -> str:
        return msgspec.json.encode(self).decode()

    @classmethod
    def decode(cls, text: str | bytes, file: Location) -> Description:
        try:
            description = msgspec.json.decode(text, type=cls)
        except msgspec.MsgspecError as error:
            raise CheckpointError(f"{file}: its metadata is damaged, or from a newer kvexport ({error})") from error
        for entry in description.entries:
            check_shape(entry.shape, f"{file}: {entry.name!r}")
        matrices = {entry.name for entry in description.entries if len(entry.shape) == 2 and not entry.key_type}
        numbers = {e.name for e in description.entries if e.key_type and (e.dtype, e.shape[1:]) == ("int64", (1,))}
        for name, key_map in description.key_maps.items():
            listed = key_map.vocabulary in numbers or len(description.entries) == 1
            if key_map.matrix not in matrices or not (listed if key_map.vocabulary else key_map.fallback):
                raise CheckpointError(f"{file}: its metadata is damaged: the key map {name!r} lacks its rows or ids")
        return description


def slices_of(shape: tuple[int, ...], blocks: Iterable[Array], start: int = 0) -> Iterator[Slice]:
    """Boxes from flat blocks that hold a tensor's elements in row-major order, from the element `start`."""
    for block in blocks:
        used = 0
        for box in boxes_of(shape, start, start + len(block), len(block)):
            yield Slice(box.start, block[used : used + box.size].reshape(box.shape))
            used += box.size
        start += len(block)


def changed(file: Location, entry: Described) -> CheckpointError:
    return CheckpointError(
        f"{file}: {entry.name!r} is not the {entry.dtype} {list(entry.shape)} that its metadata describes. "
        f"Restore it again or, if you changed it, save it without the {METADATA_KEY!r} metadata"
    )
