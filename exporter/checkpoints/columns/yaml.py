"""The sheets of a YAML file: its lists and maps, each under its path."""

from collections.abc import Iterator
from typing import Any

import yaml

from kvexport.checkpoints.columns.json import MAX_DEPTH
from kvexport.checkpoints.columns.records import Records
from kvexport.checkpoints.columns.sheet import Sheet
from kvexport.checkpoints.columns.syntax import PLAIN_INTEGER
from kvexport.checkpoints.columns.text import TextFile
from kvexport.errors import CheckpointError

MAX_VALUES = 8_000_000
_NULLS = ("", "~", "null")


def yaml_sheets(text: TextFile) -> dict[str, Sheet]:
    return {
        path: Records.of(f"{text.file}:{path}".removesuffix(":"), values)
        for path, values in _members(_document(text), ())
    }


def _members(value: Any, path: tuple[str, ...]) -> Iterator[tuple[str, Any]]:
    inner = {name: one for name, one in value.items() if isinstance(one, list | dict)} if type(value) is dict else {}
    if not inner and isinstance(value, list | dict):
        yield ".".join(path), value
    for name, one in inner.items() if len(path) < MAX_DEPTH else ():
        yield from _members(one, (*path, str(name)))


def _document(text: TextFile) -> Any:
    """From the parser's events, since a loader would make 007 seven, NO false, and a tag an object."""
    stack: list[list[Any]] = [[]]
    try:
        with text.open() as file:
            for count, event in enumerate(yaml.parse(file, getattr(yaml, "CBaseLoader", yaml.BaseLoader))):
                if count > MAX_VALUES:
                    raise CheckpointError(f"{text.file} has over {MAX_VALUES:,} values; save the ids as JSON")
                if isinstance(event, yaml.CollectionStartEvent):
                    stack.append([])
                elif isinstance(event, yaml.CollectionEndEvent):
                    items = stack.pop()
                    stack[-1].append(_map(text, items) if isinstance(event, yaml.MappingEndEvent) else items)
                elif isinstance(event, yaml.NodeEvent):
                    stack[-1].append(_scalar(event) if isinstance(event, yaml.ScalarEvent) else None)
    except yaml.YAMLError as error:
        raise CheckpointError(f"{text.file} is not valid YAML ({error!s:.200}); mend it") from error
    if len(stack[0]) != 1:
        raise CheckpointError(f"{text.file} holds {len(stack[0])} YAML documents; save the ids in one")
    return stack[0][0]


def _map(text: TextFile, items: list[Any]) -> dict[Any, Any]:
    found = {key: value for key, value in zip(items[::2], items[1::2], strict=True) if isinstance(key, int | str)}
    if len(found) * 2 != len(items):
        raise CheckpointError(f"{text.file} has a map whose keys repeat, or are no integers or strings; mend it")
    return found


def _scalar(event: Any) -> int | str | None:
    if event.style:  # It is in quotes.
        return str(event.value)
    return int(event.value) if PLAIN_INTEGER.fullmatch(event.value) else None if event.value in _NULLS else event.value
