"""Writes reference/commands.md from the command line's own definitions.

python docs/write_commands.py
"""

import re
from collections import defaultdict
from collections.abc import Container, Iterable
from dataclasses import fields
from pathlib import Path

import click

from kvexport.checkpoints.options import ReadOptions
from kvexport.cli import main
from kvexport.options import ContentOptions, PublishOptions, RunOptions, SelectOptions, UpdateOptions

PAGE = Path(__file__).parent / "reference" / "commands.md"

Row = tuple[str, str]  # A flag and its meaning.

INTRODUCTION = """\
# Commands

<!-- Do not edit. `python docs/write_commands.py` writes this page from the flags' own help. -->

A flag that is shown with `...` can be repeated. Each flag of `serve` is also a variable: `--max-keys` is
`KVEXPORT_MAX_KEYS`. Results go to standard output, and progress, notes and errors to standard error.

| Exit status | Meaning |
|---|---|
| 0 | Done. |
| 1 | Failed, with one message. The live version is as it was. |
| 2 | Wrong usage. |
| 3 | The version is stored, but [a check or a hold](../guides/versions.md#checks) kept it from going live. |"""


def names_in(*groups: type) -> list[str]:
    return [field.name for group in groups for field in fields(group)]


CLEAN_UP = ["keep", "keep_full", "keep_for"]

# Several commands take each of these groups whole, so it is listed once.
GROUPS = {
    "Content flags": names_in(SelectOptions, ContentOptions),
    "Update flags": names_in(UpdateOptions),
    "Publishing flags": [name for name in names_in(PublishOptions) if name not in CLEAN_UP],
    "Clean-up flags": CLEAN_UP,
    "Worker flags": names_in(RunOptions),
    "Reading flags": names_in(ReadOptions),
}


def page() -> str:
    grouped = rows_of(main.commands["export"]) | rows_of(main.commands["prune"])  # prune's wording suits all.
    takers = defaultdict[Row, list[str]](list)
    for name, command in main.commands.items():
        for row in ungrouped_rows(command):
            takers[row].append(name)
    common = {row: names for row, names in takers.items() if len(names) > 2}
    sections = [
        INTRODUCTION,
        "## Common flags",
        listed((f"{flag} ({in_words(flag, names)})", meaning) for (flag, meaning), names in common.items()),
        *(section(name, command, common) for name, command in main.commands.items()),
        *(f"## {title}\n\n{listed(grouped[name] for name in names)}" for title, names in GROUPS.items()),
    ]
    return "\n\n".join(sections) + "\n"


def section(name: str, command: click.Command, common: Container[Row]) -> str:
    arguments = command.collect_usage_pieces(click.Context(command))[1:]  # The first is [OPTIONS].
    parts = [f"## {name}", f"`{' '.join(['kvexport', name, *arguments])}`", prose(command.help or "")]
    if own := [row for row in ungrouped_rows(command) if row not in common]:
        parts.append(listed(own))
    if links := [f"[{title.split()[0].lower()}](#{title.lower().replace(' ', '-')})" for title in groups_of(command)]:
        parts.append(f"Groups of flags: {', '.join(links)}.")
    return "\n\n".join(parts)


def in_words(flag: str, names: list[str]) -> str:
    others = [name for name, one in main.commands.items() if all(flag != own for own, _ in rows_of(one).values())]
    return f"all but {', '.join(others)}" if len(others) < len(names) else ", ".join(names)


def groups_of(command: click.Command) -> list[str]:
    return [title for title, names in GROUPS.items() if rows_of(command).keys() >= set(names)]


def ungrouped_rows(command: click.Command) -> list[Row]:
    grouped = {name for title in groups_of(command) for name in GROUPS[title]}
    return [row for name, row in rows_of(command).items() if name not in grouped]


def rows_of(command: click.Command) -> dict[str, Row]:
    return {str(option.name): flag_row(option) for option in command.params if isinstance(option, click.Option)}


def flag_row(option: click.Option) -> Row:
    meaning, _, default = (option.help or "").partition("[default: ")
    if option.show_default and option.default not in (None, ()) and not option.is_flag:
        default = str(option.default).removesuffix(".0")
    notes = ["Required."] * option.required + [f"Default: {default.removesuffix(']')}."] * bool(default)
    values = getattr(option.type, "choices", ["FILE" if isinstance(option.type, click.Path) else "N"])
    value = "" if option.is_flag else option.metavar or "|".join(values)
    flag = f"{option.opts[0]} {value}".strip()
    return f"`{flag}`" + "..." * option.multiple, prose(" ".join([meaning, *notes]))


def prose(text: str) -> str:
    return re.sub(r"--[a-z][a-z0-9-]*|\$[A-Z_]+", r"`\g<0>`", " ".join(text.split()))


def listed(rows: Iterable[Row]) -> str:
    return "\n".join(f"- {flag}: {meaning}" for flag, meaning in rows)


if __name__ == "__main__":
    PAGE.write_text(page())
