"""Options that say of one table what its files do not."""

from collections.abc import Sequence

from kvexport.readers.options import ReadOptions
from kvexport.rules import RuleSpec, parse_rules, rule_for


def stated(spec: RuleSpec, flag: str, table: str, choices: Sequence[str] = ()) -> str | None:
    rule = rule_for(parse_rules(spec, flag, choices), table)
    return rule.value if rule else None


def stated_dim(options: ReadOptions, table: str) -> int | None:
    dim = stated(options.dim, "--dim", table)
    if dim is not None and not (dim.isdecimal() and int(dim)):
        raise ValueError(f"--dim takes [GLOB=]N, a positive number, not {dim!r}")
    return int(dim) if dim else None
