"""The Open Inference Protocol's messages, with its binary extension, turned into lookups and back."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cache
from itertools import chain
from typing import Annotated, Any, ClassVar

import numpy as np
from msgspec import Meta, Struct, field

from kvexport.dtypes import Array, DType, name_of, raw_bytes
from kvexport.errors import RequestError
from kvexport.server.http import bodies
from kvexport.server.http.encodings import JSON, Reply, document, spelled, standard_dtype
from kvexport.server.messages import LookupRequest
from kvexport.server.service.limits import check_keys
from kvexport.server.service.lookups import Answer
from kvexport.server.settings import Settings
from kvexport.snapshots.queries import Rows

LENGTH_HEADER = "inference-header-content-length"
FOUND = ".found"

_INTEGERS = {f"{sign}INT{bits}": f"{sign.lower()}int{bits}" for sign in ("", "U") for bits in (8, 16, 32, 64)}
_OTHERS = {"BOOL": "bool", "FP16": "float16", "FP32": "float32", "FP64": "float64", "BF16": "bfloat16"}
_DATATYPES = {name: datatype for datatype, name in (_INTEGERS | _OTHERS | {"BYTES": "string"}).items()}
_FLOATS = {datatype: _OTHERS[datatype] for datatype in ("FP16", "FP32", "FP64")}
_SCORES = ("dot", "cosine")
_KEY_LISTS = ("keys", "exclude")
_NAMING = ("offsets", "weights", *_SCORES, *_KEY_LISTS)  # These parameters name another input.
_UNSUPPORTED = ("shared_memory_region", "classification")

Parameters = dict[str, str | int | float | bool]


class _WithParameters(Struct, kw_only=True):
    """Generated clients send null for what was not set, both for the parameters and for any one of them."""

    sent: dict[str, str | int | float | bool | None] | None = field(default=None, name="parameters")

    @property
    def parameters(self) -> Parameters:
        return {name: value for name, value in (self.sent or {}).items() if value is not None}


class InferInput(_WithParameters):
    """The keys of the table of that name, or values that another input's parameter names.

    The parameters are the fields of an entry in /v1. `offsets`, `weights`, `dot`, `cosine`, `exclude` and `keys` each
    name an input. An input with `top` is itself empty.
    """

    name: str
    shape: Annotated[list[Annotated[int, Meta(ge=0, lt=1 << 62)]], Meta(max_length=8)]
    datatype: str
    data: list[Any] | None = None


class RequestedOutput(_WithParameters):
    name: str


class InferRequest(_WithParameters):
    example: ClassVar[dict[str, Any]] = {"inputs": [{"name": "user", "shape": [1], "datatype": "INT64", "data": [7]}]}

    inputs: list[InferInput]
    id: str | None = None
    outputs: list[RequestedOutput] | None = None


class InferOutput(Struct, omit_defaults=True):
    name: str
    datatype: str
    shape: tuple[int, ...]
    data: Any = None
    parameters: Parameters | None = None


class InferReply(Struct, omit_defaults=True):
    model_name: str
    model_version: str
    outputs: list[InferOutput]
    id: str | None = None


@cache
def datatype_of(dtype: DType) -> str | None:
    """A type that the protocol lacks is widened where that is exact. Complex numbers have none."""
    return _DATATYPES.get(name_of(dtype)) or _DATATYPES.get(name_of(standard_dtype(dtype)))


def string_key(raw: bytes) -> str | bytes:
    return raw.decode() if raw.isascii() else raw  # As text, it may be a decimal integer key.


@dataclass(frozen=True)
class Inference:
    request: InferRequest
    keyed: list[InferInput]  # These are the inputs that hold keys.
    lookup: LookupRequest
    binary_outputs: dict[str, bool]  # It has each output that is wanted, in order.

    @staticmethod
    def parse(body: bytes, json_length: bytes | None, version: str | None, settings: Settings) -> Inference:
        length = str(len(body)) if json_length is None else json_length.decode("latin-1")
        if not (length.isascii() and length.isdigit() and len(length) < 20 and 0 < int(length) <= len(body)):
            raise bodies.malformed(
                f"the body must start with JSON; it has {len(body)} bytes, {length!r:.40} of them JSON"
            )
        request = bodies.decode(InferRequest, JSON, settings, body[: int(length)])
        return Inference.of(request, _binary_parts(request, body[int(length) :]), version, settings)

    @staticmethod
    def of(request: InferRequest, parts: Iterable[bytes | None], version: str | None, settings: Settings) -> Inference:
        """`parts` has each input's bytes, or None where the input holds its own data."""
        numbers, key_lists = _arguments(request)
        keyed = [given for given in request.inputs if given.name not in numbers | key_lists]
        of_keys = [given for given in request.inputs if given.name not in numbers]
        check_keys(sum(math.prod(max(1, size) for size in given.shape) for given in of_keys), settings)
        tensors: list[InferInput | RequestedOutput] = [*request.inputs, *(request.outputs or ())]
        for tensor in tensors:
            if refused := [name for name in _UNSUPPORTED if tensor.parameters.get(name)]:
                raise RequestError(f"the parameter {refused[0]!r} is not supported")
        values = {
            given.name: _values(given, raw, is_keys=given.name not in numbers)
            for given, raw in zip(request.inputs, list(parts), strict=True)
        }
        shapes = {given.name: given.shape for given in request.inputs}
        tables = {given.name: _query(given, values, shapes, numbers) for given in keyed}
        lookup = {"tables": tables, "version": version, **_chosen(request.parameters, "missing", "dtype")}
        return Inference(request, keyed, bodies.convert(lookup, LookupRequest), _binary_outputs(request, keyed))

    def all_binary(self) -> Inference:
        return replace(self, binary_outputs=dict.fromkeys(self.binary_outputs, True))

    def reply(self, answer: Answer) -> tuple[InferReply, list[bytes]]:
        """Give the reply, and the bytes of its binary outputs."""
        arrays: dict[str, Array] = {}
        for given in self.keyed:
            if isinstance(result := answer.tables[given.name], Rows):
                leading = [len(result.vectors)] if "combiner" in given.parameters else given.shape
                result = Rows(
                    result.vectors.reshape(*leading, result.vectors.shape[1]), result.found.reshape(given.shape)
                )
            arrays.update(zip(_output_names(given), result, strict=True))
        parts: list[bytes] = []
        outputs = [
            _output(name, arrays[name], parts if binary else None) for name, binary in self.binary_outputs.items()
        ]
        return InferReply(answer.model, str(answer.version), outputs, self.request.id), parts

    def encode(self, answer: Answer) -> Reply:
        content, parts = self.reply(answer)
        reply = document(content)
        if not parts:
            return reply
        return Reply.of([*reply.pieces, *parts], "application/octet-stream", headers={LENGTH_HEADER: str(reply.size)})


def _arguments(request: InferRequest) -> tuple[set[str], set[str]]:
    """Give the names of the inputs that only serve another: those with numbers, and those with keys."""
    inputs, numbers, key_lists, partners = {given.name: given for given in request.inputs}, set(), set(), set()
    if len(inputs) < len(request.inputs):
        raise RequestError("two inputs have one name")
    for given in request.inputs:
        for parameter, name in _chosen(given.parameters, *_NAMING).items():
            if not isinstance(name, str) or name not in inputs or name == given.name:
                raise RequestError(f"the parameter {parameter!r} must name another input, not {name!r:.200}")
            if parameter in _KEY_LISTS:
                key_lists.add(name)
            elif parameter in _SCORES and inputs[name].datatype not in _FLOATS:
                partners.add(name)
            else:
                numbers.add(name)
    return numbers, key_lists - partners  # A history can be searched with, and be excluded too.


def _output_names(given: InferInput) -> list[str]:
    return [given.name + suffix for suffix in ((".keys", ".scores") if "top" in given.parameters else ("", FOUND))]


def _binary_outputs(request: InferRequest, keyed: list[InferInput]) -> dict[str, bool]:
    binary = bool(request.parameters.get("binary_data_output"))
    offered = {name: binary for given in keyed for name in _output_names(given)}
    if len(offered) != 2 * len(keyed):
        raise RequestError("an input has the name of another's output")
    chosen = {}
    for wanted in request.outputs or ():
        if wanted.name not in offered:
            raise RequestError(f"these inputs give no output {wanted.name!r:.200}, only {list(offered)!r:.500}")
        if wanted.name in chosen:
            raise RequestError(f"the output {wanted.name!r:.200} is asked for twice")
        chosen[wanted.name] = bool(wanted.parameters.get("binary_data", binary))
    return chosen or offered


def _binary_parts(request: InferRequest, raw: bytes) -> Iterator[bytes | None]:
    """Yield each input's bytes, or None where its data is in the JSON."""
    at = 0
    for given in request.inputs:
        size = given.parameters.get("binary_data_size")
        if (size is None) == (given.data is None):
            raise RequestError(f"the input {given.name!r:.200} needs either data or a binary_data_size")
        if size is None:
            yield None
        elif type(size) is int and 0 <= size <= len(raw) - at:
            yield raw[at : at + size]
            at += size
        else:
            raise RequestError(f"the input {given.name!r:.200} claims {size!r:.40} bytes, but {len(raw) - at} are left")
    if at < len(raw):
        raise RequestError(f"{len(raw) - at} bytes of the body belong to no input")


def _query(
    given: InferInput, values: dict[str, Any], shapes: dict[str, list[int]], numbers: set[str]
) -> dict[str, Any]:
    query: dict[str, Any] = _chosen(given.parameters, "table", "missing", "dtype", "combiner", "by_row", "top")
    if "top" not in query and "keys" not in given.parameters:
        query["keys"] = values[given.name]
    elif len(values[given.name]) or "top" not in query:  # Otherwise no candidates at all would mean the whole table.
        raise RequestError(
            f"to search, the input {given.name!r:.200} needs `top` and the shape [0]; its parameter `keys` may name "
            "an input of keys to choose among"
        )
    for parameter, name in _chosen(given.parameters, *_NAMING).items():
        flat, shape = values[str(name)], shapes[str(name)]
        if parameter in _SCORES and name not in numbers:
            query[parameter] = name
        elif "top" in query and parameter != "keys" and len(shape) == 2 and len(flat):  # It has a row for each query.
            query[parameter] = [flat[start : start + shape[1]] for start in range(0, len(flat), shape[1])]
        else:
            query[parameter] = flat
    if "combiner" in query and "offsets" not in query:
        if len(given.shape) != 2:
            raise RequestError(
                f"with a combiner, the input {given.name!r:.200} must have offsets or the shape [bags, keys in each]"
            )
        query["offsets"] = np.arange(given.shape[0]) * given.shape[1]
    return query


def _values(given: InferInput, raw: bytes | None, *, is_keys: bool) -> Any:
    if given.datatype not in _INTEGERS and given.datatype not in (["BYTES"] if is_keys else _FLOATS):
        wanted = "keys are integers or BYTES" if is_keys else "it must hold numbers"
        raise RequestError(f"the input {given.name!r:.200} is {given.datatype!r:.40}, but {wanted}")
    values, count = _flat(given, raw), math.prod(given.shape)
    if len(values) != count:
        raise RequestError(
            f"the input {given.name!r:.200} has {len(values)} values, but its shape {given.shape} needs {count}"
        )
    return values


def _flat(given: InferInput, raw: bytes | None) -> Any:
    if raw is None:
        values = given.data or []
        while values and all(type(item) is list for item in values):
            values = list(chain.from_iterable(values))
        return values
    if given.datatype == "BYTES":
        return _strings(raw, math.prod(given.shape), given.name)
    dtype = np.dtype(_INTEGERS.get(given.datatype) or _FLOATS[given.datatype])
    if len(raw) % dtype.itemsize:
        raise RequestError(
            f"the {len(raw)} bytes of the input {given.name!r:.200} are not whole {given.datatype} values"
        )
    return np.frombuffer(raw, dtype)


def _strings(raw: bytes, count: int, name: str) -> list[str | bytes]:
    strings: list[str | bytes] = []
    end = 0
    while end < len(raw) and len(strings) < count:
        start = end + 4
        end = start + int.from_bytes(raw[end:start], "little")
        strings.append(string_key(raw[start:end]))
    if end != len(raw):
        raise RequestError(
            f"the {len(raw)} bytes of the input {name!r:.200} are not {count} strings, each after its length"
        )
    return strings


def _chosen(parameters: Parameters, *names: str) -> Parameters:
    """Clients add parameters of their own, such as a priority."""
    return {name: parameters[name] for name in names if name in parameters}


def _output(name: str, array: Array, binary_parts: list[bytes] | None) -> InferOutput:
    datatype = datatype_of(array.dtype)
    if datatype is None:
        raise RequestError(f"{name!r} holds {array.dtype} values, which this protocol cannot carry; use /v1")
    if binary_parts is None:
        return InferOutput(name, datatype, array.shape, data=spelled(array.reshape(-1), JSON))
    if datatype == "BYTES":
        texts = (text.encode() if isinstance(text, str) else text for text in array.flat)
        raw = b"".join(len(text).to_bytes(4, "little") + text for text in texts)
    else:
        raw = raw_bytes(
            array if datatype == "BF16" else array.astype(standard_dtype(array.dtype), copy=False)
        ).tobytes()
    binary_parts.append(raw)
    return InferOutput(name, datatype, array.shape, parameters={"binary_data_size": len(raw)})
