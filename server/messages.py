"""The bodies of the /v1 routes. They check requests, build replies, and give the OpenAPI document its schemas."""

from typing import Annotated, Any, ClassVar, Literal

from msgspec import Meta, Struct

from kvexport.dtypes import KeyType
from kvexport.snapshots.info import TableInfo, TensorInfo
from kvexport.snapshots.pooling import Combiner
from kvexport.snapshots.queries import Ask, OnMissing
from kvexport.versions.history import VersionInfo

ReplyDtype = Literal["float32", "float16"]

_KEY = {"type": ["integer", "string"]}
_KEYS = {"type": ["array", "null"], "items": {"anyOf": [_KEY, {"type": "array", "items": _KEY}]}}
# The snapshot checks the keys, since it knows the table's key type and names the one that does not fit.
KeysOrBags = Annotated[
    Any,
    Meta(
        description="Keys, or with a combiner and no offsets, bags of keys. An integer may be a decimal string. "
        "In msgpack, a list of integers may be raw little-endian 64-bit values.",
        extra_json_schema=_KEYS,
    ),
]
Excluded = Annotated[
    Any, Meta(description="Keys that `top` leaves out, or a list of them for each query.", extra_json_schema=_KEYS)
]
_NUMBER = {"type": "number"}
_NUMBERS = {"type": "array", "items": _NUMBER}
Offsets = Annotated[
    Any,
    Meta(
        description="Where each bag starts among flat keys. In msgpack, they may be raw little-endian int64 values.",
        extra_json_schema={"type": ["array", "null"], "items": {"type": "integer", "minimum": 0}},
    ),
]
Weights = Annotated[
    Any,
    Meta(
        description="One for each key, nested as the keys are. In msgpack, flat ones may be raw float32 values.",
        extra_json_schema={"type": ["array", "null"], "items": {"anyOf": [_NUMBER, _NUMBERS]}},
    ),
]
Partner = Annotated[
    Any,
    Meta(
        description="A vector, or another entry's name, to score the rows against. With `top`, also a list of "
        "vectors. In msgpack, a vector may be raw little-endian float32 values.",
        extra_json_schema={"type": ["array", "string", "null"], "items": {"anyOf": [_NUMBER, _NUMBERS]}},
    ),
]
Values = Annotated[Any, Meta(description="Nested lists, with null for NaN and infinity. In msgpack, raw bytes.")]
Paused = Annotated[str | None, Meta(description="The run whose stream waits after a rollback.")]
Found = Annotated[
    Any,
    Meta(
        description="One for each key, also with a combiner. In msgpack, one byte a key.",
        extra_json_schema={"type": "array", "items": {"type": "boolean"}},
    ),
]


class TableQuery(Ask, forbid_unknown_fields=True, omit_defaults=True):
    """An entry of a lookup. Its name is that of its table, unless `table` gives that."""

    keys: KeysOrBags = None
    table: str | None = None
    offsets: Offsets = None
    combiner: Combiner | None = None
    weights: Weights = None
    missing: OnMissing | None = None
    dtype: ReplyDtype | None = None
    dot: Partner = None
    cosine: Partner = None
    by_row: Annotated[bool, Meta(description="The keys are row numbers, although the matrix has ids.")] = False
    top: Annotated[int | None, Meta(description="Give so many best keys by `dot` or `cosine`, among any `keys`.")] = (
        None
    )
    exclude: Excluded = None


class LookupRequest(Struct, forbid_unknown_fields=True):
    """`missing` and `dtype` hold for the tables that do not give their own."""

    example: ClassVar[dict[str, Any]] = {"tables": {"user": {"keys": [7, "9007199254740993"]}}}

    tables: dict[str, TableQuery]
    version: Annotated[int | str | None, Meta(description="A number or a label.")] = None
    missing: OnMissing | None = None
    dtype: ReplyDtype | None = None


class TableRows(Struct):
    dtype: str
    shape: tuple[int, ...]
    vectors: Values
    found: Found


class TableBest(Struct):
    """The answer to an entry with `top`, best first. `keys` and `scores` both have the `shape`."""

    key_type: KeyType
    dtype: str
    shape: tuple[int, ...]
    keys: Annotated[Any, Meta(description="Nested lists. In msgpack, raw 64-bit integers or a flat list of strings.")]
    scores: Values


SCHEMAS = "#/components/schemas/{name}"
ENTRY_REPLIES = (TableRows, TableBest)
# msgspec takes no union of structs without a tag.
EntryReply = Annotated[
    Any, Meta(extra_json_schema={"anyOf": [{"$ref": SCHEMAS.format(name=kind.__name__)} for kind in ENTRY_REPLIES]})
]


class LookupReply(Struct):
    model: str
    version: int
    tables: dict[str, EntryReply]


class TensorReply(Struct):
    model: str
    version: int
    name: str
    dtype: str
    shape: tuple[int, ...]
    values: Values


class TensorsRequest(Struct, forbid_unknown_fields=True):
    example: ClassVar[dict[str, Any]] = {"names": ["head.weight", "head.bias"]}

    names: list[str]
    version: Annotated[int | str | None, Meta(description="A number or a label.")] = None


class TensorValues(Struct):
    dtype: str
    shape: tuple[int, ...]
    values: Values


class TensorsReply(Struct):
    model: str
    version: int
    tensors: dict[str, TensorValues]


class ModelSummary(Struct):
    name: str
    live: int | None
    labels: dict[str, int]
    hold: bool
    versions: list[VersionInfo]
    paused: Paused = None


class ModelList(Struct):
    models: list[ModelSummary]


class ModelReply(Struct):
    """`tables` and `tensors` are those of `version`, which is null if none is live and none was asked for."""

    model: str
    version: int | None
    live: int | None
    labels: dict[str, int]
    hold: bool
    versions: list[VersionInfo]
    tables: dict[str, TableInfo]
    tensors: dict[str, TensorInfo]
    paused: Paused = None


class ContentsReply(Struct):
    model: str
    version: int
    tables: dict[str, TableInfo]
    tensors: dict[str, TensorInfo]


class Status(Struct):
    status: str


class Error(Struct):
    error: str
    code: str
