"""lmdb-embeddings. It takes only words as keys, and is given raw bytes for values, which beats both its serializers."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from lmdb_embeddings.reader import LmdbEmbeddingsReader  # type: ignore[import-untyped]
from lmdb_embeddings.writer import LmdbEmbeddingsWriter  # type: ignore[import-untyped]

from benchmarks.workload import Lookup
from kvexport.dtypes import Array


def write(directory: Path, words: list[str], vectors: Array) -> None:
    LmdbEmbeddingsWriter(zip(words, vectors, strict=True), serializer=np.ndarray.tobytes).write(str(directory))


@contextmanager
def reader(directory: Path) -> Iterator[Lookup]:
    words = LmdbEmbeddingsReader(str(directory), unserializer=bytes)

    def lookup(keys: Array) -> Array:
        rows = map(words.get_word_vector, map(str, keys.tolist()))
        return np.frombuffer(b"".join(rows), np.float32).reshape(len(keys), -1)

    with words.environment:
        yield lookup
