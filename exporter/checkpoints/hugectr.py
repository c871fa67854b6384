"""HugeCTR's three layouts: sparse models, embedding collections and SOK dumps. Each keeps keys beside raw rows."""

import re
import struct
from dataclasses import replace

import numpy as np

from kvexport.checkpoints.arrays import RawArray, table_stream
from kvexport.checkpoints.checkpoint import BLOCK_BYTES, Checkpoint, Table
from kvexport.checkpoints.entries import Unreadable, checkpoint_of, or_unreadable
from kvexport.checkpoints.files import Location
from kvexport.checkpoints.options import ReadOptions
from kvexport.dtypes import DType, key_type_of
from kvexport.errors import CheckpointError
from kvexport.findings import Finding, hold, note, to_paste
from kvexport.rules import stated

_KEY_TYPES = ("int32", "int64", "uint32", "uint64")
_VALUE_TYPES = ("float16", "float32", "float64")
_SNAPSHOT = re.compile(r"(.+)_sparse_([0-9]+)\.model")
_SOK_HEADER = struct.Struct(">256xI32xI")  # The kind of file, and its element type.
_SOK_KEYS, _SOK_WEIGHTS, _SOK_SLOT = range(3)
_COLLECTION_META = struct.Struct("<iII8x")  # The number of tables, key type and value type.
_COLLECTION_HEADER = struct.Struct("<ii120x")  # The kind of file, and its table.
_COLLECTION_KEYS, _COLLECTION_WEIGHTS = 1, 2


def recognise(source: Location) -> bool:
    return source.is_dir() and bool(_sparse_models(source) or _collections(source) or _sok_tables(source))


def read(source: Location, options: ReadOptions) -> Checkpoint:
    if not recognise(source):
        raise CheckpointError(f"{source} is not a directory with a HugeCTR sparse model, collection or SOK dump")
    reader = _Reader(options)
    models, step = _newest(_sparse_models(source), reader.findings)
    tables = [or_unreadable(folder.name, False, reader.sparse_model, folder) for folder in models]
    collections = _collections(source)
    for folder in collections:
        tables += reader.collection(folder, prefix=f"{folder.name}/" if len(collections) > 1 else "")
    for name in _sok_tables(source):
        tables += reader.sok_table(source, name)
    if any(re.search(r"_dense_[0-9]+\.model$", child.name) for child in source.children()):
        reader.findings.append(note(f"{source}: the dense model's files record no names or shapes, and are left out"))
    files = list(dict.fromkeys(reader.files)) or [source]
    return checkpoint_of("HugeCTR embeddings", tables, files, step, reader.findings)


def _sparse_models(source: Location) -> list[Location]:
    def is_model(folder: Location) -> bool:
        named = _SNAPSHOT.fullmatch(folder.name) and "_opt_sparse_" not in folder.name
        return folder.is_dir() and (bool(named) or (folder / "emb_vector").is_file())

    return [source] if is_model(source) else list(filter(is_model, source.children()))


def _collections(source: Location) -> list[Location]:
    if (source / "meta_data").is_file() and (source / "key0").is_file():
        return [source]
    return [child for child in source.children() if re.fullmatch(r"embedding_collection_[0-9]+", child.name)]


def _sok_tables(source: Location) -> list[str]:
    def is_sok(file: Location) -> bool:
        # The header's name field is padded on the left with spaces.
        return file.name.endswith(("-key", "-weight")) and file.head(8) == b" " * 8

    return sorted({file.name.rpartition("-")[0] for file in source.children() if is_sok(file)})


def _newest(models: list[Location], findings: list[Finding]) -> tuple[list[Location], int | None]:
    """Training leaves every snapshot in one directory. Tables of different iterations must not be mixed."""
    named = {model: found for model in models if (found := _SNAPSHOT.fullmatch(model.name))}
    step = max((int(found[2]) for found in named.values()), default=None)
    older = [model for model, found in named.items() if int(found[2]) != step]
    current = {found[1] for model, found in named.items() if model not in older}
    for model in older:
        if named[model][1] not in current:
            raise CheckpointError(
                f"{model} has no counterpart at the newest iteration, {step}. "
                "Wait until that snapshot is complete, or pass one table's directory"
            )
    if older:
        findings.append(note(f"{older[0].parent} holds several snapshots; iteration {step}, the newest, is read"))
    return [model for model in models if model not in older], step


class _Reader:
    def __init__(self, options: ReadOptions) -> None:
        self.options = options
        self.files: list[Location] = []
        self.findings: list[Finding] = []

    def sparse_model(self, folder: Location) -> Table:
        snapshot = _SNAPSHOT.fullmatch(folder.name)
        names = (folder.name, snapshot[1]) if snapshot else (folder.name,)
        key_type = stated(self.options.key_dtype, "--key-dtype", *names, choices=_KEY_TYPES) or "int64"
        value_type = stated(self.options.value_dtype, "--value-dtype", *names, choices=_VALUE_TYPES) or "float32"
        keys = _keys(folder / "key", 0, _little(key_type))
        table = self._table(names, keys, folder / "emb_vector", 0, _little(value_type))
        return replace(table, short_name=snapshot[1] if snapshot else None)

    def sok_table(self, folder: Location, name: str) -> list[Table | Unreadable]:
        def table(file: Location, kind: int, names: tuple[str, ...]) -> Table:
            key_file = folder / f"{name}-key"
            keys = _keys(key_file, _SOK_HEADER.size, _sok_dtype(key_file, _SOK_KEYS))
            found = self._table(names, keys, file, _SOK_HEADER.size, _sok_dtype(file, kind))
            return replace(found, optimizer=kind == _SOK_SLOT)

        weights = or_unreadable(name, False, table, folder / f"{name}-weight", _SOK_WEIGHTS, (name,))
        slots = [file for file in folder.children() if re.fullmatch(rf"{re.escape(name)}-\w+-\w+", file.name)]
        return [weights, *(or_unreadable(file.name, True, table, file, _SOK_SLOT, (file.name, name)) for file in slots)]

    def collection(self, folder: Location, prefix: str) -> list[Table | Unreadable]:
        meta = folder / "meta_data"
        self.files.append(meta)
        count, key_code, value_code = _COLLECTION_META.unpack(meta.read(0, _COLLECTION_META.size))
        if meta.size != _COLLECTION_META.size + 16 * count or count < 1 or max(key_code, value_code) > 1:
            raise CheckpointError(
                f"{meta} is damaged: it has {meta.size} bytes for {count} tables, key type {key_code} and "
                f"value type {value_code}. Copy or dump it again"
            )
        fields = struct.unpack(f"<{count}i{count}Q{count}i", meta.read(_COLLECTION_META.size, 16 * count))
        if fields[:count] != tuple(range(count)):
            raise CheckpointError(
                f"{meta} lists only some of the model's tables. HugeCTR then writes the rows of its first tables "
                "under the chosen ones' ids; dump the whole collection"
            )

        def table(name: str, index: int, rows: int, dim: int) -> Table:
            start = _COLLECTION_HEADER.size
            key_file, weights = folder / f"key{index}", folder / f"weight{index}"
            for file, kind in ((key_file, _COLLECTION_KEYS), (weights, _COLLECTION_WEIGHTS)):
                if _COLLECTION_HEADER.unpack(file.read(0, start)) != (kind, index):
                    raise CheckpointError(f"{file} has the header of another file; copy or dump it again")
            keys = _keys(key_file, start, _little("int64" if key_code else "uint32"))
            if keys.rows != rows:
                raise CheckpointError(f"{key_file} has {keys.rows} keys, but meta_data says {rows}; copy it again")
            given = stated(self.options.value_dtype, "--value-dtype", name, choices=_VALUE_TYPES)
            if value_code and not given and rows and weights.size == start + rows * dim * 4:
                raise CheckpointError(
                    f"{weights} is marked float16 but has four bytes a value, as HugeCTR writes under mixed "
                    "precision. Pass --value-dtype float32 and check a row against the model"
                )
            dtype = _little(given or ("float16" if value_code else "float32"))
            return self._table((name,), keys, weights, start, dtype, dim)

        names, sizes, dims = [f"{prefix}table{at}" for at in range(count)], fields[count:], fields[2 * count :]
        return [or_unreadable(name, False, table, name, at, sizes[at], dims[at]) for at, name in enumerate(names)]

    def _table(
        self, names: tuple[str, ...], keys: RawArray, file: Location, start: int, dtype: DType, dim: int | None = None
    ) -> Table:
        self.files += [keys.file, file]
        dim = stated_dim = self.options.dim_of(*names) if dim is None else dim
        size = file.size - start
        if dim is None:
            dim = size // (keys.rows * dtype.itemsize) if keys.rows else 0
        if not 0 < dim <= BLOCK_BYTES // 8 or size != keys.rows * dim * dtype.itemsize:
            raise CheckpointError(
                f"{file} has {size} bytes of values, which is not {keys.rows} rows (one a key) of {dim} "
                f"{dtype.name}. One of the two files is empty or truncated, or --dim, --key-dtype or "
                "--value-dtype must say how they were written"
            )
        if stated_dim is None:
            text = f"{file} does not record its width. Its size gives {dim}, but a file that was cut gives one too"
            flag = to_paste("--dim", f"{names[-1]}={dim}")
            self.findings.append(hold(f"{text}. If that is the model's, pass {flag}", names[0]))
        vectors = RawArray("vectors", file, start, dtype, (keys.rows, dim))
        return Table(names[0], vectors.dtype, dim, key_type_of(keys.dtype), [table_stream(keys, vectors)])


def _little(name: str) -> DType:
    return np.dtype(name).newbyteorder("<")


def _keys(file: Location, start: int, dtype: DType) -> RawArray:
    rows, spare = divmod(file.size - start, dtype.itemsize)
    if spare:
        raise CheckpointError(
            f"{file} has {file.size - start} bytes of keys, which is no whole number of {dtype.name}. "
            "It is truncated; copy or save it again"
        )
    return RawArray("keys", file, start, dtype, (rows,))


def _sok_dtype(file: Location, kind: int) -> DType:
    found, code = _SOK_HEADER.unpack(file.read(0, _SOK_HEADER.size))
    name = dict(enumerate(_KEY_TYPES + _VALUE_TYPES)).get(code)
    if found != kind or name is None or (name in _KEY_TYPES) != (kind == _SOK_KEYS):
        raise CheckpointError(f"{file}: its header gives kind {found} and element type {code}; it is damaged")
    return _little(name)
