"""What users can tell an export. Each field is a keyword in Python and a flag of the command line."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, fields, replace
from numbers import Real
from typing import TYPE_CHECKING, Any

from kvexport.checkpoints.options import ReadOptions, option, per_table
from kvexport.errors import OptionError
from kvexport.names import check_label
from kvexport.rules import RuleSpec, as_list, parse_rules

if TYPE_CHECKING:
    from kvexport.format.retention import Retention

DTYPES = ("float16", "bfloat16", "int8", "int4", "keep")
CHOICES = {"on_duplicate": ("error", "first", "last"), "engine": ("local", "ray"), "layout": ("packed",)}
_EXPECTED = {
    bool: "True or False",
    int: "a whole number",
    float: "a number",
    str: "a string",
    list: "a string or a list",
}


def switch(help: str) -> Any:
    return option(help, "", bool)


def globs(help: str) -> Any:
    return option(help, "GLOB", repeat=True)


@dataclass(frozen=True)
class SelectOptions:
    include: RuleSpec = globs("Export only what matches.")
    exclude: RuleSpec = globs("Leave out what matches.")
    with_optimizer: bool | None = switch("Export optimizer state too.")
    rename: RuleSpec = option("Store a table or tensor under another name.", "OLD=NEW", repeat=True)


@dataclass(frozen=True)
class ContentOptions:
    table: RuleSpec = globs("Store matching matrices as embedding tables.")
    no_table: RuleSpec = globs("Store matching matrices as plain tensors.")
    dtype: RuleSpec = per_table("Store smaller. Without a glob: embedding tables only.", "|".join(DTYPES))
    default_vector: RuleSpec = per_table("What a missing key gives on request: one number, or one each.", "X[,X...]")
    on_duplicate: str | None = option("When a key has two different rows. [default: error]", "error|first|last")


@dataclass(frozen=True)
class PublishOptions:
    layout: str | None = option("In a delta, also write anew the rows that are stored without checksums.", "packed")
    stage: bool | None = switch("Store the version, but do not make it live.")
    label: str | None = option("Also point this label at the version.", "NAME")
    allow_changes: bool | None = switch("Go live although a table is gone, or its keys, width or type have changed.")
    allow_nan: bool | None = switch("Go live even with NaN or infinity.")
    max_row_drop: float | None = option(
        "Stay staged if a table loses more than this share of its rows. [default: 0.5]", "0..1", float
    )
    max_drift: float | None = option(
        "Stay staged if a table's rows move more than this share of their norm.", "X", float
    )
    keep: int | None = option("Afterwards, prune all but the newest N versions.", "N", int)
    keep_full: int | None = option("Afterwards, prune all but the newest N full versions.", "N", int)
    keep_for: str | float | None = option("Afterwards, prune versions older than this, such as 30m, 6h or 7d.", "TIME")
    max_mb_per_s: float | None = option("Write to the store no faster than this.", "X", float)

    def __post_init__(self) -> None:
        values = vars(self)
        if isinstance(self.keep_for, Real):
            values["keep_for"] = str(self.keep_for)  # Seconds.
        for field in fields(self):
            kind = list if field.metadata["multiple"] else field.metadata["type"]
            values[field.name] = checked(field.name, values[field.name], kind)
        if self.label is not None:
            check_label(self.label)
        self.retention()
        check_run(values.get("run"))
        parse_rules(values.get("dtype"), "--dtype", DTYPES)
        for name, choices in CHOICES.items():
            if values.get(name) not in (None, *choices):
                raise OptionError(f"{flag(name)} takes {'|'.join(choices)}, not {values[name]!r}")
        for name in ("keep", "max_mb_per_s", "workers"):
            if values.get(name) is not None and not values[name] > 0:
                raise OptionError(f"{flag(name)} must be above 0, not {values[name]}")
        require_local(str(values.get("scratch_dir")), "--scratch-dir")
        if not 0 <= (self.max_row_drop or 0) <= 1:
            raise OptionError(f"--max-row-drop is a share from 0 to 1 (0.05 for 5%), not {self.max_row_drop}")
        if not (self.max_drift or 0) >= 0:
            raise OptionError(f"--max-drift cannot be {self.max_drift}")
        if self.stage and self.label == "live":
            raise OptionError("--stage keeps a version from going live, so it cannot go with --label live")

    def retention(self) -> Retention:
        from kvexport.format.retention import Retention  # It loads NumPy, which --help does without.

        return Retention.of(self.keep, self.keep_full, self.keep_for)


@dataclass(frozen=True)
class RunOptions:
    workers: int | None = option("Processes to use. [default: 2 for large exports]", "N", int)
    engine: str | None = option("Where the work runs. [default: local]", "local|ray")
    scratch_dir: str | None = option("Where rows wait to be sorted. With Ray, all nodes must share it.", "DIR")


@dataclass(frozen=True)
class WriteOptions(RunOptions, PublishOptions, ContentOptions):
    """Those of a DBWriter."""


@dataclass(frozen=True)
class UpdateOptions:
    delta: bool | None = switch("Write only what differs from the live version.")
    resume: bool | None = switch("Continue a killed export of the same source.")
    run: str | None = option("The training run that this is from, by which streams tell their own exports.", "NAME")
    step: int | None = option("The training step that this is from. [default: the checkpoint's]", "N", int)


@dataclass(frozen=True)
class ExportOptions(ReadOptions, UpdateOptions, WriteOptions, SelectOptions):
    def __post_init__(self) -> None:
        ReadOptions.__post_init__(self)
        WriteOptions.__post_init__(self)

    def inheriting(self, recorded: Mapping[str, Any]) -> ExportOptions:
        """With the content options that were not given taken from an earlier export."""
        known = {field.name for field in fields(self)} - {"format"}
        return replace(self, **{k: v for k, v in recorded.items() if k in known and getattr(self, k) is None})


def deciding_content(options: WriteOptions) -> dict[str, Any]:
    """The given options that decide what is stored, as plain values that a manifest can hold."""
    names = (field.name for group in (SelectOptions, ContentOptions, ReadOptions) for field in fields(group))
    given = {name: getattr(options, name, None) for name in names}
    plain = {name: _plain(value) for name, value in given.items() if value is not None and value is not False}
    if isinstance(options, ReadOptions) and (rules := options.key_rules()):
        # Both a glob and a source may hold `=`, so they stay apart. Of two rules for one glob, the last counts.
        plain["keys"] = {glob: source for n, (glob, source) in enumerate(rules) if glob not in dict(rules[n + 1 :])}
    elif "keys" in plain:
        del plain["keys"]
    return plain


def added_to(recorded: Mapping[str, Any], given: Mapping[str, Any]) -> dict[str, Any]:
    """The options of a version after a delta: those for some names only join the base's, and others replace them."""
    merged = {**recorded, **given}
    for name in recorded.keys() & given.keys() & {"dtype", "default_vector", "table", "no_table"}:
        if recorded[name] != given[name]:
            merged[name] = [
                *(rule for rule in as_list(recorded[name]) if rule not in as_list(given[name])),
                *as_list(given[name]),
            ]
    return merged


def checked(name: str, value: Any, kind: type) -> Any:
    """Gives a keyword's value as the plain type that it stands for. Python would take the text "false" as true."""
    if value is None or (kind is list and not isinstance(value, bool)):
        return value
    if kind is str and isinstance(value, str | os.PathLike):
        return os.fspath(value)
    if kind is bool and value in (False, True):
        return bool(value)
    number = isinstance(value, Real) and not isinstance(value, bool)
    if number and (kind is float or (kind is int and value % 1 == 0)):
        return kind(value)
    raise OptionError(f"{name} takes {_EXPECTED[kind]}, not {value!r:.80}")


def check_run(run: str | None) -> str | None:
    if checked("run", run, str) is not None and not (0 < len(str(run)) <= 128 and str(run).isprintable()):
        raise OptionError(f"--run takes a name of 1 to 128 printable characters, not {run!r:.80}")
    return run


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def require_local(path: str, flag: str) -> None:
    """Taken for a path, a URL makes a directory named like its scheme. pathlib turns its "//" into "/"."""
    if found := re.match(r"([a-zA-Z][\w+.:-]+):(//?)", path):
        takes = "a directory on this machine or a mount" if found[2] == "//" else "no URL with one slash or in a Path"
        raise OptionError(f"{flag} takes {takes}, but starts with {found[0]!r}; for a local path, put ./ before it")


def _plain(value: Any) -> Any:
    if isinstance(value, Mapping):
        return [f"{glob}={choice}" for glob, choice in parse_rules(value, "")]
    return value if isinstance(value, str | int | float) else as_list(value)
