"""`Publisher`: hands a stream what training changes."""

from __future__ import annotations

import warnings
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from torch import nn
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils.hooks import RemovableHandle

from kvexport.errors import NotFoundError
from kvexport.snapshots.info import TableInfo, TensorInfo
from kvexport.snapshots.snapshot import Snapshot
from kvexport.torch.arrays import as_array
from kvexport.torch.changes import Owners, TouchedRows
from kvexport.torch.entries import locate
from kvexport.torch.weights import Weight, weights_of

if TYPE_CHECKING:
    from kvexport.streams.stream import Stream

MAX_WHOLE_TABLE_BYTES = 64 << 20

Change = Callable[..., None]  # A call on the stream, which lacks only its step.

_STRAYED = (
    "training also moves rows of {names} that had no gradient, as Adam, momentum and weight decay do. {outcome}. "
    "To stream only what changes, give tables plain SGD, Adagrad or SparseAdam, without weight decay"
)


class Publisher:
    """Make it while the model is as it was exported, and call `step` after each step of the optimizer.

    Dense weights go at every `dense_every`th call. `prefix` is what the checkpoint put before the weights' names.
    """

    def __init__(self, model: nn.Module, stream: Stream, *, dense_every: int = 1, prefix: str | None = None) -> None:
        if dense_every < 1:
            raise ValueError(f"dense_every must be 1 or more, not {dense_every}")
        for name, value in model.state_dict().items():
            if hasattr(value, "local_shards") or hasattr(value, "to_local") or getattr(value, "is_meta", False):
                raise ValueError(f"{name!r} is sharded or has no values; a Publisher needs the whole model")
        weights, snapshot = weights_of(model), stream.snapshot
        if not snapshot.version:
            raise NotFoundError(f"{snapshot.model!r} has no live version; export the model, and then stream", "version")
        self._model, self._stream, self._dense_every = model, stream, dense_every
        self._entries = locate(weights, snapshot, prefix)
        _check_start(self._entries, snapshot)
        self._owners = {
            next(
                t.name
                for t in snapshot.tables.values()
                if t.matrix == self._entries[weight][0].name and t.name in snapshot.key_maps()
            ): Owners(weight.zero_collision)
            for weight in weights
            if weight.zero_collision
        }
        self._touched = {weight: TouchedRows(weight) for weight in weights if weight.is_table}
        self._strayed: set[Weight] = set()
        self._sent: dict[Weight, torch.Tensor] = {}
        self._unsent: list[Change] = []
        self._steps = 0
        self._unfinished_step: int | None = None  # The last step, if its dense weights or changes have not gone.
        hooks = [hook for touched in self._touched.values() for hook in touched.hooks]
        hooks.append(register_optimizer_step_pre_hook(partial(_note_gradients, self._touched)))
        self._unhook = weakref.finalize(self, _remove, hooks)

    def __enter__(self) -> Publisher:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if kind is None:
            self.close()
        self._unhook()

    def step(self, step: int, *, dense: bool = False) -> None:
        """All that one call hands over lands in one version. With `dense`, the dense weights go now.

        If the stream raises an error, the next call hands this one's changes over again.
        """
        if not self._unhook.alive:
            raise ValueError("this Publisher is closed or has failed; export the model, and make a new one")
        self._steps += 1
        dense, self._unfinished_step = dense or self._steps % self._dense_every == 0, int(step)
        try:
            self._unsent += [*self._id_changes(), *self._row_changes(dense), *(self._dense_changes() if dense else ())]
        except BaseException:
            self._unhook()  # Some changes are lost, so later steps would leave rows behind.
            raise
        with self._stream.together():
            for change in self._unsent:
                change(step=int(step))
        self._unsent, self._unfinished_step = [], None if dense else int(step)

    def close(self) -> None:
        """Hand over the dense weights if the last step did not. The stream stays open."""
        if self._unhook.alive and self._unfinished_step is not None:
            self.step(self._unfinished_step, dense=True)
        self._unhook()

    def _id_changes(self) -> Iterator[Change]:
        for name, owners in self._owners.items():
            evicted, admitted, numbers = owners.take()
            if len(evicted):
                yield partial(self._stream.delete_rows, name, evicted.numpy())
            if len(admitted):
                yield partial(self._stream.add_keys, name, admitted.numpy(), numbers.numpy())

    def _row_changes(self, dense: bool) -> Iterator[Change]:
        taken = {weight: touched.take() for weight, touched in self._touched.items()}
        self._report([weight for weight, (_, strayed) in taken.items() if strayed and weight not in self._strayed])
        for weight, ((numbers, values), _) in taken.items():
            if dense and weight in self._strayed:
                numbers, values = torch.arange(len(weight.tensor)), weight.tensor
            for info in self._entries[weight] if len(numbers) else ():
                is_mapped = isinstance(info, TableInfo) and info.matrix is not None
                rows = as_array(values, info.dtype)
                yield partial(self._stream.add_rows, info.name, numbers.numpy(), rows, by_row=is_mapped)

    def _dense_changes(self) -> Iterator[Change]:
        """The weights are found anew by name, since a module may replace a buffer instead of changing it."""
        state = self._model.state_dict(keep_vars=True)
        for weight, infos in self._entries.items():
            values = state.get(weight.names[0], weight.tensor).detach()
            if not (weight.is_table or (weight in self._sent and values.equal(self._sent[weight]))):
                self._sent[weight] = values = values.clone()
                yield from (partial(self._stream.add, info.name, as_array(values, info.dtype)) for info in infos)

    def _report(self, strayed: list[Weight]) -> None:
        if large := [weight for weight in strayed if weight.tensor.nbytes > MAX_WHOLE_TABLE_BYTES]:
            outcome = f"A table of over {MAX_WHOLE_TABLE_BYTES >> 20} MiB is too large to stream whole"
            raise ValueError(_STRAYED.format(names=_names(large), outcome=outcome))
        if strayed:
            self._strayed.update(strayed)
            outcome = "From now on all their rows go with the dense weights"
            warnings.warn(_STRAYED.format(names=_names(strayed), outcome=outcome), RuntimeWarning, stacklevel=4)


def _check_start(entries: Mapping[Weight, list[TensorInfo]], snapshot: Snapshot) -> None:
    """If training has gone on since the export, nearly any trained weight shows it, so the smallest is compared."""
    exact = [
        (weight.tensor, info)
        for weight, (info, *_) in entries.items()
        if weight.tensor.requires_grad and not weight.is_table and info.stored_dtype == info.dtype
    ]
    for tensor, info in sorted(exact, key=lambda pair: pair[1].nbytes)[:1]:
        if as_array(tensor, info.dtype).tobytes() != snapshot.tensor(info.name).tobytes():
            warnings.warn(
                f"{info.name!r} is not as in version {snapshot.version}, so rows may differ too, and those will not "
                "be sent; export the model as it is now, and then make the Publisher",
                RuntimeWarning,
                stacklevel=3,
            )


def _note_gradients(touched: Mapping[Weight, TouchedRows], *_: Any) -> None:
    """The optimizer may see more than the last backward pass gave: earlier ones' rows, or those of other ranks."""
    for weight, rows in touched.items():
        rows.note(weight.tensor.grad)


def _remove(hooks: Iterable[RemovableHandle]) -> None:
    for hook in hooks:
        hook.remove()


def _names(weights: Iterable[Weight]) -> str:
    return ", ".join(repr(weight.names[0]) for weight in weights)
