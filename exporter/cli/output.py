"""Results on standard output, for people or as JSON."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

import click


def printable(text: str) -> str:
    """Names come from checkpoints, so they must not steer the terminal or start a line of their own."""
    return text if text.isprintable() else "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def say(text: str) -> None:
    click.echo(printable(text))


def print_json(result: Any) -> None:
    import orjson

    click.echo(orjson.dumps(result, option=orjson.OPT_SERIALIZE_NUMPY).decode())


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Never cut short, so that a name can be copied from it."""
    lines = [list(header), *(["" if cell is None else printable(str(cell)) for cell in row] for row in rows)]
    widths = [min(max(map(len, column)), 72) for column in zip(*lines, strict=True)]
    for line in lines:
        click.echo("  ".join(map(str.ljust, line, widths)).rstrip())


def size(nbytes: float) -> str:
    for unit in ("B", "kB", "MB", "GB"):
        if nbytes < 999.5:
            return f"{nbytes:.3g} {unit}"
        nbytes /= 1000
    return f"{nbytes:.3g} TB"


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"
