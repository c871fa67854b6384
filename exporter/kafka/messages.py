"""The message format, which docs/guides/streaming.md describes. Whatever is wrong with a message is a ValueError."""

from __future__ import annotations

from codecs import BOM_UTF8
from typing import Annotated

import msgspec
import numpy as np

from kvexport.dtypes import Array, dtype_named, is_float
from kvexport.errors import NotFoundError
from kvexport.snapshots.snapshot import Snapshot
from kvexport.streams.stream import Stream

Numbers = list[int | float]
MessageKeys = list[int | str]  # A key with a fraction or an exponent has been through a float, and may be rounded.


class _Strict(msgspec.Struct, forbid_unknown_fields=True):
    pass


class Delete(_Strict):
    table: str
    keys: MessageKeys


class Ids(_Strict):
    table: str
    keys: MessageKeys
    rows: list[int]


class Tensor(_Strict):
    name: str
    values: Numbers


class Upsert(_Strict):
    table: str
    keys: MessageKeys
    vectors: list[Numbers]


class Message(_Strict):
    run: str
    step: Annotated[int, msgspec.Meta(ge=0, le=(1 << 63) - 1)]
    # Go and Java write an empty list as null.
    deletes: list[Delete] | None = None
    ids: list[Ids] | None = None
    tensors: list[Tensor] | None = None
    upserts: list[Upsert] | None = None


_DECODER = msgspec.json.Decoder(Message)


def decode(value: bytes) -> Message:
    if not value:
        raise ValueError("it has no value, and a tombstone names no table; delete keys through the field `deletes`")
    try:
        return _DECODER.decode(value.removeprefix(BOM_UTF8))
    except msgspec.DecodeError as error:
        raise ValueError(f"{error!s:.300}") from None


def apply(message: Message, stream: Stream, snapshot: Snapshot) -> None:
    """A stream would create a table that it does not know, so each name is first looked up in `snapshot`."""
    step = message.step
    try:
        for delete in message.deletes or ():
            stream.delete_rows(snapshot.table_info(delete.table).name, delete.keys, step=step)
        for ids in message.ids or ():
            stream.add_keys(snapshot.table_info(ids.table).name, ids.keys, ids.rows, step=step)
        for tensor in message.tensors or ():
            info = snapshot.tensor_info(tensor.name)
            if len(tensor.values) != (size := int(np.prod(info.shape))):
                raise ValueError(f"{info.name!r} has {size} values, not {len(tensor.values)}")
            stream.add(info.name, _array(info.name, tensor.values, info.dtype).reshape(info.shape), step=step)
        for upsert in message.upserts or ():
            table = snapshot.table_info(upsert.table)
            if widths := set(map(len, upsert.vectors)) - {table.dim}:
                raise ValueError(f"{table.name!r} has vectors of width {table.dim}, not {min(widths)}")
            vectors = _array(table.name, upsert.vectors, table.dtype).reshape(len(upsert.vectors), table.dim)
            stream.add_rows(table.name, upsert.keys, vectors, step=step)
    except NotFoundError as error:
        raise ValueError(str(error)) from None


def _array(name: str, numbers: Numbers | list[Numbers], dtype_name: str) -> Array:
    """Floats are rounded to the dtype. Integers must fit it exactly."""
    dtype = dtype_named(dtype_name)
    if not is_float(dtype) and dtype.kind not in "biu":
        raise ValueError(f"{name!r} holds {dtype_name} values, which a message cannot carry")
    try:
        with np.errstate(all="ignore"):
            given = np.array(numbers, np.float64 if is_float(dtype) else object)
            array = given.astype(dtype)
            fits = np.isfinite(array) if is_float(dtype) else array.astype(object) == given
        if fits.all():
            return array
    except OverflowError:
        pass
    raise ValueError(f"{name!r} holds {dtype_name} values, and a number does not fit that type")
