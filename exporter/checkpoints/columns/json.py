"""The sheets of a JSON file: its lines, or the arrays and objects of its one document, each under its path."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from itertools import islice, zip_longest
from types import SimpleNamespace
from typing import Any

import ijson
import orjson

from kvexport.checkpoints.columns.records import SAMPLE_RECORDS, Numbered, Records, is_vector
from kvexport.checkpoints.columns.sheet import KEYS, ROW_NAME, VALUES, VECTOR_NAME, Sheet, is_key_name
from kvexport.checkpoints.columns.text import MAX_LINE, TextFile
from kvexport.errors import CheckpointError, UnreachableError

MAX_DEPTH = 4  # Of the members that can be named.
_SPLIT = ({"columns", "index", "data"}, {"columns", "data"}, {"name", "index", "data"})  # A DataFrame, or a Series.
_DEPTHS = {"start_map": 1, "start_array": 1, "end_map": -1, "end_array": -1}

Path = tuple[str, ...]


def json_sheets(text: TextFile) -> dict[str, Sheet]:
    """A member's path joins its names with dots. That of the whole file is empty."""
    if _is_lines(text):
        return {"": Records(str(text.file), partial(_lines, text), "line", has_text_keys=True)}
    root = _Outline()
    try:
        with _document(text, lambda: str(text.file)) as data:
            events = ijson.basic_parse(data)
            root.fill(next(events)[0], events, stops=True)
    except CheckpointError as error:
        if isinstance(error, UnreachableError) or not root.length:  # Otherwise reading the rows will report it.
            raise
    return dict(_sheets(text, root, (), {}))


@dataclass
class _Outline:
    """An array or object with its first items. Those of an array are under their positions."""

    is_object: bool = False
    length: int = 0
    room: float = SAMPLE_RECORDS  # For more of the first. Settings take little, as ids may follow many of them.
    first: dict[Any, Any] = field(default_factory=dict)

    def fill(self, start: str, events: Iterator[tuple[str, Any]], *, stops: bool = False) -> None:
        self.is_object = start == "start_map"
        for kind, value in events:
            if _DEPTHS.get(kind) == -1 or (stops and self.room <= 0):
                return
            name, self.length = value if self.is_object else self.length, self.length + 1
            kind, value = next(events) if self.is_object else (kind, value)
            depth = _DEPTHS.get(kind, 0)
            if self.room > 0:
                self.room -= 1 if depth or not self.is_object else 1 / 8
                self.first[name] = _Outline() if depth else value
                if depth:
                    self.first[name].fill(kind, events)
            else:
                while depth:
                    depth += _DEPTHS.get(next(events)[0], 0)

    @property
    def members(self) -> dict[Any, "_Outline"]:
        return {name: value for name, value in self.first.items() if isinstance(value, _Outline)}

    @property
    def holds_lists(self) -> bool:
        """Whether most of its items are arrays of numbers, each perhaps as a batch of one."""
        arrays = [one for one in self.members.values() if not one.is_object]
        flat = [one for one in arrays if not one.members or (one.length == 1 and not one.first[0].is_object)]
        return len(flat) * 2 > len(self.first)

    @property
    def is_split(self) -> bool:
        arrays = {name for name, one in self.members.items() if not one.is_object}
        return set(self.first) in _SPLIT and arrays >= set(self.first) - {"name"}

    @property
    def holds_records(self) -> bool:
        """Whether its items are objects with the same fields, rather than columns or tables of their own."""
        shapes = [(list(one.first), list(one.members)) for one in self.members.values() if one.is_object]
        is_table = any(len(members) == len(names) > 1 for names, members in shapes)
        is_table = is_table or (len(shapes) == 1 and not shapes[0][1])
        return len(self.members) == len(self.first) and bool(shapes) and shapes[0] == shapes[:2][-1] and not is_table


def _sheets(text: TextFile, node: _Outline, path: Path, siblings: dict[Any, _Outline]) -> Iterator[tuple[str, Sheet]]:
    name = ".".join(path)
    origin = f"{text.file}:{name}" if path else str(text.file)
    if node.is_split:
        yield name, Records(origin, partial(_split, text, path, node))
        return
    if not node.is_object or not node.members or node.holds_lists or node.holds_records:
        # yajl's floats are fast, but come with integers of only 63 bits.
        inner = [value for member in (node, *node.members.values()) for value in member.first.values()]
        fast = bool(node.members) and not any(type(value) is int and value >> 60 > 0 for value in inner)
        read = partial(_records, text, path, node, _partners(path[-1], node, siblings) if path else [], fast)
        yield name, Records(origin, read, has_text_keys=True)
    if node.is_object and node.room > 0 and len(path) < MAX_DEPTH:
        for member in filter(None, node.members):
            yield from _sheets(text, node.members[member], (*path, member), node.members)


def _partners(name: str, node: _Outline, siblings: dict[Any, _Outline]) -> list[str]:
    """The members that run parallel to one: the ids of a list of vectors, or the rows of a list of ids."""
    flat = {other: one for other, one in siblings.items() if one.is_object == node.is_object and not one.members}
    equal = [other for other, one in flat.items() if (one.length, list(one.first)) == (node.length, list(node.first))]
    if not node.holds_lists:
        return [other for other in equal if ROW_NAME.fullmatch(other) and other != name]
    own = [other for other in flat if other.partition("_")[0] == name.partition("_")[0] and is_key_name(other)]
    return own or equal or [other for other in flat if is_key_name(other) and not node.is_object]


def _records(text: TextFile, path: Path, node: _Outline, partners: Sequence[str], fast: bool) -> Numbered:
    def items(path: Path, fast: bool) -> Iterator[tuple[Any, Any]]:
        with _document(text, lambda: f"{text.file}, record {number + 1}") as data:
            if node.is_object:
                yield from ijson.kvitems(data, ".".join(path), use_float=fast)
            else:
                yield from enumerate(ijson.items(data, ".".join((*path, "item")), use_float=fast))

    number = 0
    if not partners:
        for number, (key, value) in enumerate(items(path, fast), 1):
            yield number, _member(key, value) if node.is_object else value
        return
    columns = [items(path, fast), *(items((*path[:-1], name), False) for name in partners)]
    for number, pairs in enumerate(zip_longest(*columns, fillvalue=(None, None)), 1):
        keys, values = zip(*pairs, strict=True)
        if len(set(keys)) > 1:
            raise CheckpointError(
                f"{text.file}: {path[-1]!r} does not have one item for each of {', '.join(map(repr, partners))}. "
                'Save it again; from pandas, with to_json(orient="records")'
            )
        fields = dict(zip((path[-1], *partners), values, strict=True))
        yield number, {KEYS: keys[0], **fields} if node.is_object else fields


def _split(text: TextFile, path: Path, node: _Outline) -> Numbered:
    """As pandas writes with orient="split". Its index has no name, as in CSV."""

    def items(member: str) -> Iterator[Any]:
        return (item for _, item in _records(text, (*path, member), _Outline(), (), False))

    is_series, has_index = "name" in node.first, "index" in node.first
    names = [""] * has_index + [str(name) for name in ([node.first["name"] or 0] if is_series else items("columns"))]
    for number, (*index, row) in enumerate(zip_longest(*[items("index")] * has_index, items("data")), 1):
        cells = index + ([row] if is_series or not isinstance(row, list) else row)
        if not len(cells) == len(names) == len(set(names)):
            raise CheckpointError(f"{text.file}, record {number} lacks a value or a name for a column; save it again")
        yield number, dict(zip(names, cells, strict=True))


def _member(key: str, value: Any) -> dict[str, Any]:
    return {KEYS: key, **value} if isinstance(value, dict) and not is_vector(value) else {KEYS: key, VALUES: value}


def _is_lines(text: TextFile) -> bool:
    """A document on one line is not, unless it is a single row. A damaged first line is still a line."""
    with text.open("replace") as file:
        lines = (line.strip() for line in iter(lambda: file.readline(MAX_LINE), ""))
        first, *more = [*islice(filter(None, lines), 2)] or [""]
    with suppress(orjson.JSONDecodeError):
        value = orjson.loads(first)
        fields = value.items() if isinstance(value, dict) else ()
        vectors = [name for name, field in fields if is_vector(field)]
        has_key = any(type(field) in (int, str) and is_key_name(name) for name, field in fields)
        is_row = len(vectors) == 1 < len(fields) and not is_key_name(vectors[0])
        return bool(more) or (is_row and (has_key or bool(VECTOR_NAME.fullmatch(vectors[0]))))
    return bool(more) and first.startswith("{") and first.endswith("}") and more[0].startswith("{")


def _lines(text: TextFile) -> Numbered:
    with text.open() as file:
        for number, line in enumerate(text.lines(file, 16), 1):
            if line.strip():
                try:
                    value = orjson.loads(line)
                except orjson.JSONDecodeError as error:
                    raise _invalid(text.at(number), f"{error.msg}, at column {error.colno}") from error
                [(name, field)] = value.items() if isinstance(value, dict) and len(value) == 1 else [("", None)]
                is_member = isinstance(field, list | dict) and not VECTOR_NAME.fullmatch(name)  # As in {"7": [...]}.
                yield number, _member(name, field) if is_member else value


@contextmanager
def _document(text: TextFile, where: Callable[[], str]) -> Iterator[Any]:
    with text.open() as file:
        try:
            yield SimpleNamespace(read=lambda size: file.read(size).encode())  # ijson reads only UTF-8.
        except ijson.JSONError as error:
            raise _invalid(where(), str(error).partition("\n")[0]) from error


def _invalid(where: str, cause: str) -> CheckpointError:
    return CheckpointError(
        f"{where} is not valid JSON ({cause:.200}). JSON has no NaN or Infinity; mend or remove such a row, "
        "or copy the file again if it was cut short"
    )
