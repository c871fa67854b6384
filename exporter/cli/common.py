"""What all commands share: options, and how they fail."""

from __future__ import annotations

import logging
from collections.abc import Callable
from dataclasses import fields
from typing import Any, TypeVar

import click

from kvexport.cli.output import printable
from kvexport.errors import NotFoundError, OptionError, RefusedError, StoreError
from kvexport.options import flag

HELD_BACK = 3  # The exit status when a version is stored, but kept from going live.

Function = TypeVar("Function", bound=Callable[..., Any])


class Commands(click.Group):
    """Turns the errors that users can cause into one message, without a traceback."""

    def invoke(self, ctx: click.Context) -> Any:
        logging.lastResort = _Warnings(logging.WARNING)  # Unless a command sets up logging of its own.
        try:
            return super().invoke(ctx)
        except BrokenPipeError:
            raise
        except OptionError as error:
            raise click.UsageError(printable(str(error))) from error
        except RefusedError as error:
            raise click.ClickException("\n".join(map(printable, error.args))) from error
        except (ValueError, NotFoundError, StoreError, OSError) as error:
            raise click.ClickException(printable(str(error))) from error


class _Warnings(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        click.echo(f"Warning: {printable(record.getMessage())}", err=True)


def store_option(function: Function) -> Function:
    help = "lmdb://DIR, rocksdb://DIR or redis://HOST. [default: $KVEXPORT_STORE, else LMDB in ./kvexport-data]"
    return click.option("--store", metavar="URL", help=help)(function)


def reporting(function: Function) -> Function:
    """--store and --json."""
    return store_option(click.option("--json", "as_json", is_flag=True, help="Print the result as JSON.")(function))


def version_option(function: Function) -> Function:
    return click.option("--version", default="live", metavar="V", help="A number or a label. [default: live]")(function)


def flags_of(*groups: type) -> Callable[[Function], Function]:
    """A flag for each field of these option classes."""

    def decorate(function: Function) -> Function:
        for field in reversed([field for group in groups for field in fields(group)]):
            settings = dict(field.metadata)
            if settings["type"] is bool:
                settings = {"is_flag": True, "help": settings["help"]}
            function = click.option(flag(field.name), field.name, **settings)(function)
        return function

    return decorate


def given(options: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in options.items() if value is not None and value is not False and value != ()}
