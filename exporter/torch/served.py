"""`attach`: a model whose tables stay in the store, and whose other weights follow the same version."""

from __future__ import annotations

import weakref
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any, get_args

import torch
from torch import nn

from kvexport.errors import NotFoundError, StoreError
from kvexport.server.client import Client
from kvexport.snapshots.queries import OnMissing
from kvexport.store import Store
from kvexport.torch.follower import Follower
from kvexport.torch.pinned import Loader, Pinned, Prefetch
from kvexport.torch.sources import source_of
from kvexport.torch.tables import Padding, TableOptions
from kvexport.torch.template import Template
from kvexport.torch.weights import by_table


def attach(
    model: nn.Module,
    store_or_client: Store | Client,
    name: str,
    version: int | str | None = "live",
    *,
    prefetch: Prefetch | None = None,
    load: Sequence[str] = (),
    missing: OnMissing | Mapping[str, OnMissing] | None = None,
    padding: Mapping[str, Padding] | None = None,
    prefix: str | None = None,
    device: torch.device | str = "cpu",
    interval: float = 0.5,
) -> Served:
    """Give what scores as `model` would in eval mode with the weights of a version. It follows a label as it moves.

    `prefetch` is called with a pass's arguments and gives the ids of each layer by its name, to be read in one lookup.
    `load` names tables to hold in memory. `prefix` is what the checkpoint put before the weights' names.
    `missing` is for all tables or by table, and `padding` says by table which raw id pads.
    """
    if not isinstance(store_or_client, Store | Client):
        raise TypeError(f"attach needs an open store or a Client, not {type(store_or_client).__name__}")
    choices = list(missing.values()) if isinstance(missing, Mapping) else [missing or "error"]
    if any(choice not in get_args(OnMissing) for choice in choices) or not interval > 0:
        raise ValueError(f"missing must be one of {', '.join(get_args(OnMissing))}, and interval must be above 0")
    template = Template(model, load, torch.device(device))
    weights, tables = template.weights, template.tables
    options = TableOptions(
        torch.device(device),
        dict.fromkeys(weights, missing) if isinstance(missing, str) else by_table(tables, "missing", missing or {}),
        by_table(tables, "padding", padding or {}),
    )
    if unpadded := [weight.name for weight in options.padding if weight.padding_row is None]:
        raise ValueError(f"padding names {unpadded[0]!r}, whose layer has no padding_idx")
    loader = Loader(template, options, prefetch, prefix)
    wanted = "live" if version is None else version
    follower = Follower[Pinned](lambda old: loader.load(source_of(store_or_client, name, wanted), old), interval)
    return Served(follower, options.missing_ids)


class Served(nn.Module):  # type: ignore[misc]
    """Threads can share it. Each pass takes rows and weights from one version."""

    def __init__(self, follower: Follower[Pinned], missing_ids: Counter[str]) -> None:
        super().__init__()
        self.training, self._follower, self._missing_ids = False, follower, missing_ids
        self._stop = weakref.finalize(self, follower.stop)

    def __enter__(self) -> Served:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @property
    def version(self) -> int:
        """The version that a pass would use now."""
        return self.pinned().version

    @property
    def error(self) -> Exception | None:
        """Why the last look for a new version failed, if it did."""
        return self._follower.error

    @property
    def missing_ids(self) -> Counter[str]:
        """How many of the ids that passes have asked for had no row, by the name of the table's weight."""
        return self._missing_ids.copy()

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        """A pass whose version is pruned under it starts over on the next one."""
        pinned = self.pinned()
        while True:
            try:
                return pinned(*args, **kwargs)
            except (StoreError, NotFoundError) as error:
                if isinstance(error, NotFoundError) and error.kind == "key":
                    raise
                with suppress(StoreError, NotFoundError, ValueError):
                    self.refresh()
                failed, pinned = pinned, self.pinned()
                if pinned is failed:
                    raise

    def pinned(self) -> Pinned:
        """Give the model at its present version, where it stays."""
        return self._follower.current()

    def refresh(self) -> int:
        """Look for a new version now, and give the number of the one in use. If it cannot be used, this raises why."""
        return self._follower.refresh().version

    def close(self) -> None:
        """Stop following. The store or client stays open."""
        self._stop()
