"""What a reader or a check doubts. It only reports: `writer/gate.py` acts on it.

refusal   The input has two readings, or lacks what only its owner knows. Nothing is stored.
hold      The version is well formed, but may break or mislead callers. It is stored, and is not live.
note      No lookup can give a wrong answer because of it. It is printed.
"""

import shlex
from typing import Literal, NamedTuple


class Finding(NamedTuple):
    kind: Literal["refusal", "hold", "note"]
    text: str  # The cause, and the way to put it right or to allow it.
    entry: str | None = None  # An export that leaves this entry out is not affected.
    unless_keyed: bool = False  # It is settled once --keys or --by-row says how the entry is looked up.


def refusal(text: str, entry: str | None = None, *, unless_keyed: bool = False) -> Finding:
    return Finding("refusal", text, entry, unless_keyed)


def hold(text: str, entry: str | None = None, *, unless_keyed: bool = False) -> Finding:
    return Finding("hold", text, entry, unless_keyed)


def note(text: str, entry: str | None = None, *, unless_keyed: bool = False) -> Finding:
    return Finding("note", text, entry, unless_keyed)


def to_paste(*words: object) -> str:
    """Flags or a command for a message. Names come from checkpoints, so a shell must take them as text."""
    return shlex.join(map(str, words))
