"""Choosing an entry's form: as a table or not, in what precision, and with what default vector."""

from __future__ import annotations

import math
import re

import numpy as np
from msgspec.structs import replace

from kvexport.dtypes import DType, dtype_named, is_float
from kvexport.errors import CheckpointError
from kvexport.format.encodings import DTYPE_ENCODINGS
from kvexport.format.form import MAX_ROW_BYTES, Form
from kvexport.format.manifest import Entry
from kvexport.options import DTYPES, ContentOptions
from kvexport.rules import as_list, matches, parse_rules, rule_for
from kvexport.writer.staging import Declared

_EMBEDDING = re.compile(r"(?<![a-z])(wte|wpe|bags?|lut)(?![a-z])|(?<!m|s)emb|table|lookup|factors|vectors|^shared\.")
_LAYER = re.compile(r"kernel|mask$|(?<![a-z])(proj|projection|linear|dense|mlp|fc\d*)[._/\d]*(weights?|w)?$")
_STATISTIC = re.compile(r"(running|moving)_(mean|var)|(^|[./])(mean|variance|count)($|[./:])|normalization[^/]*/vars/")
_TALL_ROWS = 4096


def choose(name: str, declared: Declared, options: ContentOptions, base: Entry | None, length: int = 0) -> Entry:
    """An entry without records. What the options do not say is as in `base`. `length` is a string tensor's."""
    if declared.quantised:
        (stored, width), rows = declared.quantised, declared.shape[0]
        entry = Entry(Form.dense_table("float32", stored, (rows, width)), True, short_name=declared.short_name)
        return replace(entry, default=default_vector(name, entry, options, None))
    same_kind = base is not None and (base.form.dtype, base.form.key_type) == (declared.dtype, declared.key_type)
    base = base if same_kind else None
    table = _is_table(name, declared, options, base)
    stored = _stored_dtype(name, declared, options, table, base)
    if declared.key_type:
        form = Form(declared.dtype, stored, declared.shape[0], declared.key_type)
    elif table:
        form = Form.dense_table(declared.dtype, stored, declared.shape)
    else:
        form = Form.tensor(declared.dtype, stored, declared.shape, length or math.prod(declared.shape))
    short_name = declared.short_name or (base.short_name if base else None)
    default = default_vector(name, Entry(form, table, short_name=short_name), options, base)
    blank = np.unique(np.array(declared.blank, np.int64)).tobytes()
    return Entry(form, table, short_name=short_name, default=default, hidden=bool(base and base.hidden), blank=blank)


def default_vector(name: str, entry: Entry, options: ContentOptions, base: Entry | None) -> bytes | None:
    form = entry.form
    rule = rule_for(parse_rules(options.default_vector, "--default-vector"), name, entry.short_name)
    if rule is None or (rule.glob is None and not entry.table) or not (entry.table or len(form.shape) == 2):
        return base.default if base and base.form.width == form.width else None
    dim = form.width if form.key_type else form.shape[1]
    try:
        numbers = np.array(rule.value.strip("[]() ").replace(",", " ").split())
        with np.errstate(over="raise"):
            vector = numbers.astype(np.int64 if form.element.kind in "iub" else np.float64).astype(form.element)
        return np.broadcast_to(vector, dim).tobytes()
    except (ValueError, ArithmeticError):
        raise ValueError(
            f"--default-vector for {name!r} must be one {form.dtype} number, or {dim} joined by commas"
        ) from None


def _is_table(name: str, declared: Declared, options: ContentOptions, base: Entry | None) -> bool:
    if declared.key_type:
        return declared.table is not False
    row_bytes = declared.shape[-1] * dtype_named(declared.dtype).itemsize if declared.shape else 0
    if len(declared.shape) != 2 or declared.dtype == "string" or not 0 < row_bytes <= MAX_ROW_BYTES:
        return False
    for verdict, globs in ((False, options.no_table), (True, options.table)):
        if any(matches(glob, name, declared.short_name) for glob in as_list(globs)):
            return verdict
    if declared.table is not None:
        return declared.table
    return (
        base.table
        if base
        else looks_like_embedding(declared.shape, dtype_named(declared.dtype), name, declared.short_name)
    )


def looks_like_embedding(shape: tuple[int, ...], dtype: DType, *known_as: str | None) -> bool:
    """Every matrix answers lookups, but only a table is quick to, and is part of the contract."""
    rows, dim = shape
    names = [text.lower().removesuffix("/.attributes/variable_value") for text in known_as if text]
    if not is_float(dtype) or any(map(_LAYER.search, names)):
        return False
    return any(map(_EMBEDDING.search, names)) or rows >= max(_TALL_ROWS, 8 * dim)


def _stored_dtype(name: str, declared: Declared, options: ContentOptions, table: bool, base: Entry | None) -> str:
    if declared.dtype == "string":
        return "uint8"
    if declared.key_type and not table:  # A vocabulary's row numbers stay exact, whatever a glob matches.
        return declared.dtype
    dtype, names = dtype_named(declared.dtype), (name, declared.short_name)
    rule = rule_for(parse_rules(options.dtype, "--dtype", DTYPES), *names)
    if rule is None or (rule.glob is None and not table):
        return base.form.stored if base else declared.dtype
    named = rule.glob is not None and rule.glob in names
    if named and rule.value != "keep" and not is_float(dtype) and dtype.kind not in "iu":
        raise CheckpointError(f"--dtype cannot store the {declared.dtype} values of {name!r} as {rule.value}")
    statistic = not table and any(_STATISTIC.search(text.lower()) for text in names if text)
    delicate = not is_float(dtype) or statistic
    smaller = dtype.itemsize > (1 if rule.value in DTYPE_ENCODINGS else 2)
    if rule.value == "keep" or (delicate and not named) or not smaller:
        return declared.dtype
    return DTYPE_ENCODINGS.get(rule.value, rule.value)
