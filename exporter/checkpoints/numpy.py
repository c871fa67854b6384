"""NumPy's .npy files and .npz archives."""

import io
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

from numpy.lib import format as npy

from kvexport.checkpoints.checkpoint import BLOCK_BYTES, Checkpoint, Tensor
from kvexport.checkpoints.entries import Unreadable, checkpoint_of, or_unreadable
from kvexport.checkpoints.files import Location
from kvexport.checkpoints.options import ReadOptions
from kvexport.checkpoints.pytorch.containers import Saved
from kvexport.checkpoints.pytorch.plain import containers_in, object_array
from kvexport.checkpoints.pytorch.tensors import tensors_in
from kvexport.checkpoints.pytorch.unpickler import MAX_BYTES, Unpickler
from kvexport.checkpoints.spans import ZIP_MAGIC, Archive, Span, member_names
from kvexport.checkpoints.views import View, packed_strides
from kvexport.errors import CheckpointError

MAX_HEADER_BYTES = 10_240  # NumPy itself refuses a longer one.


def recognise(source: Location) -> bool:
    return source.head(6) == npy.MAGIC_PREFIX or any(name.endswith(".npy") for name in member_names(source))


def read(source: Location, options: ReadOptions) -> Checkpoint:
    objects: dict[str, Any] = {}
    if source.head(4) != ZIP_MAGIC:
        array = _array(source.stem, Span.whole(source), objects)
        containers = _containers({"": objects.get(source.stem)}, source)
        if isinstance(array, Unreadable) and not containers:
            raise CheckpointError(f"{source} {array.reason}")
        return replace(checkpoint_of("NumPy array", [array], [source]), containers=containers)
    archive = Archive(Span.whole(source))
    members = [archive.member(name) for name in archive.names]
    arrays = [member for member in members if member.name.endswith(".npy") and not member.name.startswith("__MACOSX/")]
    named = [(span.name.removesuffix(".npy"), span) for span in arrays]
    found = [or_unreadable(name, False, _array, name, span, objects) for name, span in named]
    containers = _containers(objects, source)
    found = [one for one in found if isinstance(one, Tensor) or one.name not in containers]
    return replace(checkpoint_of("NumPy archive", found, [source]), containers=containers)


def _containers(objects: dict[str, Any], source: Location) -> dict[str, Callable[[], Any]]:
    """What may be ids in pickled objects. Nothing else is taken from them."""

    def items(array: Tensor) -> list[Any]:
        return [item for block in array.streams[0].read() for item in block.values.tolist()]

    found: dict[str, Callable[[], Any]] = containers_in(objects)
    for name, root in objects.items():
        with suppress(CheckpointError, LookupError):
            for one in tensors_in(
                Saved(root, dict[str, Span]().__getitem__, False, Span.whole(source)), name, root_name=name
            ):
                if isinstance(one, Tensor) and len(one.shape) == 1 and one.dtype.kind in "iuO":
                    found[one.name] = partial(items, one)
    return found


def _array(name: str, span: Span, objects: dict[str, Any]) -> Tensor | Unreadable:
    """What was saved as a single object, such as a dict of ids, is described in `objects`."""
    with span.open() as read_at:
        header = io.BytesIO(read_at(0, min(span.size, MAX_HEADER_BYTES)))
    try:
        # Version 3 differs from 2 only in the names of a record's fields. The parser evaluates only literals.
        parse = npy.read_array_header_1_0 if npy.read_magic(header) == (1, 0) else npy.read_array_header_2_0
        shape, column_major, dtype = parse(header)
    except Exception as error:  # Python's tokenizer and parser raise many kinds.
        raise CheckpointError(f"{span} has a damaged .npy header ({error}); copy or save it again") from error

    if dtype.kind == "O":
        pickle = io.BytesIO(span.read_all(MAX_BYTES)[header.tell() :])
        array = Unpickler(pickle, str(span)).load()
        objects |= {} if shape else {name: array.state[-1][0]}
        return object_array(name, array)
    if dtype.kind not in "biufcSU" or dtype.char in "gG" or not 0 < dtype.itemsize <= BLOCK_BYTES:
        span.check()  # Damage is the likelier cause.
        return Unreadable(name, f"has the unsupported dtype {dtype}; save it as plain numbers or as str")
    strides = packed_strides(shape, dtype.itemsize, column_major=column_major)
    view = View(name, span, header.tell(), dtype, shape, strides)
    if view.offset + view.nbytes != span.size:
        raise CheckpointError(
            f"{span} has {span.size} bytes, but its array of shape {list(shape)} ends at {view.offset + view.nbytes}. "
            "It is damaged, or holds several arrays; save those with numpy.savez"
        )
    if not view.nbytes:
        span.check()  # Nobody need read an empty array, but its header has a checksum too.
    return Tensor(name, view.dtype, shape, [view.stream()])
