"""What a reader returns: a description of a checkpoint, whose data is read only when asked for.

Opening the same files with the same options must give the same entries and streams in the same order,
because worker processes open the checkpoint again and address streams by position.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Generic, Literal, NamedTuple, TypeVar

from kvexport.checkpoints.files import Location
from kvexport.dtypes import Array, DType, KeyType
from kvexport.findings import Finding
from kvexport.format.fallbacks import Fallback

BLOCK_BYTES = 8 << 20  # About the most that one block of a stream should hold.


class Slice(NamedTuple):
    """A box of a tensor. `values` has the tensor's rank and dtype; `start` is its lowest corner."""

    start: tuple[int, ...]
    values: Array


class KeyedRows(NamedTuple):
    """`keys` is [n] int64, uint64, or objects that are `bytes`; `vectors` is [n, dim]."""

    keys: Array
    vectors: Array


class InFile(NamedTuple):
    """Where a stream's vectors lie as plain rows, so that an export can sort their keys and leave them there."""

    keys: Callable[[int], Iterator[Array]]  # All the keys, as KeyedRows has them, so many at a time.
    file: Location
    offset: int


Block = TypeVar("Block", Slice, KeyedRows)


@dataclass(frozen=True)
class Stream(Generic[Block]):
    """A stretch of one entry that can be read apart from the others: a slice, a shard, a file."""

    rows: int  # Along the first axis, before any are dropped; 1 for a scalar.
    read: Callable[[], Iterator[Block]]
    """Yields every block. A wrong checksum raises CheckpointError before the iterator ends."""
    read_range: Callable[[int, int], Iterator[Block]] | None = None
    """Yields rows [start, stop) only, so that workers can share a large stream. None if it cannot."""
    check: Callable[[], None] | None = None
    """Checks the checksums that `read_range` cannot, because they cover the whole stream."""
    keep: Literal["first", "last"] | None = None
    """Which row the format itself keeps when a key repeats within this stream."""
    in_file: InFile | None = None
    """Only for a table's stream that yields all the rows that lie there, in order and unaltered."""


class Quantised(NamedTuple):
    """Says that each row of a uint8 matrix is `dim` float32 values, in exactly the bytes that are to be stored."""

    encoding: str  # A name in `format.encodings.ENCODINGS`.
    dim: int


@dataclass(frozen=True)
class Tensor:
    """A dense array. Its streams together must cover it exactly once; the writer checks that."""

    name: str
    dtype: DType  # Native byte order; `dtypes.STRING` for strings.
    shape: tuple[int, ...]
    streams: Sequence[Stream[Slice]]
    optimizer: bool = False
    embedding: bool | None = None  # Set only where the format says so; otherwise name and shape decide.
    short_name: str | None = None  # A friendlier name, such as the variable's own.
    same_as: str | None = None  # An earlier tensor with the very same elements (tied weights).
    quantised: Quantised | None = None
    code_bits: int | None = None  # Between readers: the file says that these bytes pack codes of so many bits.
    refusal: str | None = None  # Why it cannot be exported. Reading it raises that.
    blank: tuple[int, ...] = ()  # In a restored matrix: the rows that were erased.

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


@dataclass(frozen=True)
class Table:
    """Numeric rows under keys, in any order."""

    name: str
    dtype: DType
    dim: int
    key_type: KeyType
    streams: Sequence[Stream[KeyedRows]]
    optimizer: bool = False
    short_name: str | None = None

    @property
    def rows(self) -> int:
        return sum(stream.rows for stream in self.streams)

    @property
    def shape(self) -> tuple[int, ...]:
        return (self.rows, self.dim)

    @property
    def nbytes(self) -> int:
        return self.rows * (8 + self.dim * self.dtype.itemsize)


SavedEntry = Tensor | Table


@dataclass(frozen=True)
class SavedKeyMap:
    """Ids laid over a matrix. The writer refuses a row that is out of range, and one id for two rows."""

    name: str  # What takes the ids. It hides a name or short name of the matrix that is the same.
    matrix: str  # The full name of a 2-D Tensor.
    vocabulary: Table | None
    """Each id's row number, as int64 rows of width 1. Maps whose vocabularies have one name share it.

    None where the fallback places every id, as for a hashing layer; then every id is found.
    """
    fallback: Fallback | None = None
    key_type: KeyType = "string"  # Without a vocabulary: the ids that the fallback takes.
    origin: str = ""  # For people: "TorchRec MCH", or the name of the file of ids.


@dataclass(frozen=True)
class Increment:
    """Says that a checkpoint is a full one plus changes, so a store that has the full one needs only those."""

    base_files: Sequence[Location]  # Exactly the `files` of the full checkpoint, when opened alone.
    changes: Sequence[SavedEntry]  # Tables hold only the rows to upsert; tensors are whole, with their new values.


@dataclass
class Checkpoint:
    format: str  # For people: "TensorFlow checkpoint".
    entries: Sequence[SavedEntry]
    files: Sequence[Location]  # Every file that the result depends on, to notice when one changes.
    step: int | None = None
    dropped_rows: dict[str, int] = field(default_factory=dict)
    """Rows that options such as --min-freq left out, by table. Streams add to it as they are read."""
    increment: Increment | None = None
    key_maps: Sequence[SavedKeyMap] = ()
    has_restored_maps: bool = False  # They are the key maps that a version served, with its --keys applied.
    id_files: Sequence[Location] = ()  # Those that --keys names. The result depends on them too.
    findings: list[Finding] = field(default_factory=list)
    ranks: int = 1  # Over how many tensor-parallel ranks the file says that its model was cut.
    containers: dict[str, Callable[[], list[int | str] | dict[int | str, int | str]]] = field(default_factory=dict)
    """The lists and dicts of integers and strings that were saved beside the tensors, since they may be ids."""
