"""The commands, their flags and variables, and what --json prints."""

import json
import os
import re
from contextlib import redirect_stdout, suppress
from io import StringIO
from unittest.mock import patch

import click
import pytest

from kvexport.cli import main
from tests.releases.surface import sample
from tests.releases.surface.facts import REQUIRES, shape_of

TRIAL_VALUES = ("-1", "0", "0.5", "1", "100", "1000000", "text")
RUNS = (
    "inspect {source}",
    "export {source} --model m --dtype float16 --label first",
    "export {source} --model m --delta --dtype keep",
    "list",
    "list m",
    "lookup m user_embedding 1 9",
    "search m user_embedding --like 1",
    "verify m",
    "diff m",
    "copy m --to lmdb://{directory}/cli-copy",
    "restore m --out {directory}/cli.safetensors",
    "rollback m --hold",
    "export {source} --model m",
    "promote m 2",
    "unlabel m first",
    "export {source} --model m --allow-changes",
    "prune m --keep 2",
    "delete m --yes",
)


def collect(directory):
    yield from describe(main, "kvexport")
    source, variables = sample.checkpoint(directory), {"KVEXPORT_STORE": f"lmdb://{directory}/cli"}
    for run in RUNS:
        words = [word.format(source=source, directory=directory) for word in run.split()]
        with patch.dict(os.environ, variables), redirect_stdout(StringIO()) as out, pytest.raises(SystemExit) as ended:
            main([*words, "--json"])
        printed = shape_of(json.loads(out.getvalue())) if out.getvalue() else ()
        yield f"kvexport {run} --json", [f"exits with {ended.value.code}", *printed]
    yield "KVEXPORT_STORE", ["names the store"] if (directory / "cli").is_dir() else []


def describe(command, name):
    context = click.Context(command, **command.context_settings)
    parameters = command.get_params(context)
    arguments = [parameter for parameter in parameters if isinstance(parameter, click.Argument)]
    required = []
    for parameter in parameters:
        is_argument = parameter in arguments
        names = [f"argument {arguments.index(parameter) + 1}"] if is_argument else parameter.opts
        required += [REQUIRES + max(names, key=len)] if parameter.required else []
        for spelling in (*names, *parameter.secondary_opts):
            yield f"{name} {spelling}", list(_parameter(parameter))
    yield name, required
    for child in command.list_commands(context) if isinstance(command, click.Group) else ():
        yield from describe(command.get_command(context, child), f"{name} {child}")


def export_keywords():
    """Each flag of `export` is a keyword in Python."""
    flags = {flag for parameter in main.commands["export"].params for flag in parameter.opts if flag.startswith("--")}
    return [flag[2:].replace("-", "_") for flag in sorted(flags - {"--store", "--model", "--json"})]


def _parameter(parameter):
    about = parameter.to_info_dict()
    if about["envvar"]:
        yield f"reads {about['envvar']}"
    if about.get("is_flag"):
        yield f"is a switch that is {'on' if about['default'] else 'off'}"
        return
    if not about["required"]:
        yield f"defaults to {about['default']!r}"
    if about["multiple"] or about["nargs"] == -1:
        yield "repeats"
    # Flags that take GLOB=VALUE check their choices later, and show them as a|b.
    shown = re.search(r"[\w-]+(\|[\w-]+)+|^[a-z]+$", parameter.metavar or "")
    for choice in about["type"].get("choices") or (shown[0].split("|") if shown else ()):
        yield f"offers {choice}"
    for value in () if shown else TRIAL_VALUES:
        with suppress(click.BadParameter):
            parameter.type.convert(value, parameter, None)
            yield f"accepts {value}"
