"""Recognises the ops that Keras' lookup and hashing layers leave in a graph. Anything else is not followed.

Hashing   hash(id), or with a mask: where(id == mask, 0, hash(id) + 1)
lookups   row = find(table, id, default)
          with a mask: row = where(id == mask, 0, row)
          with several rows for unknown ids: row = where(row == -1, (hash(id) or id % count) + first, row)
"""

from collections.abc import Callable
from typing import Any

from kvexport.checkpoints.lookup_layers import Mapper, NotFollowed, unsigned_salt, with_mask
from kvexport.checkpoints.tensorflow.graph import INT32, INT64, STRING, Op
from kvexport.checkpoints.vocabularies.ids import Ids
from kvexport.dtypes import KeyType
from kvexport.format.fallbacks import Fallback, FixedRow, HashedRows, RemainderRows

FIND = "LookupTableFindV2"
HASHES = ("StringToHashBucketFast", "StringToHashBucketStrong")
KEEP_VALUES = ("Identity", "Reshape", "Squeeze", "ExpandDims", "Transpose", "StridedSlice", "EnsureShape")
FLOAT32, FLOAT64 = 1, 2


def origins(op: Op) -> list[Op]:
    """The ops whose numbers reach this one unchanged."""
    if op.kind in ("ConcatV2", "Pack"):
        parts = op.inputs()[: -1 if op.kind == "ConcatV2" else None]
        return list(dict.fromkeys(origin for part in parts for origin in origins(part)))
    is_cast = op.kind == "Cast" and op.attribute("DstT").dtype in (INT32, INT64, FLOAT32, FLOAT64)
    if op.kind in KEEP_VALUES or is_cast:
        return origins(op.input(0))
    if op.kind == "SelectV2":  # Keras 3 counts a negative row from the end.
        test, _, rows = op.inputs()
        if test.kind == "Less" and test.input(0) == rows and _is(test.input(1), 0):
            return origins(rows)
    return [op]


class Recognised:
    """What a layer does to its `ids`, and the op at its heart: a table's lookup, or a hash."""

    def __init__(self, last: Op) -> None:
        self.mask: bytes | None = None
        self._spread: HashedRows | RemainderRows | None = None
        self._uses: list[Op] = []
        op = last
        if (select := _where_equal(op)) and select[0] == op.input(2) and select[1] == -1:
            bucket, first = _sum(op.input(1))
            self._spread, op = self._spreading(bucket, first), op.input(2)
        first = 0
        if (select := _where_equal(op)) and _is(op.input(1), 0):
            self._uses.append(select[0])
            self.mask, op = select[1] if isinstance(select[1], bytes) else b"%d" % select[1], op.input(2)
            op, first = (op, 0) if op.kind == FIND else _sum(op)
        self.heart = op
        if op.kind == FIND:
            self._uses.append(op.input(1))
        elif op.kind in HASHES and self._spread is None:
            self._spread = self._spreading(op, first, self.mask)
        else:
            raise NotFollowed(f"the op {'/'.join((*op.scope, op.kind))} changes the numbers on their way")
        self.ids = self._uses[0]
        if len(set(self._uses)) > 1:
            raise NotFollowed("it mixes several inputs")

    @property
    def scope(self) -> tuple[str, ...]:
        """That of the layer. A table opens one of its own within it."""
        return self.heart.scope[:-1] if self.heart.kind == FIND else self.heart.scope

    def mapper(self, layer: str, ids_of: Callable[[Op], Ids]) -> Mapper:
        key_type: KeyType
        if self.heart.kind != FIND:
            key_type = "int64" if self.heart.input(0).kind == "AsString" else "string"
            return Mapper(layer, key_type, None, self._spread)
        table, default = self.heart.input(0), _scalar(self.heart.input(2))
        key_type = "string" if table.attribute("key_dtype").dtype == STRING else "int64"
        fallback: Fallback | None = FixedRow(default) if default >= 0 else self._spread
        return Mapper(layer, key_type, with_mask(ids_of(table), self.mask), fallback)

    def _spreading(self, op: Op, first: int, mask: bytes | None = None) -> HashedRows | RemainderRows:
        if op.kind == "FloorMod" and (count := _scalar(op.input(1))) > 0:
            self._uses.append(op.input(0))
            return RemainderRows(first, count)
        if op.kind not in HASHES:
            raise NotFollowed(f"it places unknown ids with {op.kind}")
        ids = op.input(0)
        if ids.kind == "AsString":
            if ids.attribute("T").dtype not in (INT32, INT64) or ids.attribute("width").integer > 0:
                raise NotFollowed("it hashes numbers in another form than plain decimal integers")
            ids = ids.input(0)
        self._uses.append(ids)
        salt = unsigned_salt(op.attribute("key").list.integers) if op.kind.endswith("Strong") else None
        return HashedRows(first, op.attribute("num_buckets").integer, salt, None if mask is None else mask.decode())


def _where_equal(op: Op) -> tuple[Op, Any] | None:
    """The x and the constant of where(x == constant, ...)."""
    if op.kind == "SelectV2" and (test := op.input(0)).kind == "Equal":
        return test.input(0), _scalar(test.input(1))
    return None


def _sum(op: Op) -> tuple[Op, int]:
    if op.kind != "AddV2":
        raise NotFollowed(f"the op {'/'.join((*op.scope, op.kind))} changes the numbers on their way")
    return op.input(0), _scalar(op.input(1))


def _scalar(op: Op) -> Any:
    """The one value of a constant, whatever its shape."""
    if op.kind in ("ZerosLike", "OnesLike"):
        return int(op.kind == "OnesLike")
    values = set((op.input(1) if op.kind == "Fill" else op).constant().tolist())
    if len(values) != 1:
        raise NotFollowed("it compares or adds several values where Keras has one")
    return values.pop()


def _is(op: Op, value: int) -> bool:
    return op.kind in ("Const", "Fill", "ZerosLike", "OnesLike") and bool(_scalar(op) == value)
