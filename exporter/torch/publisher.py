"""`Publisher`: hands a stream what training changes."""

from __future__ import annotations

import weakref
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from functools import partial
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import nn

from kvexport.errors import NotFoundError
from kvexport.snapshots.snapshot import Snapshot
from kvexport.torch.arrays import as_array, is_stored_as
from kvexport.torch.changes import TableChanges
from kvexport.torch.entries import listed, locate, takes_ids
from kvexport.torch.owners import Change, IdsOfRows, ManagedIds, Owners, TrainersIds
from kvexport.torch.weights import Weight, by_table, weights_of

if TYPE_CHECKING:
    from kvexport.streams.stream import Stream

_SHARDING_PACKAGES = ("torch.distributed.fsdp", "torchrec.distributed")


class Publisher:
    """Call `step` after each step of the optimizer.

    `ids` has, by table, a function from row numbers to their ids now, with None for a free row. A model that differs
    from the store is refused, unless `resync` is to make the store equal to it; `resync_every` repeats that. Dense
    weights go at every `dense_every`th call. `prefix` is what the checkpoint put before the weights' names.
    """

    def __init__(
        self,
        model: nn.Module,
        stream: Stream,
        *,
        ids: Mapping[str, IdsOfRows] | None = None,
        resync: bool = False,
        resync_every: int | None = None,
        dense_every: int = 1,
        prefix: str | None = None,
    ) -> None:
        if dense_every < 1 or (resync_every is not None and resync_every < 1):
            raise ValueError("dense_every and resync_every must be 1 or more")
        if not all(map(callable, (ids or {}).values())):
            raise TypeError("ids needs a function for each table, which gives the ids of an array of row numbers")
        weights = _whole_weights(model)
        stream.flush()  # What it still holds would land over the version that the model is compared with.
        snapshot = stream.snapshot
        if not snapshot.version:
            raise NotFoundError(f"{snapshot.model!r} has no live version; export the model, and then stream", "version")
        self._model, self._stream, self._dense_every, self._resync_every = model, stream, dense_every, resync_every
        entries = locate(weights, snapshot, prefix, tables_grow=True)
        tables = [weight for weight, infos in entries.items() if weight.is_table or takes_ids(infos[0])]
        self._dense = {weight.name: infos for weight, infos in entries.items() if weight not in tables}
        self._sent: dict[str, torch.Tensor] = {}
        self._unsent: list[Change] = []
        self._steps = 0
        self._unfinished_step: int | None = None  # The last step, if some of it may not have gone.
        self._tables: dict[str, TableChanges] = {}
        self._unhook = weakref.finalize(self, _close, self._tables.values())
        try:
            given = by_table(tables, "ids", ids or {})
            for weight in tables:
                own = ManagedIds if weight.zero_collision else Owners
                owners = partial(TrainersIds, ids_of_rows=given[weight]) if weight in given else own
                self._tables[weight.name] = TableChanges(weight, owners(stream, weight, entries[weight]))
            _join_sharers([table.owners for table in self._tables.values()], snapshot)
            self._begin(snapshot, resync)
        except BaseException:
            self._unhook()
            raise

    def __enter__(self) -> Publisher:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if kind is None:
            self.close()
        self._unhook()

    def step(self, step: int, *, dense: bool = False, resync: bool = False) -> None:
        """All that one call hands over lands in one version. With `dense` or `resync`, that is due now.

        If the stream raises an error, the next call hands this one's changes over again.
        """
        if not self._unhook.alive:
            raise ValueError("this Publisher is closed or has failed; make a new one with resync=True")
        self._steps, self._unfinished_step = self._steps + 1, int(step)
        dense = dense or self._steps % self._dense_every == 0
        if resync or (self._resync_every and self._steps % self._resync_every == 0):
            self._stream.flush()
            self._unsent = []
            self._hand_over(self._differences(self._stream.snapshot), int(step), dense=True)
        else:
            self._hand_over(self._changes(dense=dense, whole=False), int(step), dense=dense)

    def close(self) -> None:
        """Hand over all that the last step left. The stream stays open."""
        if self._unhook.alive and self._unfinished_step is not None:
            self._hand_over(self._changes(dense=True, whole=True), self._unfinished_step, dense=True)
        self._unhook()

    def _begin(self, snapshot: Snapshot, resync: bool) -> None:
        if resync:
            owners = (table.owners for table in self._tables.values())
            fixed = {name for one in owners if one.has_fixed_ids for name in one.names}
            in_doubt = fixed & self._stream.matrices_with_changed_ids()
            with self._stream.restart():
                for change in self._differences(self._stream.snapshot):
                    if change.args[0] in in_doubt:
                        raise ValueError(
                            f"a stream has changed the ids of {change.args[0]!r} since its export, so there is no "
                            "telling whose this model's rows are; give the trainer's as ids="
                        )
                    change()
        elif first := next(self._differences(snapshot), None):
            raise ValueError(
                f"{first.args[0]!r} is not as in version {snapshot.version} of {snapshot.model!r}, so streaming would "
                "mix two models. If the store should become this one, as after a restart, pass resync=True"
            )

    def _hand_over(self, changes: Iterable[Change], step: int, *, dense: bool) -> None:
        try:
            self._unsent += changes
        except BaseException:
            self._unhook()  # Some changes are lost, so later steps would leave rows behind.
            raise
        with self._stream.together():
            for change in self._unsent:
                change(step=step)
        self._unsent = []
        if dense and all(table.is_all_seen for table in self._tables.values()):
            self._unfinished_step = None

    def _differences(self, snapshot: Snapshot) -> Iterator[Change]:
        weights = self._weights()
        for name, (info, *_) in self._dense.items():
            ours, stored = as_array(weights[name].tensor, info.dtype), snapshot.tensor(info.name)
            self._sent[name] = weights[name].tensor.detach().clone()
            if ours.shape != stored.shape or not is_stored_as(*np.atleast_1d(ours, stored), info).all():
                yield from self._add(name)
        for name, table in self._tables.items():
            yield from table.against(snapshot, weights[name])
        for table in self._tables.values():
            yield from table.lost()

    def _changes(self, *, dense: bool, whole: bool) -> Iterator[Change]:
        weights = self._weights()
        for name, table in self._tables.items():
            yield from table.since_last(weights[name], whole=whole, chase_strays=dense and not self._resync_every)
        for table in self._tables.values():
            yield from table.lost()
        for name in self._dense if dense else ():
            if not (values := weights[name].tensor.detach()).equal(self._sent[name]):
                self._sent[name] = values.clone()
                yield from self._add(name)

    def _add(self, name: str) -> list[Change]:
        return [partial(self._stream.add, one.name, as_array(self._sent[name], one.dtype)) for one in self._dense[name]]

    def _weights(self) -> dict[str, Weight]:
        """They are found anew each time, since training may replace a buffer or a table instead of changing it."""
        weights = {weight.name: weight for weight in weights_of(self._model)}
        if others := sorted(weights.keys() ^ {*self._tables, *self._dense}):
            raise ValueError(f"the model has gained or lost {listed(others)}; export it, and make a new Publisher")
        return weights


def _whole_weights(model: nn.Module) -> list[Weight]:
    """The modules are looked at first, since the state_dict of a sharded one waits for the other ranks."""
    kinds = {kind for module in model.modules() for kind in type(module).__mro__}
    parts = sorted(kind.__name__ for kind in kinds if kind.__module__.startswith(_SHARDING_PACKAGES))
    weights = [] if parts else weights_of(model)
    for weight in weights:
        if hasattr(weight.tensor, "local_shards") or hasattr(weight.tensor, "to_local") or weight.tensor.is_meta:
            parts.append(weight.name)
    if parts:
        raise ValueError(
            f"{parts[0]!r} is sharded or has no values, and a Publisher needs the whole model. "
            "Export its checkpoints, or give each rank's rows to stream.add_rows"
        )
    return weights


def _join_sharers(tables: Iterable[Owners], snapshot: Snapshot) -> None:
    """Tables that were exported with the same ids have one list of them, though the trainer may keep one for each."""
    vocabularies = {key_map.matrix: key_map.vocabulary for key_map in snapshot.key_maps().values()}
    groups = defaultdict[str, list[Owners]](list)
    for table in tables:
        if vocabulary := vocabularies.get(table.info.name):
            groups[vocabulary].append(table)
    for group in groups.values():
        given = [table for table in group if isinstance(table, TrainersIds)]
        if given and (others := [table.weight.name for table in group if table not in given]):
            raise ValueError(
                f"{listed(others)} and {given[0].weight.name!r} were exported with the same ids, so what changes "
                "those of one changes all; give ids= for each"
            )
        for table in given:
            table.sharers = [other for other in given if other is not table]


def _close(tables: Iterable[TableChanges]) -> None:
    for table in tables:
        table.close()
