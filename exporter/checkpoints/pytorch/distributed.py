"""torch.distributed.checkpoint, which TorchRec and FSDP write.

A pickled `.metadata` lists each tensor's chunks. Every chunk is a whole torch.save archive inside a `.distcp` file.
A save over an older one rewrites those files in place and replaces `.metadata` last, which holds no checksum of them.
"""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cache, cached_property
from pathlib import PurePosixPath
from typing import Any

from kvexport.boxes import Box
from kvexport.checkpoints.arrays import check_shape, shifted
from kvexport.checkpoints.checkpoint import Checkpoint, Slice, Stream, Tensor
from kvexport.checkpoints.entries import STEP_NAMES, Unreadable, checkpoint_of, is_optimizer_state, or_unreadable
from kvexport.checkpoints.file_times import (
    PAUSE,
    SAME_MOMENT,
    mixed,
    mixed_saves,
    newer_files,
    seconds_after,
    time_to_copy,
)
from kvexport.checkpoints.files import Location
from kvexport.checkpoints.options import ReadOptions
from kvexport.checkpoints.pytorch.containers import open_zip
from kvexport.checkpoints.pytorch.plain import containers_in
from kvexport.checkpoints.pytorch.tensors import numbers, step_in, tensors_in, torch_dtype, view_of
from kvexport.checkpoints.pytorch.unpickler import Object, Unpickler
from kvexport.checkpoints.shards import check_steps, shard_of
from kvexport.checkpoints.spans import Span
from kvexport.checkpoints.views import View
from kvexport.dtypes import DType
from kvexport.errors import CheckpointError
from kvexport.findings import Finding, hold

METADATA = re.compile(r"(__\d+)?\.metadata")  # Ranks that save without coordinating write one each.
DATA = re.compile(r"__\d+_\d+\.distcp")
MAX_EMPTY_CHUNKS = 100_000


def recognise(source: Location) -> bool:
    if source.is_dir():
        return any(map(_belongs, source.children()))
    return _belongs(source)


def read(source: Location, options: ReadOptions) -> Checkpoint:
    directory = source if source.is_dir() else source.parent
    indexes = _indexes(directory)
    contents = _Contents()
    for index in indexes:
        contents.add(index)
    check_steps(contents.steps)
    findings = [finding for index in indexes for finding in _check_times(contents, index)]
    if len(indexes) > 1 and None in contents.steps.values():  # Then only times show that the ranks saved together.
        findings += mixed_saves(list(contents.index_of), min(indexes, key=lambda index: index.modified or 0))

    found: list[Tensor | Unreadable] = []
    values: dict[str, Any] = {}
    # An optimizer's state_dict is known by its two keys, under whatever name it was saved.
    states = tuple(
        {name.partition("param_groups.")[0] + "state." for name in contents.others if "param_groups." in name}
    )
    for name, tensor in contents.tensors.items():
        found.append(tensor.entry(optimizer=name.startswith(states) or is_optimizer_state(name)))
    for name, span in contents.others.items():
        if "param_groups." not in name:  # There are very many of those, and they hold only settings.
            archive = or_unreadable(name, name.startswith(states) or is_optimizer_state(name), open_zip, span)
            if isinstance(archive, Unreadable):
                found.append(archive)
            else:
                values[name] = archive[0].root
                found += tensors_in(archive[0], name, root_name=name)
    files = [*indexes, *contents.index_of]
    checkpoint = checkpoint_of("PyTorch distributed checkpoint", found, files, _step(values), findings)
    checkpoint.containers = containers_in(values)
    return checkpoint


def _check_times(contents: _Contents, index: Location) -> list[Finding]:
    """A save rewrites files in place, which leaves their directory's time alone. A copy that creates them sets it."""
    files, directory = [file for file, its in contents.index_of.items() if its == index], index.parent
    newer = newer_files(files, index)
    lead = max((seconds_after(file, directory) for file in newer), default=0)
    if contents.saved_here and lead > 0 and seconds_after(index, directory) <= 0:
        if lead > time_to_copy(newer):
            raise CheckpointError(mixed(newer[0], index))
        if lead > PAUSE and seconds_after(directory, index) <= SAME_MOMENT:  # The index was the last to be created.
            return [hold(mixed(newer[0], index))]
    were_created = directory.modified is not None and abs(lead) <= time_to_copy(newer)
    return [] if were_created else mixed_saves(files, index)


def _indexes(directory: Location) -> list[Location]:
    files = {file.name: file for file in directory.children()}
    indexes = [file for name, file in files.items() if METADATA.fullmatch(name)]
    if not indexes:
        raise CheckpointError(
            f"{directory} has no .metadata: the save did not finish, or the copy left out this hidden file"
        )
    if indexes[0].name == ".metadata":
        del indexes[1:]
    for index in indexes:
        if draft := files.get(index.name + ".tmp"):
            raise CheckpointError(
                f"{draft} shows that a save over this checkpoint is running or was interrupted, so {index.name} "
                "describes older files. Save it again, to a new directory"
            )
    return indexes


def _step(values: dict[str, Any]) -> int | None:
    return step_in({name.rpartition(".")[2]: value for name, value in values.items() if name.count(".") < 2} | values)


def _is_saved_at(metadata: dict[str, Any], directory: Location) -> bool:
    """In newer releases, `.metadata` has the path that it was saved to, which may be a relative one."""
    about = metadata.get("storage_meta")
    path = about.fields().get("checkpoint_id") if isinstance(about, Object) else None
    parts = path.args if isinstance(path, Object) else (path,)
    if not directory.is_local or not all(isinstance(part, str) for part in parts):
        return False
    saved = PurePosixPath(*parts).parts
    return PurePosixPath(directory.path).parts[-len(saved) :] == saved


def _check_lengths(index: Location, spans: Iterable[Span]) -> None:
    """A file ends with its last chunk. One that is too short is refused when its spans are made."""
    ends: dict[Location, int] = defaultdict(int)
    for span in spans:
        ends[span.file] = max(ends[span.file], span.offset + span.size)
    for file, end in ends.items():
        if file.size != end:
            raise CheckpointError(
                f"{file} has {file.size} bytes, but {index.name} describes {end}; the files are damaged or from "
                "different saves. Save it again, to a new directory"
            )


def _belongs(file: Location) -> bool:
    if METADATA.fullmatch(file.name):
        return b"torch.distributed" in file.head(64)
    return DATA.fullmatch(file.name) is not None and file.is_file()


@dataclass
class _Chunk:
    """Its archive is opened only when it is read, since a large job has very many."""

    name: str
    dtype: DType
    box: Box
    copies: list[Span]

    def stream(self) -> Stream[Slice]:
        stream = Stream(
            rows=self.box.shape[0] if self.box.shape else 1,
            read=lambda: self._view.read(),
            read_range=lambda start, stop: self._view.read_range(start, stop),
            check=lambda: self._view.span.check(),
        )
        return shifted(stream, self.box.start)

    @cached_property
    def _view(self) -> View:
        view, *others = map(self._open, self.copies)
        if any(other.span.crc != view.span.crc for other in others):
            raise CheckpointError(
                f"{view.span.file.parent}: ranks saved different values as {self.name!r}{self.box}; "
                "save with use_collectives=True, or leave it out with --exclude"
            )
        return view

    def _open(self, span: Span) -> View:
        saved = open_zip(span)[0]
        view = view_of(self.name, saved.root, saved)
        if isinstance(view, Unreadable):
            raise CheckpointError(f"{span} {view.reason}")
        if (view.dtype, view.shape) != (self.dtype, self.box.shape):
            raise CheckpointError(
                f"{span} is {view.dtype} {list(view.shape)}, but .metadata says {self.dtype} {list(self.box.shape)}; "
                "the files are damaged or from different saves"
            )
        return view


@dataclass
class _Tensor:
    name: str
    dtype: Any  # A global such as torch.float32.
    shape: tuple[int, ...]
    chunks: dict[Box, list[Span]] = field(default_factory=lambda: defaultdict(list), compare=False)

    def entry(self, optimizer: bool) -> Tensor | Unreadable:
        dtype = torch_dtype(self.dtype)
        if dtype is None:
            return Unreadable(self.name, f"has the unsupported dtype {self.dtype.name}; save it as another", optimizer)
        streams = [_Chunk(self.name, dtype, box, self.chunks[box]).stream() for box in sorted(self.chunks)]
        return Tensor(self.name, dtype, self.shape, streams, optimizer)


@dataclass
class _Contents:
    tensors: dict[str, _Tensor] = field(default_factory=dict)
    others: dict[str, Span] = field(default_factory=dict)  # Values that are not tensors, though they may hold some.
    index_of: dict[Location, Location] = field(default_factory=dict)  # For each data file.
    steps: dict[Location, int | None] = field(default_factory=dict)  # By index.
    saved_here: bool = True

    def add(self, index: Location) -> None:
        with index.open() as file:
            metadata = Unpickler(file, str(index)).load().fields()
        spans = self._spans(index, metadata["storage_data"])
        _check_lengths(index, spans.values())
        self.saved_here &= _is_saved_at(metadata, index.parent)
        counters = (name for name, start in spans if start is None and name.rpartition(".")[2] in STEP_NAMES)
        self.steps[index] = _step({name: open_zip(spans[name, None])[0].root for name in counters})
        listed = 0
        for name, described in metadata["state_dict_metadata"].fields().items():
            if described.maker.endswith(".BytesStorageMetadata"):
                self.others.setdefault(name, spans[name, None])
                continue
            fields = described.fields()
            properties = fields["properties"]
            dtype = properties.state[0] if isinstance(properties.state, tuple) else properties.fields()["dtype"]
            stated = _Tensor(name, dtype, numbers(fields["size"]))
            check_shape(stated.shape, f"{index}: {name!r}")
            tensor = self.tensors.setdefault(name, stated)
            if tensor != stated:
                raise CheckpointError(f"{index} gives {name!r} another dtype or shape than an earlier rank does")
            listed += len(fields["chunks"])
            if listed > len(spans) + MAX_EMPTY_CHUNKS:
                raise CheckpointError(f"{index} lists {listed} chunks, but stores {len(spans)}. It is damaged")
            for chunk in fields["chunks"]:
                box = Box(numbers(chunk.fields()["offsets"]), numbers(chunk.fields()["sizes"]))
                if not box.size:
                    continue
                if Box((0,) * len(tensor.shape), tensor.shape).overlap(box) != box or (name, box.start) not in spans:
                    raise CheckpointError(
                        f"{index}: the chunk {box} of {name!r} {list(tensor.shape)} lies outside it or is stored "
                        "nowhere. The file is damaged; copy or save it again"
                    )
                tensor.chunks[box].append(spans[name, box.start])

    def _spans(self, index: Location, storage_data: Object) -> dict[tuple[str, tuple[int, ...] | None], Span]:
        """By a value's name, and where in it the chunk starts."""
        file_named = cache(lambda name: shard_of(index, name))
        spans = {}
        for key, info in storage_data.pairs():
            item, place = key.fields(), info.fields()
            if place.get("transform_descriptors"):
                raise CheckpointError(f"{index}: the data is compressed by an extension; save it without _extensions")
            name, path, start = item["fqn"], place["relative_path"], item.get("offset")
            if not isinstance(name, str) or not isinstance(path, str):
                raise TypeError("a name is not a string")
            span = Span(name, file_named(path), int(place["offset"]), int(place["length"]))
            spans[name, None if start is None else numbers(start)] = span
            self.index_of[span.file] = index
        return spans
