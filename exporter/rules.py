"""Options that take `[GLOB=]VALUE`, and so apply to some names only."""

from collections.abc import Collection, Mapping, Sequence
from fnmatch import fnmatchcase
from typing import Any, NamedTuple

from kvexport.errors import OptionError
from kvexport.wrappers import unwrapped

RuleSpec = str | float | Sequence[str] | Mapping[str, Any] | None


class Rule(NamedTuple):
    glob: str | None  # None for a bare value
    value: str


def parse_rules(spec: RuleSpec, flag: str, choices: Collection[str] = ()) -> list[Rule]:
    if isinstance(spec, Mapping):
        rules = [Rule(glob, _as_text(value)) for glob, value in spec.items()]
    else:
        splits = (text.rpartition("=") for text in as_list(spec))
        rules = [Rule(glob if equals else None, value) for glob, equals, value in splits]
    for rule in rules:
        if choices and rule.value not in choices:
            raise OptionError(f"{flag} takes [GLOB=]{'|'.join(choices)}, not {rule.value!r}")
    return rules


def rule_for(rules: Sequence[Rule], *names: str | None) -> Rule | None:
    """The rule for something known by `names`: an exact name, else the last glob, else the last bare value."""
    fitting = [rule for rule in rules if rule.glob is None or matches(rule.glob, *names)]
    return max(
        reversed(fitting),
        key=lambda rule: (rule.glob is not None, rule.glob is not None and rule.glob in names),
        default=None,
    )


def stated(spec: RuleSpec, flag: str, *names: str | None, choices: Collection[str] = ()) -> str | None:
    """The value that an option gives to something known by `names`."""
    rule = rule_for(parse_rules(spec, flag, choices), *names)
    return rule.value if rule else None


def matches(glob: str, *names: str | None) -> bool:
    """A name always matches itself, even when it holds `[` or `*`. A wrapper's words in it may be left out."""
    spellings = {spelling for name in names if name is not None for spelling in (name, unwrapped(name))}
    return any(name == glob or fnmatchcase(name, glob) for name in spellings)


def as_list(spec: RuleSpec) -> list[str]:
    if spec is None:
        return []
    return list(map(str, spec)) if isinstance(spec, Collection) and not isinstance(spec, str) else [str(spec)]


def _as_text(value: Any) -> str:
    """From Python, a value may be a number or a vector."""
    return ",".join(as_list(value))
