"""A checkpoint's tensors side by side, for whatever judges one of them by the others and by the files beside them."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from kvexport.checkpoints.checkpoint import Checkpoint, Tensor
from kvexport.checkpoints.entries import refused
from kvexport.errors import CheckpointError, UnreachableError


class Siblings:
    """The checkpoint takes the changes when the `with` block ends."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self.checkpoint = checkpoint
        self.tensors = {e.name: e for e in checkpoint.entries if isinstance(e, Tensor) and not e.optimizer}
        self._saved = set(self.tensors)
        self._untied: set[str] = set()

    def __enter__(self) -> Siblings:
        return self

    def __exit__(self, *error: object) -> None:
        for name, tensor in self.tensors.items():
            if tensor.same_as and self._untied & {name, tensor.same_as}:
                self.change(name, same_as=None)
        others = [entry for entry in self.checkpoint.entries if entry.name not in self._saved]
        self.checkpoint.entries = [*self.tensors.values(), *others]

    def change(self, name: str, **fields: Any) -> None:
        self.tensors[name] = replace(self.tensors[name], **fields)

    def rebuild(self, tensor: Tensor, *parts: Tensor) -> None:
        """Puts the model's own table in place of what was saved under its name, and of the parts that it is made of."""
        for part in parts:
            del self.tensors[part.name]
        self.tensors[tensor.name] = tensor
        self._untied |= {tensor.name, *(part.name for part in parts)}

    def refuse(self, name: str, why: str) -> None:
        if not self.tensors[name].refusal:
            self.rebuild(refused(self.checkpoint, self.tensors[name], f"cannot be exported: {why}"))

    @contextmanager
    def refusing(self, name: str) -> Iterator[None]:
        """A tensor's fault fails only an export that takes the tensor."""
        try:
            yield
        except UnreachableError:
            raise
        except CheckpointError as error:
            self.refuse(name, str(error))
