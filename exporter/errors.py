"""What can go wrong.

CheckpointError (ValueError)   the source, or what was handed to a DBWriter
  RefusedError                 it has several readings, or lacks what only its owner knows
  UnreachableError             the way to the source, which may itself be sound
OptionError (ValueError)       a flag or keyword with a value that it cannot have
RequestError (ValueError)      a lookup whose keys or options do not fit the table
NotFoundError (LookupError)    a model, version, table, tensor or key
StoreError                     the backend
  ConflictError                the model changed under a writer
  EntryError                   one table or tensor is gone, perhaps only pruned
    DamageError                it is not as it was written
"""

from typing import Literal

from kvexport.backends.errors import StoreError

__all__ = [
    "CheckpointError",
    "ConflictError",
    "DamageError",
    "EntryError",
    "NotFoundError",
    "OptionError",
    "RefusedError",
    "RequestError",
    "StoreError",
    "UnreachableError",
]

Missing = Literal["model", "version", "table", "tensor", "key"]


class CheckpointError(ValueError):
    """The source cannot be exported as it is. The message names the file, the cause and the fix."""


class RefusedError(CheckpointError):
    """The gate's refusals. Each of its `args` is one."""

    def __str__(self) -> str:
        return "\n".join(self.args)


class UnreachableError(CheckpointError):
    """The network or the source's server failed, or denied access. The same export may work later."""


class OptionError(ValueError):
    """Wrong usage, whatever the source and the store hold."""


class RequestError(ValueError):
    """The caller's own mistake in a lookup, which a server tells from a fault of its own."""


class NotFoundError(LookupError):
    """Something that was asked for by name does not exist; `kind` says what it was."""

    def __init__(self, message: str, kind: Missing) -> None:
        super().__init__(message, kind)
        self.kind = kind

    def __str__(self) -> str:
        return str(self.args[0])


class ConflictError(StoreError):
    """Another process changed the model in a way that makes this write unsafe. Nothing was published."""


class EntryError(StoreError):
    """One table or tensor cannot be read, while the others may be well; `table` has its name."""

    def __init__(self, message: str, table: str) -> None:
        super().__init__(message, table)
        self.table = table

    def __str__(self) -> str:
        return str(self.args[0])


class DamageError(EntryError):
    """What the store holds of a table or tensor is not what was written."""
