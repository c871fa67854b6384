"""--rename: a checkpoint as if its trainer had chosen other names."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from kvexport.checkpoints.checkpoint import Checkpoint, SavedEntry, Tensor
from kvexport.errors import CheckpointError, OptionError
from kvexport.findings import to_paste
from kvexport.rules import Rule, RuleSpec, matches, parse_rules
from kvexport.wrappers import unwrapped
from kvexport.writer.forms import looks_like_embedding


def renamed(checkpoint: Checkpoint, spec: RuleSpec, where: str, *, strict: bool) -> Checkpoint:
    """Unless it is `strict`, a rule may match nothing, as when it names ids that were not read."""
    rules = parse_rules(spec, "--rename")
    if not rules:
        return checkpoint
    known = {saved.name: None for saved in checkpoint.key_maps}  # A key map hides a short name that is the same.
    short_names = {e.name: None if e.short_name in known else e.short_name for e in checkpoint.entries}
    new: dict[str, str] = {}
    for rule in rules:
        new |= (names := _names(rule, known | short_names))
        if strict and not names:
            flag = to_paste("--rename", f"{rule.glob}={rule.value}")
            raise CheckpointError(f"{flag} matches nothing in {where}; `kvexport inspect` lists the names")
    uses = Counter(new.get(old, old) for old in known | short_names)
    if clash := next((name for name in new.values() if uses[name] > 1), None):
        raise CheckpointError(f"{where}: --rename would give {uses[clash]} things the name {clash!r}; narrow it")

    def entries(saved: Sequence[SavedEntry]) -> list[SavedEntry]:
        return [_entry(entry, new) for entry in saved]

    return replace(
        checkpoint,
        entries=entries(checkpoint.entries),
        increment=checkpoint.increment and replace(checkpoint.increment, changes=entries(checkpoint.increment.changes)),
        key_maps=[
            replace(saved, name=new.get(saved.name, saved.name), matrix=new.get(saved.matrix, saved.matrix))
            for saved in checkpoint.key_maps
        ],
        findings=[one._replace(entry=new.get(one.entry or "", one.entry)) for one in checkpoint.findings],
    )


def _names(rule: Rule, short_names: dict[str, str | None]) -> dict[str, str]:
    """With a `*` at the end of both sides, only the start of each name changes."""
    old, new = rule
    if not (old and new):
        raise OptionError(f"--rename takes OLD=NEW, not {new!r}")
    if old.endswith("*") and new.endswith("*"):
        spellings = ((name, spelling) for name in short_names for spelling in (unwrapped(name), name))
        names = {name: new[:-1] + text[len(old) - 1 :] for name, text in spellings if text.startswith(old[:-1])}
    elif "*" in new:
        raise OptionError(f"--rename takes a * in the new name only at the end of both names, not in {new!r}")
    else:
        names = {name: new for name, short in short_names.items() if matches(old, name, short)}
    return {old: names[old]} if old in names else names


def _entry(entry: SavedEntry, new: dict[str, str]) -> SavedEntry:
    if isinstance(entry, Tensor) and entry.same_as in new:
        entry = replace(entry, same_as=new[entry.same_as])
    if isinstance(entry, Tensor) and entry.name in new and entry.embedding is None and len(entry.shape) == 2:
        was_table = looks_like_embedding(entry.shape, entry.dtype, entry.name, entry.short_name)
        entry = replace(entry, embedding=was_table or None)
    if entry.name in new:  # Its old short name would be as unsteady as its old name.
        return replace(entry, name=new[entry.name], short_name=None)
    return replace(entry, short_name=None) if entry.short_name in new else entry
