"""The command that starts the HTTP service."""

import os
from dataclasses import fields
from typing import Any

import click

from kvexport.cli.common import Function, store_option
from kvexport.options import flag
from kvexport.server.settings import Settings


def _settings(function: Function) -> Function:
    for field in reversed([field for field in fields(Settings) if field.metadata]):
        function = click.option(
            flag(field.name),
            default=field.default,
            is_flag=field.default is False,
            multiple=field.default == (),
            envvar=f"KVEXPORT_{field.name.upper()}",
            show_default=True,
            show_envvar=True,
            **field.metadata,
        )(function)
    return function


@click.command()
@store_option
@_settings
def serve(**settings: Any) -> None:
    """Serve lookups over HTTP, and optionally gRPC."""
    from kvexport.server.launch import launch

    for name in ("api_keys", "api_keys_file"):
        if settings[name] is None:  # click takes an empty variable for one that is not set.
            settings[name] = os.environ.get(f"KVEXPORT_{name.upper()}")
    launch(Settings(**settings))
