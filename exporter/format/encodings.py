"""The ways to store a row as small integer codes, each with the numbers that turn its codes back into values."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Protocol

import numpy as np

from kvexport.backends.contract import ByteRows
from kvexport.core.vectors import Decoder
from kvexport.dtypes import Array, DType


class Encoding(Protocol):
    @property
    def shown(self) -> str:
        """What users see as `stored_dtype`."""

    def row_bytes(self, width: int) -> int: ...

    def encode(self, rows: Array) -> ByteRows:
        """A row with a NaN will decode to NaN throughout, and one that is too large to values that are not finite."""

    def decoder(self, width: int) -> Decoder: ...

    def decode(self, packed: ByteRows, width: int) -> Array:
        """Turns [n, row_bytes] bytes into [n, width] float32."""
        return self.decoder(width)(np.ascontiguousarray(packed))


class Scaled(Encoding):
    """A float32 scale, then int8 multiples of it."""

    @property
    def shown(self) -> str:
        return "int8"

    def row_bytes(self, width: int) -> int:
        return 4 + width

    def encode(self, rows: Array) -> ByteRows:
        packed = np.empty((len(rows), 4 + rows.shape[1]), np.uint8)
        with np.errstate(all="ignore"):
            floats = rows.astype(np.float32, copy=False)
            scales = np.abs(floats).max(axis=1, keepdims=True) / np.float32(127)
            multiples = np.divide(floats, scales, out=np.zeros_like(floats), where=scales > 0)
            packed[:, 4:].view(np.int8)[:] = np.rint(multiples, out=multiples).clip(-127, 127, out=multiples)
        packed[:, :4].view(np.float32)[:] = scales
        return packed

    def decoder(self, width: int) -> Decoder:
        return Decoder.scaled(width)


@dataclass(frozen=True)
class Affine(Encoding):
    """A scale and a bias, then unsigned codes, the first in a byte's lowest bits. A value is code * scale + bias."""

    bits: int
    scale_dtype: DType  # The bias's too.

    @property
    def shown(self) -> str:
        return f"int{self.bits}"

    @property
    def top_code(self) -> int:
        return (1 << self.bits) - 1

    @property
    def head_bytes(self) -> int:
        return 2 * self.scale_dtype.itemsize

    def row_bytes(self, width: int) -> int:
        return self.head_bytes + -(-width * self.bits // 8)

    def encode(self, rows: Array) -> ByteRows:
        with np.errstate(all="ignore"):
            floats = rows.astype(np.float32, copy=False)
            # Rounding outwards keeps the whole row within the codes' reach, however coarse the scale and bias are.
            biases = self._rounded(floats.min(axis=1, keepdims=True), -np.inf)
            shifted = floats - biases.astype(np.float32)
            scales = self._rounded(shifted.max(axis=1, keepdims=True) / np.float32(self.top_code), np.inf)
            steps = scales.astype(np.float32)
            codes = np.divide(shifted, steps, out=np.zeros_like(shifted), where=(steps > 0) & (steps < np.inf))
        packed = np.zeros((len(rows), self.row_bytes(rows.shape[1])), np.uint8)
        packed[:, : self.head_bytes].view(self.scale_dtype)[:] = np.hstack([scales, biases])
        whole = np.rint(codes, out=codes).clip(0, self.top_code, out=codes).astype(np.uint8)
        for place, shift in enumerate(range(0, 8, self.bits)):
            column = whole[:, place :: 8 // self.bits]
            packed[:, self.head_bytes :][:, : column.shape[1]] |= column << np.uint8(shift)
        return packed

    def decoder(self, width: int) -> Decoder:
        return Decoder.affine(width, self.bits, self.scale_dtype.itemsize)

    def head(self, packed: ByteRows) -> Array:
        """Gives each row's scale and bias, as [n, 2] float32."""
        return packed[:, : self.head_bytes].view(self.scale_dtype).astype(np.float32)

    def codes(self, packed: ByteRows, width: int) -> Array:
        """Gives them as [n, width] uint8."""
        codes: Array = packed[:, self.head_bytes :]
        if self.bits == 8:
            return codes
        # Each byte is widened to one for each of its codes, which are then shifted into them.
        wide = codes.astype(f"<u{8 // self.bits}")
        if self.bits == 4:
            wide |= wide << 4
            wide &= 0x0F0F
        else:
            wide |= wide << 12
            wide |= wide << 6
            wide &= 0x03030303
        return wide.view(np.uint8)[:, :width]

    def _rounded(self, values: Array, towards: float) -> Array:
        nearest = values.astype(self.scale_dtype)
        short = nearest < values if towards > 0 else nearest > values
        return np.where(short, np.nextafter(nearest, self.scale_dtype.type(towards)), nearest)


SCALED_INT8 = "scaled-int8"
AFFINE = {
    "affine-uint8": Affine(8, np.dtype("<f2")),
    "affine-uint4": Affine(4, np.dtype("<f2")),
    "affine-uint2": Affine(2, np.dtype("<f2")),
    "affine32-uint8": Affine(8, np.dtype("<f4")),
}
ENCODINGS: dict[str, Encoding] = {SCALED_INT8: Scaled(), **AFFINE}  # By the names that manifests use.
DTYPE_ENCODINGS = {"int8": SCALED_INT8, "int4": "affine-uint4"}  # What these choices of --dtype stand for.
