"""A program written against a release keeps working: its surface may grow, but nothing in it goes or changes."""

import json
import subprocess
import sys
from collections import namedtuple
from pathlib import Path
from types import SimpleNamespace

import click
import pytest

from tests.releases.surface.cli import describe
from tests.releases.surface.facts import breaks, shape_of
from tests.releases.surface.python import signature

PINNED = Path(__file__).parent / "pinned"
# Each of these has its upgrade step in CHANGELOG.md.
BROKEN_ON_PURPOSE = {f"kvexport {command} --layout: no longer offers rows" for command in ("copy", "export", "watch")}
COLLECT = ("-m", "tests.releases.surface")


def pinned(version):
    return json.loads((PINNED / f"{version}.json").read_text())


@pytest.fixture(scope="module")
def current():
    return json.loads(subprocess.check_output([sys.executable, *COLLECT], cwd=Path(__file__).parents[2]))


@pytest.mark.parametrize("version", sorted(path.stem for path in PINNED.glob("*.json")))
def test_nothing_released_has_gone_or_changed(version, current):
    found = [broken for broken in breaks(pinned(version), current) if broken not in BROKEN_ON_PURPOSE]
    assert not found, "\n".join(found)


def test_losing_any_one_subject_or_fact_is_noticed():
    first = pinned("0.1.0")
    for subject, facts in first.items():
        assert breaks({subject: facts}, {}) == [f"{subject}: gone"]
        for fact in (fact for fact in facts if not fact.startswith("requires")):
            assert breaks({subject: facts}, {subject: set(facts) - {fact}}) == [f"{subject}: no longer {fact}"]


def command(*parameters):
    return dict(describe(click.Command("c", params=list(parameters)), "c"))


def flag(name="--mode", choices=("a", "b"), default="a", envvar="MODE"):
    return click.Option([name], type=click.Choice(choices), default=default, envvar=envvar)


def function(body):
    return {"f": list(signature(body))}


def result(value):
    return {"f()": list(shape_of(value))}


Pair, Triple = namedtuple("Pair", "a b"), namedtuple("Triple", "a b c")
FLAG, FUNCTION, REPLY = command(flag()), function(lambda a, b=1: None), result({"a": [{"b": 1}]})
BREAKING = {
    "a flag goes": (FLAG, command()),
    "a flag is renamed": (FLAG, command(flag("--kind"))),
    "a choice goes": (FLAG, command(flag(choices=["a"]))),
    "a flag's default changes": (FLAG, command(flag(default="b"))),
    "a variable is renamed": (FLAG, command(flag(envvar="KIND"))),
    "a required flag comes": (FLAG, command(flag(), click.Option(["--new"], required=True))),
    "a range narrows": [command(click.Option(["--n"], type=click.IntRange(least))) for least in (0, 1)],
    "a parameter is renamed": (FUNCTION, function(lambda a, c=1: None)),
    "a parameter moves": (FUNCTION, function(lambda a, c=0, b=1: None)),
    "a parameter becomes a keyword": (FUNCTION, function(lambda a, *, b=1: None)),
    "a parameter's default changes": (FUNCTION, function(lambda a, b=2: None)),
    "a required parameter comes": (FUNCTION, function(lambda a, b=1, *, c: None)),
    "a field goes": (REPLY, result({"a": [{}]})),
    "a field changes its kind": (REPLY, result({"a": [{"b": "1"}]})),
    "an attribute is renamed": (result(SimpleNamespace(a=None)), result(SimpleNamespace(b=None))),
    "a tuple grows": (result(Pair(1, 2)), result(Triple(1, 2, 3))),
}
HARMLESS = {
    "a flag comes": (FLAG, command(flag(), flag("--new"))),
    "a choice comes": (FLAG, command(flag(choices=["a", "b", "c"]))),
    "a command comes": (FLAG, FLAG | {"new": ["requires argument 1"]}),
    "an optional parameter comes": (FUNCTION, function(lambda a, b=1, c=2: None)),
    "a parameter becomes optional": (FUNCTION, function(lambda a=0, b=1: None)),
    "a field comes": (REPLY, result({"a": [{"b": 2, "c": 3}], "d": 4})),
}


@pytest.mark.parametrize("change", BREAKING)
def test_a_breaking_change_fails(change):
    assert breaks(*BREAKING[change])


@pytest.mark.parametrize("change", HARMLESS)
def test_an_addition_passes(change):
    assert not breaks(*HARMLESS[change])
