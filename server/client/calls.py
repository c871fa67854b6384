"""What a client can do, written once as steps that `Client` and `AsyncClient` both run."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple
from urllib.parse import quote

import numpy as np

from kvexport.dtypes import Array, dtype_named
from kvexport.errors import NotFoundError
from kvexport.keys import Keys
from kvexport.names import is_name
from kvexport.server.client.entries import Entry, encode, is_search, uncut
from kvexport.server.client.exchange import Exchange, Steps, TooLargeError
from kvexport.server.client.splitting import groups_of, next_portion
from kvexport.server.messages import (
    ContentsReply,
    LookupReply,
    LookupRequest,
    ModelList,
    ModelReply,
    ReplyDtype,
    TensorReply,
    TensorsReply,
    TensorsRequest,
)
from kvexport.snapshots.pooling import Combiner
from kvexport.snapshots.queries import OnMissing
from kvexport.tables.tensors import Index

NumberOrLabel = int | str | None  # None stands for the live version.


class VersionedRows(NamedTuple):
    vectors: (
        Array  # Its shape is [keys, dim], or [bags, dim] with a combiner. A score takes a vector's place, as [n, 1].
    )
    found: Array  # It has one entry for each key, also with a combiner.
    version: int


class VersionedBest(NamedTuple):
    keys: Array  # Best first. A batch of queries has a row for each.
    scores: Array
    version: int


class VersionedTensors(NamedTuple):
    tensors: dict[str, Array]
    version: int


class Calls:
    def __init__(self, exchange: Exchange, max_keys: int) -> None:
        self._exchange = exchange
        self._max_keys = max_keys

    def lookup(
        self,
        model: str,
        table: str,
        keys: Keys,
        *,
        version: NumberOrLabel = None,
        missing: OnMissing = "zeros",
        dtype: ReplyDtype | None = None,
        combiner: Combiner | None = None,
        weights: Iterable[Any] | None = None,
        offsets: Iterable[int] | None = None,
        by_row: bool = False,
    ) -> Steps[VersionedRows]:
        """This works as `Snapshot.lookup` does. However many keys there are, all their rows come from one version."""
        tables = {
            table: {
                "keys": keys,
                "combiner": combiner,
                "weights": weights,
                "offsets": offsets,
                "by_row": by_row,
            }
        }
        found: dict[str, VersionedRows] = yield from self.lookup_many(
            model, tables, version=version, missing=missing, dtype=dtype
        )
        return found[table]

    def lookup_many(
        self,
        model: str,
        tables: Mapping[str, Keys | Mapping[str, Any]],
        *,
        version: NumberOrLabel = None,
        missing: OnMissing = "zeros",
        dtype: ReplyDtype | None = None,
    ) -> Steps[dict[str, Any]]:
        """Read several tables from one version. The entries are those of `Snapshot.lookup_many`.

        Each gives `VersionedRows`, or with `top`, `VersionedBest`. A lookup that has a search is never split.
        """
        if any(map(is_search, tables.values())):
            whole = {name: uncut(given) for name, given in tables.items()}
            reply = yield from self._ask(model, LookupRequest(whole, version, missing, dtype))
            return {
                name: _best(one, reply.version) if "scores" in one else _joined([one], reply.version)
                for name, one in reply.tables.items()
            }
        entries = {name: Entry(given) for name, given in tables.items()}
        restarts = self._exchange.retries
        while True:
            request = LookupRequest({}, version, missing, dtype)
            try:
                return (yield from self._in_portions(model, entries, request))
            except NotFoundError as error:
                pruned_midway = error.kind == "version" and request.version != version
                if not (pruned_midway and restarts):
                    raise
                restarts -= 1

    def tensor(
        self, model: str, name: str, index: Index | int | slice = (), *, version: NumberOrLabel = None
    ) -> Steps[Array]:
        """Read a tensor, or the part of it at a NumPy index of integers and slices, such as `np.s_[:10, 3]`."""
        parts = index if isinstance(index, Sequence) else (index,)
        path = f"{_model_path(model)}/tensors/{_quoted(name)}"
        reply = yield from self._exchange.ask(TensorReply, path, version=version, slice=",".join(map(_axis, parts)))
        return _array(reply.values, reply.dtype, reply.shape).copy()

    def tensors(self, model: str, names: Iterable[str], *, version: NumberOrLabel = None) -> Steps[VersionedTensors]:
        """Read whole tensors from one version. It takes one request, unless the server finds that too large."""
        if isinstance(names, str):
            raise ValueError(f"names must be a list, such as [{names!r:.200}]")
        request, path = TensorsRequest(list(names), version), f"{_model_path(model)}/tensors"
        try:
            reply = yield from self._exchange.ask(TensorsReply, path, encode(request))
        except TooLargeError:
            if not (half := len(request.names) // 2):
                raise
            first = yield from self.tensors(model, request.names[:half], version=version)
            second = yield from self.tensors(model, request.names[half:], version=first.version)
            return VersionedTensors(first.tensors | second.tensors, first.version)
        arrays = {name: _array(one.values, one.dtype, one.shape).copy() for name, one in reply.tensors.items()}
        return VersionedTensors(arrays, reply.version)

    def models(self) -> Steps[list[str]]:
        """List the models' names."""
        reply = yield from self._exchange.ask(ModelList, "v1/models")
        return [model.name for model in reply.models]

    def describe(self, model: str, version: NumberOrLabel = None) -> Steps[ModelReply]:
        """Give a model's `versions` and `labels`, and the `tables` and `tensors` of one `version`."""
        return (yield from self._exchange.ask(ModelReply, _model_path(model), version=version))

    def contents(self, model: str, version: NumberOrLabel = None) -> Steps[ContentsReply]:
        """Give only the `tables` and `tensors` of one `version`. A stream makes the reply of `describe` far longer."""
        path = f"{_model_path(model)}/versions/{_quoted('live' if version is None else str(version))}"
        return (yield from self._exchange.ask(ContentsReply, path))

    def _ask(self, model: str, request: LookupRequest) -> Steps[LookupReply]:
        return self._exchange.ask(LookupReply, f"{_model_path(model)}/lookup", encode(request))

    def _in_portions(
        self, model: str, entries: Mapping[str, Entry], request: LookupRequest
    ) -> Steps[dict[str, VersionedRows]]:
        """The first reply pins `request` to its version."""
        pieces: dict[str, list[dict[str, Any]]] = {name: [] for name in entries}
        starts, max_keys, version = dict.fromkeys(groups_of(entries), 0), self._max_keys, 0
        while starts:
            portion = next_portion(starts, max_keys)
            request.tables = portion.tables
            try:
                reply = yield from self._ask(model, request)
            except TooLargeError:
                if portion.items == 1:
                    raise
                max_keys = portion.keys // 2
                continue
            request.version = version = reply.version
            for name in portion.tables:
                if not (pieces[name] and name in portion.repeated):
                    pieces[name].append(reply.tables[name])
            starts = portion.rest
        return {name: _joined(rows, version) for name, rows in pieces.items()}


def _joined(pieces: list[dict[str, Any]], version: int) -> VersionedRows:
    vectors = np.concatenate([_array(piece["vectors"], piece["dtype"], piece["shape"]) for piece in pieces])
    return VersionedRows(vectors, np.concatenate([np.frombuffer(piece["found"], bool) for piece in pieces]), version)


def _best(reply: dict[str, Any], version: int) -> VersionedBest:
    keys = _array(reply["keys"], reply["key_type"], reply["shape"]).copy()
    return VersionedBest(keys, _array(reply["scores"], reply["dtype"], reply["shape"]).copy(), version)


def _array(values: Any, dtype: str, shape: tuple[int, ...]) -> Array:
    flat = np.array(values, object) if dtype == "string" else np.frombuffer(values, dtype_named(dtype))
    return flat.reshape(shape)


def _model_path(model: str) -> str:
    if not is_name(model):
        raise NotFoundError(f"there is no model {model!r:.140}: a name is letters, digits, '.', '_' and '-'", "model")
    return f"v1/models/{model}"


def _quoted(name: str) -> str:
    return quote(name, safe="").replace(".", "%2E")  # Otherwise the name ".." would be read as a step up the path.


def _axis(part: int | slice) -> str:
    ends = (part.start, part.stop, part.step) if isinstance(part, slice) else (part,)
    return ":".join("" if end is None else str(end) for end in ends)
