"""The protocol's protobuf messages, turned into those that HTTP has too, and back."""

from typing import Any

import msgspec
import numpy as np
from google.protobuf.descriptor import Descriptor, FieldDescriptor
from google.protobuf.message import DecodeError

from kvexport.errors import RequestError
from kvexport.format.protobufs import message_classes
from kvexport.server.http import bodies
from kvexport.server.http.v2_messages import Inference, InferRequest, string_key
from kvexport.server.service.limits import most_values, too_many_values
from kvexport.server.service.lookups import Answer
from kvexport.server.settings import Settings

_NAMED = {"name": (1, "string")}
_TENSOR = _NAMED | {"datatype": (2, "string"), "shape": (3, "*int64")}
_INFERENCE = {"model_name": (1, "string"), "model_version": (2, "string"), "id": (3, "string")}

# Only numbers and types travel, so these names are our own. A map travels as a list of its entries.
_CLASSES = message_classes(
    {
        "Empty": {},
        "Model": _NAMED | {"version": (2, "string")},
        "Health": {"healthy": (1, "bool")},
        "ServerMetadata": _NAMED | {"version": (2, "string"), "extensions": (3, "*string")},
        "ModelMetadata": _NAMED
        | {"versions": (2, "*string"), "platform": (3, "string"), "inputs": (4, "*Tensor"), "outputs": (5, "*Tensor")},
        "Tensor": _TENSOR,
        "InferRequest": _INFERENCE
        | {"parameters": (4, "*Parameter"), "inputs": (5, "*Input"), "outputs": (6, "*Wanted"), "raw": (7, "*bytes")},
        "Input": _TENSOR | {"parameters": (4, "*Parameter"), "contents": (5, "Contents")},
        "Wanted": _NAMED | {"parameters": (2, "*Parameter")},
        "Parameter": _NAMED | {"value": (2, "Value")},
        "Value": {
            "flag": (1, "bool"),
            "integer": (2, "int64"),
            "text": (3, "string"),
            "real": (4, "double"),
            "unsigned": (5, "uint64"),
        },
        "Contents": {
            "bool_contents": (1, "*bool"),
            "int_contents": (2, "*int32"),
            "int64_contents": (3, "*int64"),
            "uint_contents": (4, "*uint32"),
            "uint64_contents": (5, "*uint64"),
            "fp32_contents": (6, "*float"),
            "fp64_contents": (7, "*double"),
            "bytes_contents": (8, "*bytes"),
        },
        "InferReply": _INFERENCE | {"outputs": (5, "*Tensor"), "raw": (6, "*bytes")},
        "Index": {"models": (1, "*Indexed")},
        "Indexed": _NAMED | {"version": (2, "string"), "state": (3, "string"), "reason": (4, "string")},
        "ConfigReply": {"config": (1, "Config")},
        "Config": _NAMED
        | {
            "platform": (2, "string"),
            "max_batch_size": (4, "int32"),
            "input": (5, "*ConfiguredInput"),
            "output": (6, "*ConfiguredOutput"),
        },
        "ConfiguredInput": _NAMED | {"data_type": (2, "int32"), "dims": (4, "*int64"), "optional": (8, "bool")},
        "ConfiguredOutput": _NAMED | {"data_type": (2, "int32"), "dims": (3, "*int64")},
    }
)

_VARINT, _SIZED, _FIXED_BYTES = 0, 2, {1: 8, 5: 4}  # These are the wire types.
_FLOAT_BYTES = {FieldDescriptor.CPPTYPE_FLOAT: 4, FieldDescriptor.CPPTYPE_DOUBLE: 8}
_MESSAGE_VALUES = 8  # A nested message takes about as much memory as this many values.

# Triton numbers the types of a configuration in this order.
_CONFIGURED_TYPES = (
    *("INVALID", "BOOL", "UINT8", "UINT16", "UINT32", "UINT64", "INT8", "INT16", "INT32", "INT64"),
    *("FP16", "FP32", "FP64", "STRING", "BF16"),
)
_CONTENTS = {
    **{f"{sign}INT{bits}": f"{sign.lower()}int_contents" for sign in ("", "U") for bits in (8, 16, 32)},
    **{datatype: f"{datatype.lower()}_contents" for datatype in ("BOOL", "INT64", "UINT64", "FP32", "FP64", "BYTES")},
}


def encode(kind: str, content: Any) -> bytes:
    encoded: bytes = _CLASSES[kind](**msgspec.to_builtins(content, builtin_types=[bytes])).SerializeToString()
    return encoded


def encode_config(config: dict[str, Any]) -> bytes:
    for tensor in (*config["input"], *config["output"]):
        tensor["data_type"] = _CONFIGURED_TYPES.index(tensor["data_type"].removeprefix("TYPE_"))
    return encode("ConfigReply", {"config": config})


def encode_answer(inference: Inference, answer: Answer) -> bytes:
    reply, raw = inference.reply(answer)
    outputs = [{"name": output.name, "datatype": output.datatype, "shape": output.shape} for output in reply.outputs]
    names = {"model_name": reply.model_name, "model_version": reply.model_version, "id": reply.id}
    return encode("InferReply", {**names, "outputs": outputs, "raw": raw})


def parse_model(body: bytes) -> tuple[str, str | None]:
    """Give the model and the version that a request names."""
    message = _parse("Model", body)
    return _model(message.name, message.version)


def parse_inference(body: bytes, settings: Settings) -> tuple[str, Inference]:
    _check_values(body, settings)
    message = _parse("InferRequest", body)
    model, version = _model(message.model_name, message.model_version)
    raw = list(message.raw)
    if raw and (len(raw) != len(message.inputs) or any(given.contents.ListFields() for given in message.inputs)):
        raise RequestError("with raw_input_contents, each input needs one of them, and none may have contents")
    inputs = [
        {"name": given.name, "datatype": given.datatype, "shape": list(given.shape), "data": _contents(given)}
        | _parameters(given)
        for given in message.inputs
    ]
    outputs = [{"name": wanted.name} | _parameters(wanted) for wanted in message.outputs]
    content = {"id": message.id, "inputs": inputs, "outputs": outputs} | _parameters(message)
    request = bodies.convert(content, InferRequest)
    return model, Inference.of(request, raw or [None] * len(inputs), version, settings).all_binary()


def _parse(kind: str, body: bytes) -> Any:
    try:
        return _CLASSES[kind].FromString(body)
    except DecodeError:
        raise bodies.malformed("the request is not the protobuf message that this method takes") from None


def _model(name: str | bytes, version: str | bytes) -> tuple[str, str | None]:
    if isinstance(name, bytes) or isinstance(version, bytes):
        raise bodies.malformed("the model's name and version must be UTF-8")
    return name, version or None


def _check_values(body: bytes, settings: Settings) -> None:
    """Count before the message is parsed, since two of its bytes can take a hundred once they are."""
    most = most_values(settings)
    if (
        len(body) * _MESSAGE_VALUES > 2 * most
        and _count(memoryview(body), _CLASSES["InferRequest"].DESCRIPTOR, most) > most
    ):
        raise too_many_values(settings)


def _count(wire: memoryview, message: Descriptor, most: int) -> int:
    """Count a message's values, and stop once they are past `most`. What is malformed is left to the parser."""
    values, at, fields = 0, 0, dict(message.fields_by_number)
    while at < len(wire) and values <= most:
        tag, at = _varint(wire, at)
        values += 1
        if tag & 7 == _VARINT:
            _, at = _varint(wire, at)
        elif tag & 7 != _SIZED:
            at += _FIXED_BYTES.get(tag & 7, 0)
        else:
            size, start = _varint(wire, at)
            at, field = start + size, fields.get(tag >> 3)
            if field and field.message_type:
                values += _MESSAGE_VALUES + _count(wire[start:at], field.message_type, most - values)
            elif field and field.cpp_type in _FLOAT_BYTES:
                values += size // _FLOAT_BYTES[field.cpp_type]
            elif field and field.cpp_type != field.CPPTYPE_STRING:  # A packed integer ends at a byte below 128.
                values += int(np.count_nonzero(np.frombuffer(wire[start:at], np.uint8) < 128))
    return values


def _varint(wire: memoryview, start: int) -> tuple[int, int]:
    """Give the number and where it ends."""
    number, end = 0, start
    for end, byte in enumerate(wire[start : start + 10], start + 1):
        number |= (byte & 127) << 7 * (end - start - 1)
        if byte < 128:
            break
    return number, end


def _parameters(message: Any) -> dict[str, Any]:
    return {"parameters": {entry.name: value for entry in message.parameters for _, value in entry.value.ListFields()}}


def _contents(given: Any) -> list[Any]:
    contents = {field.name: values for field, values in given.contents.ListFields()}
    field = _CONTENTS.get(given.datatype, "raw_input_contents")
    if contents.keys() - {field}:
        raise RequestError(f"the input {given.name!r:.200} is {given.datatype!r:.40}, so its values go in {field}")
    values = contents.get(field, ())
    return list(map(string_key, values) if given.datatype == "BYTES" else values)
