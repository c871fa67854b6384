"""The fields that we read of TensorFlow's messages.

They live in a pool of their own, because generated code would clash with the user's TensorFlow.
"""

from typing import Any

from google.protobuf.message import DecodeError

from kvexport.errors import CheckpointError
from kvexport.format.protobufs import message_classes

# For each field, its number and type; `*` marks a repeated one.
SCHEMA = {
    "Header": {"num_shards": (1, "int32"), "big_endian": (2, "bool"), "version": (3, "Version")},
    "Version": {"min_consumer": (2, "int32")},
    "Entry": {
        "dtype": (1, "int32"),
        "shape": (2, "Shape"),
        "shard": (3, "int32"),
        "offset": (4, "int64"),
        "size": (5, "int64"),
        "crc": (6, "fixed32"),
        "slices": (7, "*Slice"),
        "is_hash_table": (100, "bool"),  # DeepRec's addition.
    },
    "Shape": {"dims": (2, "*Dim")},
    "Dim": {"size": (1, "int64")},
    "Slice": {"extents": (1, "*Extent")},
    "Extent": {"start": (1, "int64"), "length": (2, "int64")},
    "State": {"model_checkpoint_path": (1, "bytes")},
    "ObjectGraph": {"objects": (1, "*Object")},
    "Object": {"values": (2, "*Value")},
    "Value": {"full_name": (2, "bytes"), "checkpoint_key": (3, "bytes")},
    "SavedModel": {"meta_graphs": (2, "*MetaGraph")},
    "MetaGraph": {"graph": (2, "Graph"), "assets": (6, "*Asset")},
    "Asset": {"tensor": (1, "Named"), "filename": (2, "bytes")},
    "Named": {"name": (1, "bytes")},
    "Graph": {"nodes": (1, "*Node"), "library": (2, "Library")},
    "Library": {"functions": (1, "*Function")},
    "Function": {"signature": (1, "Signature"), "nodes": (3, "*Node"), "returns": (4, "*Return")},
    "Signature": {"name": (1, "bytes"), "arguments": (2, "*Named"), "results": (3, "*Named")},
    "Return": {"name": (1, "bytes"), "value": (2, "bytes")},
    "Node": {"name": (1, "bytes"), "op": (2, "bytes"), "inputs": (3, "*bytes"), "attributes": (5, "*Attribute")},
    "Attribute": {"name": (1, "bytes"), "value": (2, "AttributeValue")},
    "AttributeValue": {
        "list": (1, "List"),
        "text": (2, "bytes"),
        "integer": (3, "int64"),
        "dtype": (6, "int32"),
        "shape": (7, "Shape"),
        "tensor": (8, "Tensor"),
        "function": (10, "Named"),
    },
    "List": {"integers": (3, "*int64")},
    "Tensor": {
        "dtype": (1, "int32"),
        "shape": (2, "Shape"),
        "content": (4, "bytes"),
        "floats": (5, "*float"),
        "int32s": (7, "*int32"),
        "strings": (8, "*bytes"),
        "int64s": (10, "*int64"),
    },
}

_CLASSES = message_classes(SCHEMA)


def new(kind: str) -> Any:
    return _CLASSES[kind]()


def parse(kind: str, data: bytes, where: str) -> Any:
    message = new(kind)
    try:
        message.ParseFromString(data)
    except DecodeError as error:
        raise CheckpointError(f"{where} cannot be parsed. The file is damaged; copy or save it again") from error
    return message


def shape_of(message: Any) -> tuple[int, ...]:
    return tuple(dim.size for dim in message.shape.dims)


def text(name: bytes) -> str:
    return name.decode(errors="backslashreplace")
