"""Row-wise quantised tables: matrices of bytes whose rows each hold codes, a scale and a bias.

A file says neither how wide the codes and rows are, nor where the scale lies. Users give the first two. The layout is
the one under which a sample of the rows makes sense.
"""

from __future__ import annotations

import re
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from kvexport.checkpoints.checkpoint import Quantised, Slice, Tensor
from kvexport.checkpoints.weights.rows import computed, joint_stream, read_rows, sample
from kvexport.dtypes import Array
from kvexport.errors import CheckpointError, OptionError
from kvexport.findings import to_paste
from kvexport.format.encodings import AFFINE, Affine

LAYOUTS = ("scale-first", "scale-last", "scale32-last")
CLAIM = re.compile(rf"(?:int([842])|(float16|float32)):([1-9][0-9]{{0,8}})(?::({'|'.join(LAYOUTS)}))?|none")
RUNS, RUN_ROWS = 4, 64
MAX_ROW_BYTES = 1 << 16
TELLING_ROWS = 16  # Fewer could show a pattern by chance.


class Claim(NamedTuple):
    """A value of --quantised. `none` has neither bits nor a dtype."""

    bits: int
    dtype: str | None
    dim: int
    layout: str | None

    @staticmethod
    def parse(text: str) -> Claim:
        match = CLAIM.fullmatch(text)
        if not match or (match[4] and not match[1]) or (match[4] == "scale32-last" and match[1] != "8"):
            raise OptionError(
                f"--quantised takes GLOB=int8:DIM, int4:DIM, int2:DIM, float16:DIM, float32:DIM or none, not {text!r}. "
                "An int type may end in :scale-first or :scale-last, and int8 in :scale32-last"
            )
        return Claim(int(match[1] or 0), match[2], int(match[3] or 0), match[4])


@dataclass(frozen=True)
class Reading:
    """One way to understand a table's bytes."""

    bits: int
    dim: int
    layout: str

    @property
    def stored(self) -> str:
        return "affine32-uint8" if self.layout == "scale32-last" else f"affine-uint{self.bits}"

    @property
    def encoding(self) -> Affine:
        return AFFINE[self.stored]

    @property
    def row_bytes(self) -> int:
        """Without padding."""
        return self.encoding.row_bytes(self.dim)

    def __str__(self) -> str:
        return f"int{self.bits}:{self.dim}:{self.layout}"

    def packed(self, rows: Array) -> Array:
        """The rows as they are stored."""
        used = rows[:, : self.row_bytes]
        return (
            np.ascontiguousarray(used) if self.layout == "scale-first" else np.roll(used, self.encoding.head_bytes, 1)
        )

    def is_possible(self, rows: Array) -> bool:
        """Padding is zeros and nothing else is; scales are positive numbers, but for the odd row that diverged."""
        packed = self.packed(rows)
        head, codes = self.encoding.head(packed), packed[:, self.encoding.head_bytes :]
        varied = codes.any(axis=1)
        sound = np.isfinite(head).all(axis=1) & ((head[:, 0] > 0) | ~varied)
        ends_in_padding = varied.sum() >= TELLING_ROWS and not codes[:, -1].any()
        return _mostly(sound) and not (rows[:, self.row_bytes :].any() or (head[:, 0] < 0).any() or ends_in_padding)

    def fills_codes(self, rows: Array) -> bool:
        """A quantiser gives a row's least value the code 0, and its greatest the top code, or at 8 bits nearly."""
        codes, top = self.encoding.codes(self.packed(rows), self.dim), self.encoding.top_code
        codes = codes[codes.any(axis=1)]
        return _mostly((codes.min(axis=1) == 0) & (codes.max(axis=1) >= top - top // 128))


def looks_quantised(matrix: Tensor) -> bool:
    """Whether a matrix of bytes with no telling name has a positive scale and a negative bias in each row."""
    if matrix.shape[0] < TELLING_ROWS or not 8 < matrix.shape[1] <= MAX_ROW_BYTES:
        return False
    if sum(stream.rows for stream in matrix.streams) != matrix.shape[0]:
        return False
    rows = sample(matrix, RUNS, RUN_ROWS)[1]
    used = int(np.flatnonzero(rows.any(axis=0)).max(initial=0)) + 1
    readings = [Reading(bits, (used - 4) * 8 // bits, layout) for bits in (8, 4, 2) for layout in LAYOUTS[:2]]
    return used > 8 and any(
        reading.is_possible(rows)
        and reading.fills_codes(rows)
        and _mostly(reading.encoding.head(reading.packed(rows))[:, 1] < 0)
        for reading in (*readings, Reading(8, used - 8, "scale32-last"))
    )


def from_whole_rows(matrix: Tensor, claim: Claim | None) -> Tensor:
    if claim is None:
        raise _needs_flag(matrix)
    if claim.dtype:
        return _floats(matrix, claim)
    _require_bits(matrix, claim.bits)
    layouts = [claim.layout] if claim.layout else LAYOUTS if claim.bits == 8 else LAYOUTS[:2]
    readings = [Reading(claim.bits, claim.dim, layout) for layout in layouts]
    readings = [reading for reading in readings if reading.row_bytes <= matrix.shape[1]]
    rows = sample(matrix, RUNS, RUN_ROWS)[1]
    if not claim.layout:
        readings = [reading for reading in readings if reading.is_possible(rows)]
        readings = [reading for reading in readings if reading.fills_codes(rows)] or readings
    if not readings:
        raise _misfit(matrix, f"int{claim.bits}:{claim.dim}")
    if len(readings) > 1 and rows.any():
        choices = " or ".join(_flag(matrix, str(reading)) for reading in readings)
        raise CheckpointError(f"its rows fit several layouts, and TorchRec's is scale-first; pass {choices}")
    reading = readings[0]
    if not claim.layout:
        _require_likely(matrix, reading, rows)
    stream = joint_stream([matrix], lambda first, rows: [Slice((first, 0), reading.packed(rows))])
    return replace(_described(matrix, reading), streams=[stream])


def from_split_rows(codes: Tensor, scales: Tensor, biases: Tensor, claim: Claim | None) -> Tensor:
    count, width = codes.shape
    for part in (scales, biases):
        if (part.dtype.name, part.shape) not in (("float16", (count, 1)), ("uint8", (count, 2))):
            raise CheckpointError(f"it has {count} rows, but {part.name!r} is {part.dtype} {list(part.shape)}")
    bits = claim.bits if claim else codes.code_bits or 8
    reading = Reading(bits, claim.dim if claim else width * 8 // bits, "scale-first")
    if claim and (claim.dtype or reading.row_bytes != 4 + width):
        raise _misfit(codes, f"{claim.dtype or f'int{bits}'}:{claim.dim}")
    _require_bits(codes, bits)

    def joined(first: int, *parts: Array) -> list[Slice]:
        return [Slice((first, 0), np.hstack([part.view(np.uint8) for part in parts]))]

    parts = [scales, biases, codes]
    rows = joined(0, *(read_rows(part, 0, min(count, RUNS * RUN_ROWS)) for part in parts))[0].values
    if not (claim or codes.code_bits or reading.fills_codes(rows)):  # Only torch.save marks narrower codes.
        raise _needs_flag(codes)
    if not (claim and claim.layout):
        _require_likely(codes, reading, rows)
    return replace(_described(codes, reading), streams=[joint_stream(parts, joined)])


def _floats(matrix: Tensor, claim: Claim) -> Tensor:
    """A quantised module keeps its float tables as padded bytes too."""
    dtype = np.dtype(claim.dtype)
    size = claim.dim * dtype.itemsize
    if matrix.code_bits or size > matrix.shape[1] or sample(matrix, RUNS, RUN_ROWS)[1][:, size:].any():
        raise _misfit(matrix, f"{dtype}:{claim.dim}")
    narrowed = replace(matrix, shape=(matrix.shape[0], claim.dim))
    return computed(narrowed, dtype, [matrix], lambda _, rows: rows[:, :size].copy().view(dtype))


def _described(matrix: Tensor, reading: Reading) -> Tensor:
    shape = (matrix.shape[0], reading.row_bytes)
    return replace(matrix, shape=shape, embedding=True, quantised=Quantised(reading.stored, reading.dim))


def _require_likely(matrix: Tensor, reading: Reading, rows: Array) -> None:
    """Wider codes fill narrower ones too, so the widest that the rows fill are the likeliest."""
    if matrix.code_bits or not reading.encoding.codes(reading.packed(rows), reading.dim).any():
        return
    widths = (8,) if reading.layout == "scale32-last" else (8, 4, 2)
    others = (replace(reading, bits=bits, dim=-(-reading.dim * reading.bits // bits)) for bits in widths)
    likeliest = next((other for other in others if other.fills_codes(rows)), None)
    if likeliest is None or likeliest.bits != reading.bits:
        other = f"they look like {_flag(matrix, str(likeliest))}" if likeliest else "check it against the model"
        raise CheckpointError(
            f"its codes do not look like int{reading.bits}: {other}. If they are, pass {_flag(matrix, str(reading))}"
        )


def _require_bits(matrix: Tensor, bits: int) -> None:
    if matrix.code_bits not in (None, bits):
        raise CheckpointError(
            f"it is saved as int{matrix.code_bits}, not int{bits}; pass {_flag(matrix, f'int{matrix.code_bits}:DIM')}"
        )


def _needs_flag(matrix: Tensor) -> CheckpointError:
    others = "" if matrix.code_bits else " (or int4, int2, float16 or float32 for int8; `none` serves the bytes)"
    return CheckpointError(
        f"it is quantised, in rows of {matrix.shape[1]} bytes, and the file does not say how; with its embedding_dim "
        f"as DIM, pass {_flag(matrix, f'int{matrix.code_bits or 8}:DIM')}{others}"
    )


def _misfit(matrix: Tensor, claim: str) -> CheckpointError:
    return CheckpointError(
        f"its rows of {matrix.shape[1]} bytes do not hold {claim}; give --quantised the model's type and embedding_dim"
    )


def _flag(matrix: Tensor, value: str) -> str:
    return to_paste("--quantised", f"{matrix.short_name or matrix.name}={value}")


def _mostly(truths: Array) -> bool:
    return bool(truths.sum() >= 0.75 * len(truths))
