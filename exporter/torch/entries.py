"""Which of a version's entries holds each weight of a model."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Protocol

from kvexport.dtypes import dtype_named, is_float
from kvexport.errors import NotFoundError
from kvexport.snapshots.info import TableInfo, TensorInfo
from kvexport.torch.weights import Weight
from kvexport.wrappers import Names, unwrapped

_STEPS = re.compile(r"(?<![^.])")  # Where a name starts, and after each dot.
_NAMES_SHOWN = 10


class Contents(Protocol):
    """What a version holds."""

    @property
    def model(self) -> str: ...
    @property
    def version(self) -> int: ...
    @property
    def tables(self) -> Mapping[str, TableInfo]: ...
    @property
    def tensors(self) -> Mapping[str, TensorInfo]: ...


def locate(
    weights: Sequence[Weight], contents: Contents, prefix: str | None, *, tables_grow: bool = False
) -> dict[Weight, list[TensorInfo]]:
    """Find each weight's entries, those with ids first, or name the weights that are missing or do not fit."""
    where = f"version {contents.version} of {contents.model!r}"
    key_maps = {info.matrix: replace(info, name=info.matrix) for info in contents.tables.values() if info.matrix}
    infos = {**contents.tensors, **contents.tables, **key_maps}
    stored = _stored_names(weights, infos, prefix, where)
    located = {
        weight: sorted((infos[stored[name]] for name in weight.names if name in stored), key=takes_ids, reverse=True)
        for weight in weights
    }
    if missing := [weight.name for weight, found in located.items() if not found]:
        raise NotFoundError(f"{where} lacks {listed(missing)}; export the whole state_dict of this model", "tensor")
    if misfits := [
        misfit for weight, found in located.items() if (misfit := _misfit(weight, found[0], contents, tables_grow))
    ]:
        raise ValueError(f"{where} does not fit the model: {'; '.join(misfits[:_NAMES_SHOWN])}")
    return located


def takes_ids(info: TensorInfo) -> bool:
    """Whether its keys are other than row numbers."""
    return isinstance(info, TableInfo) and not info.dense


def listed(names: Sequence[str]) -> str:
    more = f" and {len(names) - _NAMES_SHOWN} more" if len(names) > _NAMES_SHOWN else ""
    return ", ".join(map(repr, names[:_NAMES_SHOWN])) + more


def _stored_names(weights: Sequence[Weight], stored: Iterable[str], prefix: str | None, where: str) -> dict[str, str]:
    """A checkpoint may hold the state_dict under any key, such as "ema". Take the one that leads to most weights."""
    wanted = {unwrapped(name) for weight in weights for name in weight.names}
    under: dict[str, dict[str, str]] = defaultdict(dict)
    for name in stored:
        for start, rest in ((name[: at.start()], name[at.start() :]) for at in _STEPS.finditer(name)):
            if unwrapped(rest) in wanted and (prefix is None or start.rstrip(".") == prefix.rstrip(".")):
                under[start][rest] = name
    found = {start: _matched(weights, under[start]) for start in sorted(under, key=len)}
    whole = {
        frozenset(names.values()): start
        for start, names in found.items()
        if all(names.keys() & weight.names for weight in weights)
    }
    # Behind a first step, `unwrapped` takes off only the wrappers' own words, and no key of a checkpoint.
    is_at_top = all(unwrapped(f"_.{ours}") == unwrapped(f"_.{theirs}") for ours, theirs in found.get("", {}).items())
    if len(whole) > 1 and not (is_at_top and frozenset(found.get("", {}).values()) in whole):
        choices = listed(sorted(whole.values()))
        raise ValueError(f"{where} holds this model's weights under each of {choices}; choose with prefix=")
    return max(found.values(), key=lambda names: sum(not names.keys().isdisjoint(w.names) for w in weights), default={})


def _matched(weights: Sequence[Weight], stored: Mapping[str, str]) -> dict[str, str]:
    """A name counts only if it also leads back, since a model may have both `x` and `model.x`."""
    theirs, ours = Names(stored), Names({name: name for weight in weights for name in weight.names})
    back = {full: ours.get(rest) for rest, full in stored.items()}
    return {name: theirs[name] for name in ours if name in theirs and back[theirs[name]] == name}


def _misfit(weight: Weight, info: TensorInfo, contents: Contents, tables_grow: bool) -> str | None:
    if weight.zero_collision and not takes_ids(info):
        return f"the zero-collision table {info.name!r} has no ids, so export the whole state_dict"
    if not (weight.is_table or tables_grow) and takes_ids(info):
        if info.name not in contents.tensors:
            return f"{info.name!r} is used whole, but is stored by key and not as a matrix"
        if isinstance(info, TableInfo) and info.added_ids:
            return f"{info.name!r} is used whole, but {info.added_ids} streamed ids have no row in it until an export"
        info = contents.tensors[info.name]
    shape, axes = tuple(weight.tensor.shape), slice(int(takes_ids(info) or (tables_grow and weight.is_table)), None)
    if info.shape[axes] != shape[axes]:
        return f"{info.name!r} has the shape {list(info.shape)}, not {list(shape)}"
    if is_float(dtype_named(info.dtype)) != weight.tensor.is_floating_point() or info.dtype == "string":
        return f"{info.name!r} is {info.dtype}, not {weight.tensor.dtype}"
    return None
