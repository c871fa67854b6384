"""Keras: `.keras` archives, `.weights.h5` files and their shards, and the older `.h5`. A name is the HDF5 path."""

import re
from dataclasses import replace

from kvexport.checkpoints.checkpoint import Checkpoint, Tensor
from kvexport.checkpoints.entries import Unreadable, checkpoint_of, is_optimizer_state, or_unreadable
from kvexport.checkpoints.file_times import mixed_shards
from kvexport.checkpoints.files import Location
from kvexport.checkpoints.hdf5 import MAGIC, Dataset, datasets_in
from kvexport.checkpoints.keras_lookups import add_lookups
from kvexport.checkpoints.options import ReadOptions
from kvexport.checkpoints.shards import merged, shard_of, weight_map
from kvexport.checkpoints.spans import ZIP_MAGIC, Archive, Span, member_names
from kvexport.checkpoints.weights.keras import rebuild_embedding
from kvexport.checkpoints.weights.siblings import Siblings
from kvexport.errors import CheckpointError
from kvexport.findings import note

WEIGHTS = "model.weights.h5"
INDEX_SUFFIX = ".weights.json"
SHARD = re.compile(r"(.*)_\d{5}\.weights\.h5")
# Since Keras 2.13: GROUP/vars/N, where the group is named after the layer's class or the attribute that holds it.
VARIABLE = re.compile(r"(?:.*[/\\])?(?P<group>[^/\\]+)/vars/(?P<number>\d+)")
EMBEDDING_GROUP = re.compile(r"(reversible_)?embedding(_\d+)?")
# Before: .../LAYER/WEIGHT:0
OLD_VARIABLE = re.compile(r"(?:.*/)?(?P<layer>[^/]+)/(?P<weight>[^/:]+)(:0)?")
ITERATIONS = re.compile(r"optimizer/vars/0|optimizer_weights/(.*/)?iter(ations?)?(:0)?")


def recognise(source: Location) -> bool:
    names = member_names(source)
    is_archive = WEIGHTS in names or (bool(names) and source.name.endswith(".keras"))
    return source.head(8) == MAGIC or is_archive or _index_of(source) is not None


def read(source: Location, options: ReadOptions) -> Checkpoint:
    index = _index_of(source)
    if index is None:
        return _read_file(source, options)
    homes = [[home] if isinstance(home, str) else home for home in weight_map(index).values()]
    checkpoint = merged([_read_file(shard_of(index, name), options) for name in sorted(set().union(*homes))])
    checkpoint.findings += mixed_shards(checkpoint.files, index)
    checkpoint.files = [index, *checkpoint.files]
    return checkpoint


def _index_of(source: Location) -> Location | None:
    """The index of sharded weights, from itself, one of its shards or a directory that holds no other."""
    if source.is_dir():
        indexes = [file for file in source.children() if file.name.endswith(INDEX_SUFFIX)]
        return indexes[0] if len(indexes) == 1 else None
    if shard := SHARD.fullmatch(source.name):
        source = source.parent / (shard[1] + INDEX_SUFFIX)
    return source if source.name.endswith(INDEX_SUFFIX) and source.is_file() else None


def _read_file(file: Location, options: ReadOptions) -> Checkpoint:
    archive = Archive(Span.whole(file)) if file.head(4) == ZIP_MAGIC else None
    if archive and "model.weights.npz" in archive.names:
        raise CheckpointError(f"{file} holds its weights as pickles, which are never loaded; save it with h5py")
    span = archive.member(WEIGHTS) if archive else Span.whole(file)
    tensors = [_tensor(dataset) for dataset in datasets_in(span)]
    readable = [tensor for tensor in tensors if isinstance(tensor, Tensor)]
    checkpoint = checkpoint_of("Keras weights", tensors, [file], _step(readable))
    with Siblings(checkpoint, options.as_saved) as siblings:
        _dequantise(siblings)
    if archive:
        used = add_lookups(checkpoint, archive)
        assets = (name for name in archive.names if name.startswith("assets/") and not name.endswith("/"))
        if left := [name for name in assets if name not in used][:5]:
            checkpoint.findings.append(note(f"{file.name} also holds files that are not exported: {left}"))
    return checkpoint


def _dequantise(siblings: Siblings) -> None:
    """A group that is named after an attribute is an embedding's if all it has is codes, and a scale for each row."""
    for name, codes in list(siblings.tensors.items()):
        if name.endswith("/vars/0") and len(codes.shape) == 2 and codes.dtype.kind in "iu":
            scale, third, fourth = (siblings.tensors.get(name[:-1] + number) for number in "123")
            is_int4 = third and third.dtype.kind == "i" and fourth and len(fourth.shape) == 1
            if codes.embedding or (scale and scale.shape[:1] == codes.shape[:1] and (is_int4 or not third)):
                rebuild_embedding(siblings, {"embeddings": codes} | ({"embeddings_scale": scale} if scale else {}))


def _tensor(dataset: Dataset) -> Tensor | Unreadable:
    optimizer = is_optimizer_state(dataset.name)
    tensor = or_unreadable(dataset.name, optimizer, dataset.tensor)
    if optimizer or isinstance(tensor, Unreadable):
        return replace(tensor, optimizer=optimizer)
    is_matrix = len(tensor.shape) == 2
    if variable := VARIABLE.fullmatch(tensor.name):
        layer, is_first_matrix = dataset.group_name_attribute, is_matrix and variable["number"] == "0"
        if is_first_matrix and EMBEDDING_GROUP.fullmatch(variable["group"]):
            return replace(tensor, embedding=True, short_name=layer)
        return replace(tensor, short_name=layer and f"{layer}/{variable['number']}")
    if (old := OLD_VARIABLE.fullmatch(tensor.name)) and is_matrix and old["weight"] == "embeddings":
        return replace(tensor, embedding=True, short_name=old["layer"])
    return tensor


def _step(tensors: list[Tensor]) -> int | None:
    counters = (t for t in tensors if ITERATIONS.fullmatch(t.name) and not t.shape and t.dtype.kind in "iu")
    return next((int(block.values) for tensor in counters for block in tensor.streams[0].read()), None)
