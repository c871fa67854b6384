"""Options that take `[GLOB=]VALUE`, and so apply to some names only."""

from collections.abc import Collection, Mapping, Sequence
from fnmatch import fnmatchcase
from typing import NamedTuple

RuleSpec = str | Sequence[str] | Mapping[str, str] | None


class Rule(NamedTuple):
    glob: str | None  # None for a bare value
    value: str


def parse_rules(spec: RuleSpec, flag: str, choices: Collection[str] = ()) -> list[Rule]:
    if isinstance(spec, Mapping):
        rules = [Rule(glob, str(value)) for glob, value in spec.items()]
    else:
        splits = (text.rpartition("=") for text in as_list(spec))
        rules = [Rule(glob if equals else None, value) for glob, equals, value in splits]
    for rule in rules:
        if choices and rule.value not in choices:
            raise ValueError(f"{flag} takes [GLOB=]{'|'.join(choices)}, not {rule.value!r}")
    return rules


def rule_for(rules: Sequence[Rule], *names: str | None) -> Rule | None:
    """The rule for something known by `names`: an exact name, else the last glob, else the last bare value."""
    fitting = [rule for rule in rules if rule.glob is None or matches(rule.glob, *names)]
    return max(
        reversed(fitting),
        key=lambda rule: (rule.glob is not None, rule.glob is not None and rule.glob in names),
        default=None,
    )


def matches(glob: str, *names: str | None) -> bool:
    """A name always matches itself, even when it holds `[` or `*`."""
    return any(name == glob or fnmatchcase(name, glob) for name in names if name is not None)


def as_list(spec: str | Sequence[str] | None) -> list[str]:
    return [spec] if isinstance(spec, str) else list(spec or ())
