"""A column's cells as keys: whether they are integers or strings, and their values."""

import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from decimal import Decimal
from typing import Any, cast

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from kvexport.checkpoints.columns.sheet import Column, cell_text
from kvexport.checkpoints.columns.syntax import PLAIN_INTEGER, PRINTED, stands_out
from kvexport.checkpoints.columns.text import quoted
from kvexport.checkpoints.options import ReadOptions
from kvexport.dtypes import Array, KeyType
from kvexport.errors import CheckpointError
from kvexport.findings import Finding, note
from kvexport.rules import stated

MAX_KEY_BYTES = 256 << 10
_RANGES: dict[KeyType, range] = {"int64": range(-(1 << 63), 1 << 63), "uint64": range(1 << 64)}
_INTEGER = re.compile(r"[+-]?[0-9]{1,20}")
_AS_FLOAT = re.compile(r"-?(?:0|[1-9][0-9]{0,14})\.0+|-?[0-9](\.[0-9]{1,30})?[eE]\+[0-9]{1,2}")
_EXACT_IN_FLOAT32 = 1 << 24
_EXACT_IN_FLOAT64 = 1 << 53
_ROUNDED = re.compile(r"-?[0-9](?:[.,][0-9]+)?[eE]\+[0-9]+")
_SUMMARY = r"((grand |sub)?totals?|sum|mean|average)(:.*)?|\([0-9]+ rows\)"
_NO_ID = re.compile(rf"(?i)nan|na|#?n/a|<na>|null|none|\\n|{_SUMMARY}")
_AS_WRITTEN = "if the keys are meant as text, pass --key-dtype string to take them as they are written"

Where = Callable[[int], str]


def stated_key_type(options: ReadOptions, *names: str | None) -> KeyType | None:
    given = stated(options.key_dtype, "--key-dtype", *names, choices=("int32", "int64", "uint64", "string"))
    return cast(KeyType, given.replace("32", "64")) if given else None


def as_keys(cells: Any, where: Where, key_type: KeyType, *, trim: bool = False) -> Array:
    """From a pyarrow array or a list: int64, uint64, or objects that are `bytes`."""
    cells = _exact(pa.array(cells) if isinstance(cells, list) else cells, where)
    if key_type == "string":
        cells = cells.cast(pa.string()) if pa.types.is_integer(cells.type) else cells
        cells = pc.ascii_trim(cells, " ") if trim and pa.types.is_string(cells.type) else cells
        return np.asarray(cells.cast(pa.large_binary()).to_numpy(zero_copy_only=False))
    cells = cells if pa.types.is_integer(cells.type) else _as_integers(cells)
    if pa.types.is_integer(cells.type):
        with suppress(pa.ArrowInvalid):
            return np.from_dlpack(cells.cast(key_type))
    values = []
    for row, key in enumerate(map(cell_text, cells.to_pylist())):
        value = int(key) if _INTEGER.fullmatch(key.strip(" ")) else _whole_float(key.strip(" ").removeprefix("+"))
        if value is None or value not in _RANGES[key_type]:
            raise CheckpointError(f"{where(row)}: {quoted(key)} is no {key_type}; {_AS_WRITTEN}")
        values.append(value)
    return np.array(values, key_type)


@dataclass
class Survey:
    """Sees every key of a column, then says what type they are."""

    column: Column
    integers: int = 0
    others: int = 0
    lowest: int = 0
    highest: int = 0
    beyond_float32: bool = False  # Whether one key proves that the ids were never held as float32.
    first: dict[str, str] = field(default_factory=dict)  # Where each kind of odd key was first seen.
    last: tuple[str, str] = ("", "")  # The last key, and where it is.

    def see(self, cells: Any, where: Where) -> None:
        cells = _exact(cells, where)
        if not len(cells):
            return
        self.last = cell_text(cells[-1].as_py()).strip(" "), where(len(cells) - 1)
        if self.column.spelling == "string":
            return
        if not pa.types.is_integer(cells.type) and not self.others:
            cells = _as_integers(cells)
        if pa.types.is_integer(cells.type):
            self._see_integers(len(cells), *pc.min_max(cells).as_py().values())
            return
        plain = pc.match_substring_regex(cells, "^(0|-?[1-9][0-9]{0,17})$")
        self._see_integers(plain.true_count, -pc.any(pc.and_(plain, pc.starts_with(cells, "-"))).as_py(), 0)
        # Once one key is plainly text, only the few that may be something else need a look.
        odd = pc.match_substring_regex(cells, "^[-0-9.,eE+]*$|^ | $") if "text" in self.first else pc.invert(plain)
        rows = _rows(pc.and_not(odd, plain))
        self.others += len(cells) - plain.true_count - len(rows)
        for row, written in zip(rows, cells.take(rows).to_pylist(), strict=True):
            for kind in self._kinds(cell_text(written)):
                if kind not in self.first:
                    self.first[kind] = f"{where(row)}: the key {quoted(cell_text(written))}"

    def _see_integers(self, count: int, low: int, high: int) -> None:
        self.integers, self.lowest, self.highest = self.integers + count, min(self.lowest, low), max(self.highest, high)

    def _kinds(self, written: str) -> list[str]:
        is_loose = self.column.spelling == "loose"
        key = written.strip(" ") if is_loose else written
        if PLAIN_INTEGER.fullmatch(key):
            self._see_integers(1, int(key), int(key))
            return []
        if is_loose and (value := _whole_float(key)) is not None:
            self._see_integers(1, value, value)
            self.beyond_float32 |= int(np.float32(value)) != value
            return ["float", *["large float"] * (abs(value) >= _EXACT_IN_FLOAT32)]
        self.others += 1
        if not is_loose:
            return ["text"]
        kind = "empty" if not key else "rounded" if _ROUNDED.fullmatch(key) else "text"
        return ["no id" if _NO_ID.fullmatch(key) else kind, *["padded"] * (key != written)]

    def key_type(self, findings: list[Finding]) -> KeyType:
        first, (last, end), sample = self.first, self.last, self.column.cells
        if len(printed := list(filter(PRINTED.fullmatch, sample))) * 2 > len(sample):
            raise CheckpointError(
                f"{end}: keys such as {quoted(printed[0])} are Python objects as they print, not ids. "
                f"Save each one's own value, as with decode() or item(), or, {_AS_WRITTEN}"
            )
        # A list of words may end in "total".
        is_odd = stands_out(last, sample[:-1]) or (not last.islower() and self.column.spelling != "string")
        if is_odd and re.fullmatch(_SUMMARY, last.lower()):
            raise CheckpointError(
                f"{end}: the last key, {quoted(last)}, marks a summary. Remove the row or, {_AS_WRITTEN}"
            )
        if "empty" in first:
            raise CheckpointError(f"{first['empty'].rpartition(': ')[0]} has no key; fill it in or remove the line")
        if "rounded" in first:
            raise CheckpointError(
                f"{first['rounded']} is an id that was rounded, as spreadsheets do, and its digits are lost. "
                "Save the ids again as integers or text"
            )
        if "no id" in first and "text" not in first and self.integers:
            raise CheckpointError(f"{first['no id']} marks a missing id or a summary. Remove the row or, {_AS_WRITTEN}")
        if not self.others and self.column.spelling != "string":
            if "large float" in first and not self.beyond_float32:
                raise CheckpointError(
                    f"{first['large float']} is a floating-point number, and float32 rounds ids of that size. "
                    "Save the ids as integers or, if they were never held as float32, pass --key-dtype int64"
                )
            for key_type, values in _RANGES.items():
                if self.lowest in values and self.highest in values:
                    return key_type
            findings.append(note(f"the keys in {quoted(self.column.name)} fit no 64-bit integer, so they are strings"))
        elif "text" in first and self.integers > self.others:
            findings.append(note(f"{first['text']} is not a plain integer, so all the keys are strings"))
        if "padded" in first:
            findings.append(note(f"{first['padded']} had the spaces around it removed; {_AS_WRITTEN}"))
        return "string"


def _exact(cells: Any, where: Where) -> Any:
    """As integers or text. pandas turns integers into floats, which is harmless as long as those hold every digit."""
    for row in _rows(cells.is_null())[:1] if cells.null_count else ():
        raise CheckpointError(f"{where(row)} has no key, but null; fill it in or remove the row")
    if pa.types.is_integer(cells.type) or not len(cells):
        return cells
    if not pa.types.is_floating(cells.type):
        for row in np.flatnonzero(np.from_dlpack(pc.binary_length(cells)) > MAX_KEY_BYTES)[:1]:
            raise CheckpointError(f"{where(row)}: a key has at most {MAX_KEY_BYTES:,} bytes; write one a line")
        return cells
    numbers = np.asarray(cells)
    lost = ~(np.abs(numbers) < 2 ** (np.finfo(numbers.dtype).nmant + 1)) | (numbers != np.round(numbers))
    for row in np.flatnonzero(lost)[:1]:
        raise CheckpointError(
            f"{where(row)}: the key {numbers[row]} is a {numbers.dtype}, and may have been rounded. "
            "Save the ids as integers or strings"
        )
    return pa.array(numbers.astype(np.int64))


def _as_integers(cells: Any) -> Any:
    """If one type holds them all, and they would come back as they are written. Otherwise the cells stay text."""
    for key_type in _RANGES:
        with suppress(pa.ArrowInvalid):
            if (numbers := cells.cast(key_type)).cast(pa.string()).cast(cells.type).equals(cells):
                return numbers
    return cells


def _whole_float(key: str) -> int | None:
    """The value of `42.0` or `4.2000e+01`, if every digit of it is written and a float64 holds it."""
    if not _AS_FLOAT.fullmatch(key):
        return None
    value = Decimal(key)
    has_every_digit = int(value.as_tuple().exponent) <= 0
    return int(value) if has_every_digit and abs(value) < _EXACT_IN_FLOAT64 and value == int(value) else None


def _rows(mask: Any) -> Array:
    return np.flatnonzero(mask.to_numpy(zero_copy_only=False))
