"""A checkpoint's tensors side by side, for whatever judges one of them by the others and by the files beside them."""

from __future__ import annotations

import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from kvexport.checkpoints.checkpoint import Checkpoint, Tensor
from kvexport.checkpoints.entries import refused
from kvexport.errors import CheckpointError, UnreachableError
from kvexport.findings import to_paste
from kvexport.rules import RuleSpec, as_list, matches

MAX_CONFIG_BYTES = 16 << 20


class Siblings:
    """The checkpoint takes the changes when the `with` block ends."""

    def __init__(self, checkpoint: Checkpoint, as_saved: RuleSpec = None) -> None:
        self.checkpoint, self.file, spared = checkpoint, checkpoint.files[0], as_list(as_saved)
        self.tensors = {
            entry.name: entry
            for entry in checkpoint.entries
            if isinstance(entry, Tensor) and not entry.optimizer
            if not any(matches(glob, entry.name, entry.short_name) for glob in spared)
        }
        self._saved = set(self.tensors)
        self._rebuilt: set[str] = set()

    def __enter__(self) -> Siblings:
        return self

    def __exit__(self, *error: object) -> None:
        others = (entry for entry in self.checkpoint.entries if entry.name not in self._saved)
        self.checkpoint.entries = [
            replace(entry, same_as=None)
            if isinstance(entry, Tensor) and self._rebuilt & {entry.name, entry.same_as}
            else entry
            for entry in (*self.tensors.values(), *others)
        ]
        if self._rebuilt:
            self.checkpoint.increment = None  # Its changes are to what was saved.

    def has(self, *names: str) -> bool:
        """Whether the checkpoint has any of them, even as an entry that is not judged."""
        return any(entry.name in names for entry in self.checkpoint.entries)

    def config(self, name: str) -> dict[str, Any]:
        """The JSON object in a file beside the tensors; empty if there is none."""
        file = self.file.parent / name
        if not file.is_file():
            return {}
        self.checkpoint.files = list(dict.fromkeys([*self.checkpoint.files, file]))
        try:
            return dict(json.loads(file.read_all(MAX_CONFIG_BYTES)))
        except (json.JSONDecodeError, UnicodeDecodeError, TypeError) as error:
            raise CheckpointError(f"{file} is not a JSON object ({error}); copy or save it again") from error

    def change(self, name: str, **fields: Any) -> None:
        self.tensors[name] = replace(self.tensors[name], **fields)

    def rebuild(self, tensor: Tensor, *parts: Tensor) -> None:
        """Puts the model's own table in place of what was saved under its name, and of the parts that it is made of."""
        for part in parts:
            del self.tensors[part.name]
        self.tensors[tensor.name] = tensor
        self._rebuilt |= {tensor.name, *(part.name for part in parts)}

    def refuse(self, name: str, why: str) -> None:
        if not self.tensors[name].refusal:
            self.rebuild(refused(self.checkpoint, self.tensors[name], f"cannot be exported: {why}"))

    def doubt(self, name: str, why: str) -> None:
        """Refuses a tensor that only its owner can know to be the model's own."""
        self.refuse(name, f"{why}. If it is right as it is, pass {to_paste('--as-saved', name)}")

    @contextmanager
    def refusing(self, name: str) -> Iterator[None]:
        """A tensor's fault fails only an export that takes the tensor."""
        try:
            yield
        except UnreachableError:
            raise
        except CheckpointError as error:
            self.refuse(name, str(error))
