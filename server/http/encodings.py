"""How replies and their arrays are spelled in JSON, msgpack and .npy."""

import base64
import io
import re
from functools import cache, lru_cache
from typing import Any

import msgspec
import numpy as np
import orjson
from fastapi import Response

from kvexport.dtypes import Array, DType, is_float, name_of, raw_bytes
from kvexport.errors import RequestError

JSON = "application/json"
MSGPACK = "application/msgpack"
NPY = "application/x-npy"

_ALIASES = {"application/x-msgpack": MSGPACK, "application/vnd.msgpack": MSGPACK, "application/npy": NPY}
_QUALITY = re.compile(r";\s*q=([01](?:\.[0-9]*)?)")
_VALUES_AT_ONCE = 1 << 15  # The encoder holds the interpreter's lock, so a large array is written in pieces.


@lru_cache(256)
def choose(header: bytes, offers: tuple[str, ...] = (JSON, MSGPACK)) -> str:
    """Choose the offer that an Accept or Content-Type header prefers, or JSON if it names none."""
    best, best_quality = JSON, 0.0
    for item in header.decode("latin-1").lower().split(","):
        name = item.partition(";")[0].strip()
        name = _ALIASES.get(name, name)
        quality = float(stated[1]) if (stated := _QUALITY.search(item)) else 1.0
        if name in offers and quality > best_quality:
            best, best_quality = name, quality
    return best


def document(content: Any, media_type: str = JSON) -> Response:
    """Arrays within `content` have been through `spelled`."""
    encode = msgspec.json.encode if media_type == JSON else msgspec.msgpack.encode
    return Response(encode(content), media_type=media_type)


def spelled(array: Array, media_type: str) -> Any:
    """JSON gets nested lists. msgpack gets the raw bytes, or a flat list if the values are strings."""
    if media_type == JSON:
        if array.dtype.hasobject:
            return np.asarray(np.frompyfunc(_text, 1, 1)(array), object).tolist()
        return msgspec.Raw(_json_numbers(array))
    if array.dtype.isbuiltin == 1 and not array.dtype.hasobject and array.flags.c_contiguous:
        return array.data
    return array.reshape(-1).tolist() if array.dtype.hasobject else raw_bytes(array).data


@cache
def dtype_name(dtype: DType) -> str:
    """NumPy works a name out anew each time, which takes longer than the lookup of a key."""
    return name_of(dtype)


def npy(array: Array) -> bytes:
    if array.dtype.hasobject:
        raise RequestError("strings cannot be given as .npy without pickling them; ask for JSON or msgpack")
    file = io.BytesIO()
    np.save(file, array.astype(standard_dtype(array.dtype), copy=False), allow_pickle=False)
    return file.getvalue()


@cache
def standard_dtype(dtype: DType) -> DType:
    """Give a type of NumPy's own that holds every value exactly: float32 for bfloat16 and float8, int8 for int4."""
    if dtype.type.__module__ == "numpy":
        return dtype
    return np.dtype(np.float32 if is_float(dtype) else np.int8)


def _text(value: bytes) -> str | dict[str, str]:
    try:
        return value.decode()
    except UnicodeDecodeError:
        return {"b64": base64.b64encode(value).decode()}


def _json_numbers(array: Array) -> bytes:
    if array.dtype.kind == "c":
        array = np.stack([array.real, array.imag], axis=-1)
    if array.ndim == 0:
        return _json_numbers(array[None])[1:-1]
    if array.size > _VALUES_AT_ONCE:
        step = _VALUES_AT_ONCE * len(array) // array.size
        if not step:
            return b"[%b]" % b",".join(map(_json_numbers, array))
        return b"[%b]" % b",".join(_json_numbers(array[at : at + step])[1:-1] for at in range(0, len(array), step))
    text = orjson.dumps(np.ascontiguousarray(array, standard_dtype(array.dtype)), option=orjson.OPT_SERIALIZE_NUMPY)
    # The shortest spelling of this one float32 becomes its neighbour when it is read as a double first, as most do.
    return text.replace(b"7.038531e-26", b"7.0385307e-26") if b"e" in text else text
