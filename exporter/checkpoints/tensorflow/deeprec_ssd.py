"""Rows that DeepRec's SSD tier leaves in files beside the bundle.

`PREFIX-NAME-ssd_record` is a bundle that lists each key's file and offset in `PREFIX-NAME-emb_files/`.
"""

import re
import tempfile
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from kvexport.checkpoints.arrays import RawArray, require_same_rows, side_by_side
from kvexport.checkpoints.checkpoint import BLOCK_BYTES, KeyedRows
from kvexport.checkpoints.files import Location
from kvexport.checkpoints.tensorflow.bundle import Bundle, Variable
from kvexport.checkpoints.tensorflow.contents import Contents
from kvexport.checkpoints.tensorflow.deeprec_rows import FREQS, VERSIONS, Batch, Shard
from kvexport.checkpoints.tensorflow.locate import suffixed
from kvexport.dtypes import Array
from kvexport.errors import CheckpointError

HEADER_BYTES = {"header-first": 16, "vectors-first": 0}  # Before a record's vector, by --ssd-layout.
STEP_MASK = (1 << 48) - 1  # The rest of a header's first word holds flags.
FLOAT32 = np.dtype(np.float32)


@dataclass(frozen=True)
class SsdRows:
    keys: Variable
    file_ids: Variable
    offsets: Variable
    files: dict[int, Location]
    header_bytes: int
    dim: int

    @property
    def rows(self) -> int:
        return self.keys.rows

    @property
    def statistics(self) -> Collection[str]:
        return (FREQS, VERSIONS) if self.header_bytes else ()

    def batches(self) -> Iterator[Batch]:
        """The list is in no order, so it is first split by file on disk; each file is then read front to back."""
        with tempfile.TemporaryDirectory(prefix="kvexport-") as scratch:
            for keys, ids, offsets in side_by_side((self.keys, self.file_ids, self.offsets), 0, self.rows):
                order = ids.argsort()
                for run in np.split(order, np.flatnonzero(np.diff(ids[order])) + 1):
                    with Path(scratch, str(ids[run[0]])).open("ab") as spill:
                        spill.write(np.stack([offsets[run], keys[run]], axis=1, dtype=np.int64).tobytes())
            for number, file in self.files.items():
                places = np.fromfile(Path(scratch, str(number)), np.int64).reshape(-1, 2)
                yield from self._read(file, *places[places[:, 0].argsort()].T)

    def _read(self, file: Location, offsets: Array, keys: Array) -> Iterator[Batch]:
        size = self.header_bytes + self.dim * FLOAT32.itemsize
        file.require(int(offsets[0]), int(offsets[-1]) - int(offsets[0]) + size, "the listed records")
        if (np.diff(offsets) < size).any():
            raise CheckpointError(f"{file}: records are listed less than {size} bytes apart. Check --ssd-layout")
        for run in np.split(np.arange(len(keys)), np.flatnonzero(np.diff(offsets // BLOCK_BYTES)) + 1):
            first, last = int(offsets[run[0]]), int(offsets[run[-1]])
            window = np.frombuffer(file.read(first, last - first + size), np.uint8)
            records = sliding_window_view(window, size)[offsets[run] - first]
            vectors = records[:, self.header_bytes :].copy().view(FLOAT32)
            header = records[:, : self.header_bytes].copy().view(np.int64)
            statistics = {VERSIONS: header[:, 0] & STEP_MASK, FREQS: header[:, 1]} if self.header_bytes else {}
            yield Batch(KeyedRows(keys[run], vectors), statistics)


def attach_side_files(contents: Contents, shards: dict[str, Shard]) -> None:
    """Give each EmbeddingVariable its rows on SSD, and add those that have no others."""
    pattern = re.compile(re.escape(contents.prefix.name) + r"-(.+)-(?:emb_files|ssd_record\.(?:index|data-.*))")
    labels = {match[1] for file in contents.prefix.parent.children() if (match := pattern.fullmatch(file.name))}
    for label in sorted(labels):
        stems = [stem for stem in shards if stem.replace("/", "_") == label]
        if not stems and re.match(r"\d+-", label):
            continue  # It belongs to PREFIX-STEP.
        if len(stems) > 1:
            raise CheckpointError(
                f"{contents.prefix}: the SSD files of {label!r} may be {stems[0]!r}'s or {stems[1]!r}'s"
            )
        stem = stems[0] if stems else re.sub(r"_(part_\d+)$", r"/\1", label)
        record = Bundle(suffixed(contents.prefix, f"-{label}-ssd_record"))
        contents.files += record.files
        keys, file_ids, offsets = (_numbers(record, name) for name in ("keys", "keys_file_id", "keys_offset"))
        if not stems:
            shards[stem] = _shard_without_bundle_rows(contents, stem, record)
        if keys.rows:
            require_same_rows(keys, file_ids)
            require_same_rows(keys, offsets)
            values = shards[stem].values
            if values.dtype != FLOAT32:
                raise CheckpointError(f"{record.index}: rows on SSD are float32, but {values.name!r} is {values.dtype}")
            header_bytes = _header_bytes(contents, record, keys.rows)
            files = _record_files(suffixed(contents.prefix, f"-{label}-emb_files"), file_ids)
            contents.files += files.values()
            shards[stem].cold = SsdRows(keys, file_ids, offsets, files, header_bytes, values.width)


def _numbers(record: Bundle, name: str) -> Variable:
    variable = record.variables.get(name)
    if variable is None or variable.dtype.kind != "i" or len(variable.shape) != 1:
        raise CheckpointError(f"{record.index} lacks the list of integers {name!r}. Save the checkpoint again")
    return variable


def _header_bytes(contents: Contents, record: Bundle, rows: int) -> int:
    layout = contents.options.ssd_layout
    if layout not in HEADER_BYTES:
        raise CheckpointError(
            f"{record.index} lists {rows} rows in SSD side files, which do not record their layout. Pass --ssd-layout "
            "header-first if your DeepRec has tensorflow/core/framework/embedding/value_ptr.h, else vectors-first"
            + (f"; {layout!r} is neither" if layout else "")
        )
    return HEADER_BYTES[layout]


def _record_files(directory: Location, file_ids: Variable) -> dict[int, Location]:
    files: dict[int, Location] = {}
    for block in file_ids.all_blocks():
        for number in set(np.unique(block).tolist()) - files.keys():
            files[number] = directory / f"{number}.emb"
            if not files[number].is_file():
                raise CheckpointError(f"{files[number]} is missing. Copy the whole checkpoint, with {directory.name}")
    return dict(sorted(files.items()))


def _shard_without_bundle_rows(contents: Contents, stem: str, record: Bundle) -> Shard:
    dim = contents.options.dim_of(re.sub(r"/part_\d+$", "", stem))
    if dim is None:
        raise CheckpointError(
            f"{record.index}: table {stem!r} is on SSD only, so nothing records its width. Pass --dim and --ssd-layout"
        )
    nothing = RawArray(stem, record.index, 0, np.dtype(np.int64), (0,))
    return Shard(nothing, RawArray(stem, record.index, 0, FLOAT32, (0, dim)), {FREQS: nothing, VERSIONS: nothing})
