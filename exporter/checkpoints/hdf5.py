"""The datasets of an HDF5 file.

One wrong byte can make the HDF5 library loop for ever or crash, so it runs in a process of its own, with limits.
Mostly it only tells where the datasets lie; it reads those that are chunked, compressed or text.
"""

import marshal
import math
import os
import subprocess
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from importlib.util import find_spec
from typing import Any

import numpy as np

from kvexport.boxes import boxes_of
from kvexport.checkpoints.arrays import check_shape
from kvexport.checkpoints.checkpoint import BLOCK_BYTES, Slice, Stream, Tensor
from kvexport.checkpoints.entries import Unreadable
from kvexport.checkpoints.spans import MAX_DEFLATE_RATIO, Span
from kvexport.checkpoints.views import View, packed_strides
from kvexport.dtypes import STRING, DType, dtype_named
from kvexport.errors import CheckpointError

MAGIC = b"\x89HDF\r\n\x1a\n"
STRINGS_PER_BLOCK = 1 << 15
# The path is replaced before any import, so that the working directory, perhaps the checkpoint's, is not searched.
START_WORKER = "import sys; sys.path[:] = sys.argv[1:]; from kvexport.checkpoints.hdf5_worker import main; main()"


@dataclass(frozen=True)
class Dataset:
    span: Span  # The whole HDF5 file.
    name: str
    dtype: str
    shape: tuple[int, ...]
    offset: int | None  # Where its bytes lie, if they are a plain row-major array.
    stored_bytes: int
    dtype_attribute: str | None
    group_name_attribute: str | None

    def tensor(self) -> Tensor | Unreadable:
        check_shape(self.shape, f"{self.span}: {self.name!r}")
        stored = np.dtype(self.dtype)
        if stored == np.dtype("V2") and self.dtype_attribute == "bfloat16":  # How Keras saves it.
            stored = dtype_named("bfloat16")
        elif stored.kind not in "biufcO" or stored.char in "gG":
            return Unreadable(self.name, f"has the unsupported dtype {stored}; save it as plain numbers")
        size = math.prod(self.shape) * stored.itemsize
        if size > min(self.stored_bytes, self.span.size) * (MAX_DEFLATE_RATIO if self.offset is None else 1):
            raise CheckpointError(
                f"{self.span}: {self.name!r} of shape {list(self.shape)} needs {size} bytes, but has "
                f"{self.stored_bytes}. The file is unfinished or damaged; copy or save it again"
            )
        dtype = stored if stored.isnative else stored.newbyteorder("=")
        if self.offset is None or not size:
            stream = Stream(self.shape[0] if self.shape else 1, lambda: self._read_in_worker(stored, dtype))
        else:
            strides = packed_strides(self.shape, stored.itemsize)
            stream = View(self.name, self.span, self.offset, stored, self.shape, strides).stream()
        return Tensor(self.name, dtype, self.shape, [stream])

    def _read_in_worker(self, stored: DType, dtype: DType) -> Iterator[Slice]:
        most = STRINGS_PER_BLOCK if dtype == STRING else BLOCK_BYTES // dtype.itemsize
        with _worker(self.span) as ask:
            for box in boxes_of(self.shape, 0, math.prod(self.shape), most):
                data = ask((self.name, *box))
                values = np.array(data, STRING) if dtype == STRING else np.frombuffer(data, stored).astype(dtype)
                yield Slice(box.start, values.reshape(box.shape))


def datasets_in(span: Span) -> list[Dataset]:
    if not find_spec("h5py"):
        raise CheckpointError(f"{span.file}: reading HDF5 needs h5py: pip install 'kvexport[keras]'")
    span.check()  # The names and shapes are covered by the checksum too.
    with _worker(span) as ask:
        return [Dataset(span, **fields) for fields in ask(None)]


@contextmanager
def _worker(span: Span) -> Iterator[Callable[[Any], Any]]:
    """Gives a function that sends a request and returns its result."""

    def send(message: Any) -> None:
        assert process.stdin
        marshal.dump(message, process.stdin)
        process.stdin.flush()

    def ask(request: Any) -> Any:
        assert process.stdout
        try:
            send(request)
            while (reply := marshal.load(process.stdout))[0] == "read":
                send(read(*reply[1]))
        except (EOFError, BrokenPipeError):
            reply = "failed", f"the HDF5 library crashed or did not finish (status {process.wait()})"
        if reply[0] == "failed":
            raise CheckpointError(f"{span} cannot be read as HDF5: {reply[1]}; copy or save it again")
        return reply[1]

    with ExitStack() as stack:
        read = stack.enter_context(span.open())
        if span.deflated:
            read = stack.enter_context(span.local_copy(read, 0, span.size))
        process = subprocess.Popen(
            [sys.executable, "-c", START_WORKER, *map(str, sys.path)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            env=os.environ | {"HDF5_PLUGIN_PRELOAD": "::", "OPENBLAS_NUM_THREADS": "1"},  # "::" loads no plug-ins.
        )
        stack.enter_context(process)
        stack.callback(process.kill)
        send(span.size)
        yield ask
