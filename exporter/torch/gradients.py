"""Which rows of a table training has touched."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from torch import nn
from torch.optim.optimizer import register_optimizer_step_pre_hook

from kvexport.dtypes import Array
from kvexport.torch.weights import Weight


class TouchedRows:
    """A row is touched if it had a gradient, or was rescaled by `max_norm`."""

    def __init__(self, weight: Weight) -> None:
        self._table = table = weight.tensor
        self._noted: list[torch.Tensor] = []
        # The optimizer may see more than the last backward pass gave: earlier ones' rows, or those of other ranks.
        self._hooks = [register_optimizer_step_pre_hook(lambda *_: self._note(table.grad))]
        if table.requires_grad:
            self._hooks.append(table.register_hook(self._note))
        for layer in weight.layers:
            if layer.max_norm is not None:
                self._hooks.append(layer.register_forward_pre_hook(self._note_input, with_kwargs=True))

    def take(self) -> Array:
        """Give those since the last call, in order."""
        noted, self._noted = self._noted, []
        numbers = np.unique(np.concatenate([np.arange(0), *(some.numpy(force=True) for some in noted)]))
        within: Array = numbers[(numbers >= 0) & (numbers < len(self._table))]
        return within

    def close(self) -> None:
        for hook in self._hooks:
            hook.remove()

    def _note(self, gradient: torch.Tensor | None) -> None:
        if gradient is not None:
            is_sparse = gradient.is_sparse
            self._noted.append(gradient.coalesce().indices()[0] if is_sparse else gradient.any(1).nonzero()[:, 0])

    def _note_input(self, _: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        ids = args[0] if args else kwargs["input"]
        self._noted.append((ids.values() if ids.is_nested else ids).flatten().clone())
