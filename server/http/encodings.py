"""How replies and their arrays are spelled in JSON, msgpack and .npy."""

from __future__ import annotations

import base64
import io
import re
import secrets
from collections.abc import Mapping
from functools import cache, lru_cache
from itertools import chain
from typing import Any

import msgspec
import numpy as np
import orjson
from fastapi import Response
from starlette.types import Receive, Scope, Send

from kvexport.dtypes import Array, DType, is_float, name_of
from kvexport.errors import RequestError
from kvexport.server.settings import MIB

JSON = "application/json"
MSGPACK = "application/msgpack"
NPY = "application/x-npy"

_ALIASES = {"application/x-msgpack": MSGPACK, "application/vnd.msgpack": MSGPACK, "application/npy": NPY}
_QUALITY = re.compile(r";\s*q=([01](?:\.[0-9]*)?)")
_VALUES_AT_ONCE = 1 << 15  # The encoder holds the interpreter's lock, so a large array is written in pieces.
_UNCOPIED_BYTES = 4096
_BIN_32 = b"\xc6"  # In msgpack, a length and so many bytes follow this.
_GAP = secrets.token_bytes(16)  # It marks an array's place. It is never sent, so no name or value can imitate it.

Piece = bytes | memoryview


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


class Reply(Response):
    """Its body is a list of pieces, which are sent as they are."""

    def __init__(self, pieces: list[Piece], headers: list[tuple[bytes, bytes]], status: int = 200) -> None:
        self.pieces, self.raw_headers, self.status_code, self.background = pieces, headers, status, None
        self.size = sum(map(len, pieces))

    @staticmethod
    def of(pieces: list[Piece], media_type: str, status: int = 200, headers: Mapping[str, str] | None = None) -> Reply:
        reply = Reply(pieces, [(name.encode(), value.encode()) for name, value in (headers or {}).items()], status)
        reply.raw_headers += [(b"content-length", b"%d" % reply.size), (b"content-type", media_type.encode())]
        return reply

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        """A slow reader's reply waits here, where it is counted, and not in the socket's buffer."""
        await send({"type": "http.response.start", "status": self.status_code, "headers": self.raw_headers})
        pieces = self.pieces
        if self.size > MIB:
            pieces = [memoryview(piece)[at : at + MIB] for piece in pieces for at in range(0, len(piece), MIB)]
        for piece in pieces[:-1]:
            await send({"type": "http.response.body", "body": piece, "more_body": True})
        await send({"type": "http.response.body", "body": pieces[-1]})


def document(content: Any, media_type: str = JSON) -> Reply:
    """Arrays within `content` have been through `spelled`. In msgpack, the large ones are sent without a copy."""
    if media_type == JSON:
        return Reply.of([msgspec.json.encode(content)], JSON)
    arrays: list[Piece] = []

    def leave_gap(array: Array) -> msgspec.Raw:
        arrays.append(array.ravel().view(np.uint8).data)
        return msgspec.Raw(_BIN_32 + array.nbytes.to_bytes(4, "big") + _GAP)

    *between, last = msgspec.msgpack.encode(content, enc_hook=leave_gap).split(_GAP)
    return Reply.of([*chain.from_iterable(zip(between, arrays, strict=True)), last], media_type)


def spelled(array: Array, media_type: str) -> Any:
    """JSON gets nested lists. msgpack gets the raw bytes, or a flat list if the values are strings."""
    if media_type == JSON:
        if array.dtype.hasobject:
            return np.asarray(np.frompyfunc(_text, 1, 1)(array), object).tolist()
        return msgspec.Raw(_json_numbers(array))
    if array.dtype.hasobject:
        return array.reshape(-1).tolist()
    return array.tobytes() if array.nbytes < _UNCOPIED_BYTES else array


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


def _text(value: str | bytes) -> str | dict[str, str]:
    if isinstance(value, str):
        return value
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
