"""The key maps of a `.keras` archive: StringLookup, IntegerLookup and Hashing layers that feed an Embedding."""

import io
import json
import re
from collections.abc import Iterator
from typing import Any

from kvexport.checkpoints.checkpoint import Checkpoint, Tensor
from kvexport.checkpoints.entries import not_followed
from kvexport.checkpoints.files import RangeFile
from kvexport.checkpoints.keras_graph import EMBEDDINGS, FOLLOWED, MAPPERS, Flow, Graph, Layer, Path
from kvexport.checkpoints.lookup_layers import (
    Feed,
    Mapper,
    NotFollowed,
    add_key_maps,
    lines_of,
    numbered,
    unsigned_salt,
    with_mask,
)
from kvexport.checkpoints.spans import Archive, Span
from kvexport.checkpoints.vocabularies.ids import IdRows, Ids
from kvexport.dtypes import KeyType
from kvexport.errors import CheckpointError
from kvexport.format.fallbacks import Fallback, FixedRow, HashedRows, RemainderRows

CONFIG, METADATA = "config.json", "metadata.json"
MAX_CONFIG_BYTES = 1 << 30
MAPPER_CLASS = re.compile(rf'"class_name":\s*"({"|".join(MAPPERS)})"'.encode())
# Keras 2.13 keeps a model's layers under another name, and on Windows it joins names with backslashes.
LAYERS_GROUP = re.compile(r"(?:^|/)(?:layers|_layer_checkpoint_dependencies)/")


def add_lookups(checkpoint: Checkpoint, archive: Archive) -> set[str]:
    """Adds the key maps, and asks about mappings that cannot be followed. Returns the members that it used."""
    text = archive.member(CONFIG).read_all(MAX_CONFIG_BYTES) if CONFIG in archive.names else b""
    kinds = [kind.decode() for kind in MAPPER_CLASS.findall(text)]
    if not kinds:
        return set()
    try:
        model = Model(json.loads(text), checkpoint, archive)
        feeds = list(model.feeds())
    except CheckpointError:
        raise
    except (NotFollowed, LookupError, TypeError, ValueError, AttributeError, RecursionError) as error:
        reason = f"the archive is laid out in a way that kvexport does not know ({error!r:.200})"
        not_followed(checkpoint, f"Keras {kinds[0]}", reason)
        return set()
    for layer in model.graph.layers:
        if layer.kind in kinds:
            kinds.remove(layer.kind)
    for kind in dict.fromkeys(kinds):
        reason = "it is inside a custom layer or model, whose code is not saved, unlike in a SavedModel"
        not_followed(checkpoint, f"Keras {kind}", reason)
    add_key_maps(checkpoint, feeds)
    return model.used


class Model:
    def __init__(self, config: dict[str, Any], checkpoint: Checkpoint, archive: Archive) -> None:
        metadata = archive.member(METADATA).read_all(MAX_CONFIG_BYTES) if METADATA in archive.names else b"{}"
        version = tuple(map(int, json.loads(metadata)["keras_version"].split(".")[:2]))
        self.graph = Graph(config, {_path(entry.name) for entry in checkpoint.entries}, version)
        self.used = set[str]()
        self._archive, self._checkpoint = archive, checkpoint
        self._tensors = {_path(entry.name): entry for entry in checkpoint.entries if isinstance(entry, Tensor)}
        self._matrices = {path[:-1]: t for path, t in self._tensors.items() if t.embedding and path[-1] == "vars/0"}
        self._assets = {_path(name)[:-1]: name for name in archive.names if _path(name)[-1] == "vocabulary.txt"}
        self._mappers: dict[Layer, Mapper] = {}

    def feeds(self) -> Iterator[Feed]:
        # If one matrix is not where it is expected, the others may be those of other layers.
        matrices = {layer: self._matrix(layer) for layer in self.graph.layers if layer.kind in EMBEDDINGS}
        for flow, layer in dict.fromkeys(self.graph.arrivals):
            if layer.kind in EMBEDDINGS:
                try:
                    yield Feed(self._mapper(flow), layer.name, matrices[layer])
                except NotFollowed as reason:
                    not_followed(self._checkpoint, str(flow.source), reason, matrices[layer])
                continue
            own = [
                t for path, t in self._tensors.items() if path[: len(layer.path)] == layer.path and len(t.shape) == 2
            ]
            for matrix in (matrix for matrix in own if matrix.embedding or "Embedding" in layer.kind):
                not_followed(self._checkpoint, str(flow.source), f"what {layer} does with them is not saved", matrix)

    def _mapper(self, flow: Flow) -> Mapper:
        if flow.source.kind not in FOLLOWED or flow.source.config.get("invert"):
            raise NotFollowed("kvexport does not repeat what this layer does")
        if flow.changed_by:
            raise NotFollowed(f"{flow.changed_by} changes the numbers between them")
        layer = self._first_use(flow.source)
        if layer not in self._mappers:
            self._mappers[layer] = self._hashing(layer) if layer.kind == "Hashing" else self._lookup(layer)
        return self._mappers[layer]

    def _first_use(self, layer: Layer) -> Layer:
        """A layer that several nested models share is described in each, but saved with the first."""
        namesakes = [other for other in self.graph.layers if (other.kind, other.name) == (layer.kind, layer.name)]
        same = [other for other in namesakes if other is layer or _plain(other.config) == _plain(layer.config)]
        saved = [other for other in same if other.path in self._matrices or other.path in self._assets]
        if layer in saved:
            return layer
        if len(saved) > 1:
            raise NotFollowed(f"several layers are named {layer.name!r}; rename them")
        return (saved or same)[0]

    def _matrix(self, layer: Layer) -> Tensor:
        matrix = self._matrices.get(self._first_use(layer).path)
        shape = layer.config["input_dim"], layer.config["output_dim"]
        if matrix is None or matrix.shape != shape or matrix.short_name not in (None, layer.name):
            raise NotFollowed(f"the weights of {layer} are not where Keras usually saves them")
        return matrix

    def _hashing(self, layer: Layer) -> Mapper:
        config = _plain(layer.config)
        masked = config["mask_value"] is not None and config["num_bins"] > 1
        mask = _text(config["mask_value"]).decode() if masked else None
        integers = all(flow.takes_integers for flow, _ in self.graph.arrivals if flow.source is layer)
        fallback = HashedRows(int(masked), config["num_bins"] - masked, _salt(config), mask)
        return Mapper(layer.name, "int64" if integers else "string", None, fallback)

    def _lookup(self, layer: Layer) -> Mapper:
        """The mask token, if any, has row 0. The rows for unknown ids follow, and then the vocabulary's."""
        config = _plain(layer.config)
        key_type: KeyType = "string" if layer.kind == "StringLookup" else "int64"
        mask = None if config["mask_token"] is None else _text(config["mask_token"])
        first, count = int(mask is not None), config["num_oov_indices"]
        if isinstance(config.get("vocabulary"), list):
            specials = [config["mask_token"]] * first + [config["oov_token"]] * count
            tokens = config["vocabulary"]
            tokens = tokens[len(specials) :] if tokens[: len(specials)] == specials else tokens
            ids = Ids(str(layer), lambda: numbered(map(_text, tokens), first + count))
        elif asset := self._assets.get(layer.path):
            ids = _ids_in_asset(self._archive.member(asset), first + count, config.get("vocabulary_size"))
            self.used.add(asset)
        else:
            raise NotFollowed("its vocabulary is not in the archive")
        fallback: Fallback | None = FixedRow(first) if count else None
        if count > 1:
            is_hashed = key_type == "string" or config.get("oov_method") == "farmhash"
            fallback = HashedRows(first, count, _salt(config)) if is_hashed else RemainderRows(first, count)
        return Mapper(layer.name, key_type, with_mask(ids, mask), fallback)


def _ids_in_asset(span: Span, specials: int, size: int | None) -> Ids:
    """The file lists the special tokens too. Keras does not escape a line break in a token."""

    def every_line() -> Iterator[IdRows]:
        with span.open_checked() as read:
            text = io.TextIOWrapper(io.BufferedReader(RangeFile(read, span.size)), "utf-8")
            yield from numbered(lines_of(text, span, keep_last=True))

    def read() -> Iterator[IdRows]:
        return (IdRows(ids[rows >= specials], rows[rows >= specials]) for ids, rows in every_line())

    try:
        lines = sum(len(block.ids) for block in every_line())
    except UnicodeError:
        raise NotFollowed(f"{span.name} is not UTF-8; save the model with PYTHONUTF8=1") from None
    if size not in (None, lines):
        raise NotFollowed(f"{span.name} has {lines} lines for {size} tokens, so some token holds a line break")
    return Ids(str(span), read)


def _path(name: str) -> Path:
    """The layers that lead to a file or a tensor, and then the rest of its name."""
    *models, last = LAYERS_GROUP.split(name.replace("\\", "/").removeprefix("assets/"))
    return (*filter(None, models), *last.split("/", 1))


def _plain(value: Any) -> Any:
    """Without the wrappers in which Keras saves arrays, tuples and bytes, or its marks on repeated objects."""
    if isinstance(value, dict):
        if str(value.get("class_name")).startswith("__"):
            return _plain(value["config"]["value"])
        return {key: _plain(item) for key, item in value.items() if key != "shared_object_id"}
    return list(map(_plain, value)) if isinstance(value, list) else value


def _text(token: str | float) -> bytes:
    return (token if isinstance(token, str) else str(int(token))).encode()


def _salt(config: dict[str, Any]) -> tuple[int, int] | None:
    salt = config.get("salt")
    return None if salt is None else unsigned_salt(salt if isinstance(salt, list) else [salt, salt])
