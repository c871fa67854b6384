"""From the calls that a pickle would make to rebuild tensors, to views of the file."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from kvexport.checkpoints.arrays import check_shape
from kvexport.checkpoints.checkpoint import Tensor
from kvexport.checkpoints.entries import STEP_NAMES, Unreadable, is_optimizer_state, or_unreadable
from kvexport.checkpoints.pytorch.containers import Saved, Storage
from kvexport.checkpoints.pytorch.naming import find_leaves
from kvexport.checkpoints.pytorch.plain import object_array
from kvexport.checkpoints.pytorch.unpickler import PERSISTENT, Object
from kvexport.checkpoints.spans import ReadAt, Span
from kvexport.checkpoints.views import View, packed_strides
from kvexport.dtypes import Array, DType, dtype_named

DTYPE_NAME = re.compile(
    r"bool|u?int(8|16|32|64)|b?float16|float(32|64)|complex(64|128)|float8_(e4m3fn(uz)?|e5m2(fnuz)?|e8m0fnu)"
)
NUMPY_DTYPE = re.compile(r"b1|[iu][1248]|f[248]|c8|c16|[SU][1-9]\d{0,5}")
NUMPY_MAKER = re.compile(r"numpy\._?core\.(multiarray\._reconstruct|numeric\._frombuffer)")
DENSE = {f"torch._utils._rebuild_tensor{version}" for version in ("", "_v2", "_v3")}
WRAPPERS = {
    f"torch._utils._rebuild_{what}" for what in ("parameter", "parameter_with_state", "device_tensor_from_cpu_tensor")
}
SUBCLASSES = {"torch._tensor._rebuild_from_type", "torch._tensor._rebuild_from_type_v2"}
MAX_WRAPPERS = 8
NOT_DENSE = {
    "_rebuild_sparse_tensor": "is a sparse tensor; save it with to_dense()",
    "_rebuild_qtensor": "is a quantised tensor; save it with dequantize()",
    "_rebuild_meta_tensor_no_storage": "is a meta tensor, which has no values; save it once it has",
    "_rebuild_wrapper_subclass": (
        "is a tensor subclass, such as one rank's part of a DTensor or ShardedTensor; "
        "save it whole or with torch.distributed.checkpoint"
    ),
}
CODE_BITS = {"torchrec.tensor_types.UInt4Tensor": 4, "torchrec.tensor_types.UInt2Tensor": 2}


def tensors_in(saved: Saved, prefix: str, *, root_name: str) -> list[Tensor | Unreadable]:
    """Every tensor and NumPy array in a saved object. An object that is itself one is called `root_name`."""
    found: list[Tensor | Unreadable] = []
    first_names: dict[tuple[View, bool], str] = {}
    objects: dict[int, Tensor | Unreadable] = {}  # Each list is converted once, however many names lead to it.
    for leaf in find_leaves(saved.root, _holds_values, prefix, str(saved.source)):
        name = leaf.name or root_name
        optimizer = leaf.optimizer or is_optimizer_state(name)
        call, code_bits = _unpacked(leaf.value)
        is_of_objects = NUMPY_MAKER.fullmatch(call.maker) and call.state and call.state[-3].args[0] in ("O4", "O8")
        if is_of_objects and id(call.state[-1]) not in objects:
            objects[id(call.state[-1])] = object_array(name, call)
        view = objects[id(call.state[-1])] if is_of_objects else or_unreadable(name, False, view_of, name, call, saved)
        if not isinstance(view, View):
            found.append(replace(view, name=name, optimizer=optimizer))
            continue
        first = first_names.setdefault((replace(view, name=""), optimizer), name)
        tensor = Tensor(name, view.dtype, view.shape, [view.stream()], optimizer, code_bits=code_bits)
        found.append(tensor if first == name else replace(tensor, same_as=first))
    return found


def _unpacked(call: Object) -> tuple[Object, int | None]:
    """The plain bytes inside one of TorchRec's tensors of narrow codes, and the bits of a code."""
    bits = CODE_BITS.get(call.args[1].name) if call.maker in SUBCLASSES else None
    return (call.args[3].fields()["elem"], bits) if bits else (call, None)


def step_in(fields: dict[str, Any]) -> int | None:
    return next(
        (fields[name] for name in STEP_NAMES if type(fields.get(name)) is int and 0 <= fields[name] < 2**63), None
    )


def torch_dtype(dtype: Any) -> DType | None:
    """From a global such as `torch.float32`."""
    name = dtype.name.removeprefix("torch.")
    return dtype_named(name) if DTYPE_NAME.fullmatch(name) else None


def view_of(name: str, call: Object, saved: Saved) -> View | Unreadable:
    if NUMPY_MAKER.fullmatch(call.maker):
        return _array_view(name, call, saved)
    for _ in range(MAX_WRAPPERS):
        if call.maker in WRAPPERS:
            call = call.args[0]
        elif call.maker in SUBCLASSES:
            call = Object(call.args[0].name, call.args[2])
    if call.maker not in DENSE:
        other = f"is not a plain tensor ({call.maker:.100}); save it as one"
        return Unreadable(name, NOT_DENSE.get(call.maker.rpartition(".")[2], other))

    reference, offset, shape, strides = call.args[:4]
    storage = Storage.parse(reference.args[0])
    dtype, extras = storage.dtype, call.args[6:]
    if call.maker.endswith("_v3"):
        stated = torch_dtype(extras[0])
        if stated is None:
            return Unreadable(name, f"has the unsupported dtype {extras[0].name:.100}; save it as another")
        dtype, extras = stated, extras[1:]
    flags = extras[0].fields() if extras and extras[0] else {}
    check_shape(numbers(shape), f"{saved.source}: {name!r}")
    return View(
        name,
        saved.span_of(storage.key),
        (storage.start + int(offset)) * dtype.itemsize,
        dtype,
        numbers(shape),
        tuple(stride * dtype.itemsize for stride in numbers(strides)),
        (_swapped,) * saved.big_endian
        + tuple(transform for flag, transform in (("conj", np.conjugate), ("neg", np.negative)) if flags.get(flag)),
    )


def numbers(values: Any) -> tuple[int, ...]:
    """From a tuple or a torch.Size."""
    return tuple(map(int, values.args[0] if isinstance(values, Object) else values))


def _swapped(values: Array) -> Array:
    """As unsigned integers, since bfloat16 has no big-endian dtype."""
    width = values.itemsize // (2 if values.dtype.kind == "c" else 1)
    return values.view(f"u{width}").byteswap().view(values.dtype)


def _holds_values(value: Object) -> bool:
    if value.maker == PERSISTENT:
        return bool(value.args[0][0] == "storage")
    makers = ("torch._utils._rebuild_", "torch._tensor._rebuild_", "torch.storage._load_from_bytes")
    return value.maker.startswith(makers) or NUMPY_MAKER.fullmatch(value.maker) is not None


def _array_view(name: str, call: Object, saved: Saved) -> View | Unreadable:
    """A NumPy array, whose bytes are in the pickle itself."""
    if call.maker.endswith("_frombuffer"):
        data, dtype, shape, order = call.args[:4]
    else:
        shape, dtype, column_major, data = call.state[-4:]
        order = "F" if column_major else "C"
    if not NUMPY_DTYPE.fullmatch(dtype.args[0]) or order not in ("C", "F"):
        return Unreadable(name, "is a NumPy array that is not plain numbers or text; save it as a tensor")
    if isinstance(data, Object):  # Protocol 2 has no bytes: it calls encode() on Latin-1 text, or bytes() for none.
        data = data.args[0] if data.args else b""
    stored = np.dtype(dtype.args[0]).newbyteorder(dtype.state[1])
    check_shape(numbers(shape), f"{saved.source}: {name!r}")
    span = HeldSpan(name, saved.source.file, 0, len(data), data=data)
    return View(name, span, 0, stored, shape, packed_strides(shape, stored.itemsize, column_major=order == "F"))


@dataclass(eq=False)
class HeldSpan(Span):
    """Bytes that came out of a pickle, perhaps as Latin-1 text. They are not copied, as many arrays may share them."""

    data: bytes | str = b""

    def __post_init__(self) -> None:
        """They have no place in the file to check."""

    @contextmanager
    def open(self) -> Iterator[ReadAt]:
        def read(offset: int, size: int) -> bytes:
            part = self.data[offset : offset + size]
            return part.encode("latin-1") if isinstance(part, str) else part

        yield read
