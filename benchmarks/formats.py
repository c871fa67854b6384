"""The workload in each family of formats. A writer fills a directory and returns what to export."""

import warnings
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

import h5py
import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet
import safetensors.numpy

from benchmarks.workload import TABLE, Workload, encoded
from kvexport.dtypes import Array

Writer = Callable[[Workload, Path], Path]


def _raw(workload: Workload, keys: Path, vectors: Path) -> Path:
    for path, column in ((keys, workload.keys), (vectors, workload.vectors)):
        with path.open("wb") as file:
            file.writelines(block.tobytes() for block in workload.blocks(column))
    return keys.parent


def _tfra(workload: Workload, directory: Path) -> Path:
    return _raw(workload, *(directory / f"{TABLE}_mht_1of1_rank0_size1-{end}" for end in ("keys", "values")))


def _hugectr(workload: Workload, directory: Path) -> Path:
    return _raw(workload, directory / "key", directory / "emb_vector")


def _matrix(name: str, save: Callable[[Array, Path], object]) -> Writer:
    def write(workload: Workload, directory: Path) -> Path:
        save(workload.whole(workload.vectors), directory / name)
        return directory / name

    return write


def _save_torch(matrix: Array, path: Path) -> None:
    import torch

    torch.save({TABLE: torch.from_numpy(matrix)}, path)


def _save_dcp(matrix: Array, path: Path) -> None:
    import torch
    from torch.distributed.checkpoint.state_dict_saver import save

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # That this is a single process.
        save({TABLE: torch.from_numpy(matrix)}, checkpoint_id=path)


def _save_keras(matrix: Array, path: Path) -> None:
    with h5py.File(path, "w") as file:
        file["layers/embedding/vars/0"] = matrix


def _rows(workload: Workload) -> Iterator[tuple[Array, Array]]:
    return zip(workload.blocks(workload.keys), workload.blocks(workload.vectors), strict=True)


def _parquet(workload: Workload, directory: Path) -> Path:
    path = directory / "vectors.parquet"
    vectors = pa.FixedSizeListArray.from_arrays(workload.whole(workload.vectors).ravel(), workload.dim)
    pyarrow.parquet.write_table(pa.table({"id": workload.whole(workload.keys), "vector": vectors}), path)
    return path


def _text(workload: Workload, path: Path, header: str, delimiter: str) -> Path:
    options = pyarrow.csv.WriteOptions(include_header=False, delimiter=delimiter, quoting_style="none")
    with path.open("wb") as file:
        file.write(f"{header}\n".encode())
        for keys, vectors in _rows(workload):
            columns: list[Any] = [keys, *vectors.T]
            pyarrow.csv.write_csv(pa.table(columns, names=[""] * len(columns)), file, options)
    return path


def _csv(workload: Workload, directory: Path) -> Path:
    header = ",".join(["id", *(f"v{column}" for column in range(workload.dim))])
    return _text(workload, directory / "vectors.csv", header, ",")


def _word2vec_text(workload: Workload, directory: Path) -> Path:
    return _text(workload, directory / "vectors.txt", f"{workload.rows} {workload.dim}", " ")


def _word2vec_binary(workload: Workload, directory: Path) -> Path:
    path = directory / "vectors.bin"
    with path.open("wb") as file:
        file.write(f"{workload.rows} {workload.dim}\n".encode())
        for keys, vectors in _rows(workload):
            file.writelines(b"%b %b\n" % (key, row) for key, row in zip(encoded(keys).tolist(), vectors, strict=True))
    return path


_FORMATS: dict[str, tuple[Literal["int64", "string", "dense"], Writer]] = {
    "DeepRec": ("int64", Workload.write),
    "TensorFlow variable": ("dense", Workload.write),
    "TensorFlow hash table": ("string", Workload.write),
    "TFRA files": ("int64", _tfra),
    "HugeCTR": ("int64", _hugectr),
    "safetensors": ("dense", _matrix("m.safetensors", lambda m, path: safetensors.numpy.save_file({TABLE: m}, path))),
    "npy": ("dense", _matrix(f"{TABLE}.npy", lambda m, path: np.save(path, m))),
    "npz": ("dense", _matrix("m.npz", lambda m, path: np.savez(path, embedding=m))),
    "PyTorch zip": ("dense", _matrix("m.pt", _save_torch)),
    "PyTorch DCP": ("dense", _matrix("dcp", _save_dcp)),
    "Keras HDF5": ("dense", _matrix("m.weights.h5", _save_keras)),
    "Parquet": ("int64", _parquet),
    "CSV": ("int64", _csv),
    "word2vec text": ("string", _word2vec_text),
    "word2vec binary": ("string", _word2vec_binary),
}


def formats(workload: Workload) -> Iterator[tuple[str, Workload, Writer]]:
    """Each format's name, the workload under the keys that it can hold, and its writer."""
    for name, (kind, write) in _FORMATS.items():
        yield name, replace(workload, kind=kind), write
