"""Models laid out as Hugging Face does: one file, or numbered shards with an index, in a directory."""

import json
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

from kvexport.checkpoints.checkpoint import Checkpoint, SavedEntry
from kvexport.checkpoints.file_times import mixed_shards
from kvexport.checkpoints.files import Location
from kvexport.errors import CheckpointError
from kvexport.findings import note

MAX_INDEX_BYTES = 64 << 20
INDEX_SUFFIX = ".index.json"
SHARD_NUMBER = re.compile(r"-(\d{1,6})-of-(\d{1,6})(?=\.)")
OTHER_CHECKPOINT = re.compile(  # But not the same model in another format, nor a trainer's state.
    r"(?!\.|pytorch_model|tf_model|rust_model|training_args|optimizer|scheduler|scaler|rng_state)"
    r".*\.(safetensors|bin|pt|pth|ckpt|npy|npz|keras|h5|parquet)"
)


@dataclass(frozen=True)
class ShardedFormat:
    suffix: str
    usual_names: tuple[str, ...]  # A file of such a name is a directory's model, whatever lies beside it.
    read_file: Callable[[Location], Checkpoint]

    def recognise(self, source: Location) -> bool:
        """Whether this is an index, or a directory with one model of this format."""
        if source.is_dir():
            return len(self._models(source)) == 1
        if not source.name.endswith(".json") or not source.is_file():
            return False
        head = source.head(1 << 16)
        return self.suffix + "." in source.name or (b'"weight_map"' in head and f'{self.suffix}"'.encode() in head)

    def read(self, source: Location) -> Checkpoint:
        if source.is_dir():
            return self._read_directory(source)
        if source.name.endswith(".json"):
            return self._read_index(source)
        checkpoint = self.read_file(source)
        if (number := SHARD_NUMBER.search(source.name)) and int(number[2]) > 1:
            checkpoint.findings.append(
                note(f"{source.name} is one of {int(number[2])} shards; pass its directory to export the whole model")
            )
        return checkpoint

    def _models(self, directory: Location) -> dict[str, list[Location]]:
        """The files of each model, under the name that it would have unsharded."""
        models: dict[str, list[Location]] = {}
        for file in directory.children():
            name = SHARD_NUMBER.sub("", file.name.removesuffix(INDEX_SUFFIX))
            is_model = name != file.name or name in self.usual_names
            if is_model and name.endswith(self.suffix) and not name.startswith("."):
                models.setdefault(name, []).append(file)
        return models

    def _read_directory(self, directory: Location) -> Checkpoint:
        models = self._models(directory)
        if len(models) != 1:
            raise CheckpointError(f"{directory} holds {len(models)} {self.suffix} models; pass one file or index")
        [(name, files)] = models.items()
        by_name = {file.name: file for file in files}
        if (
            name + INDEX_SUFFIX in by_name
            and name in by_name
            and name not in _shard_names(by_name[name + INDEX_SUFFIX])
        ):
            raise CheckpointError(f"{directory} holds both {name} and {name}{INDEX_SUFFIX}; pass the one you mean")
        if name + INDEX_SUFFIX in by_name:
            checkpoint = self._read_index(by_name[name + INDEX_SUFFIX])
        else:
            _require_all_shards(files)
            checkpoint = merged([self.read_file(file) for file in files])
            checkpoint.findings += mixed_shards(files, files[-1])
        read = {file.name for file in checkpoint.files}
        others = [f.name for f in directory.children() if f.name not in read and OTHER_CHECKPOINT.fullmatch(f.name)]
        if others:
            checkpoint.findings.append(note(f"read {name}, but not {', '.join(others)}; pass a file to export it"))
        return checkpoint

    def _read_index(self, index: Location) -> Checkpoint:
        homes = weight_map(index)
        shards = {name: self.read_file(shard_of(index, name)) for name in _shard_names(index)}
        held = {(name, entry.name) for name, shard in shards.items() for entry in shard.entries}
        for tensor, name in homes.items():
            if (name, tensor) not in held:
                raise CheckpointError(
                    f"{index} puts {tensor!r} in {name}, which does not hold it; the files are from different saves"
                )
        checkpoint = merged(list(shards.values()))
        checkpoint.findings += mixed_shards(checkpoint.files, index)
        checkpoint.files = [index, *checkpoint.files]
        return checkpoint


def weight_map(index: Location) -> dict[str, Any]:
    try:
        homes = json.loads(index.read_all(MAX_INDEX_BYTES))["weight_map"]
    except (json.JSONDecodeError, UnicodeDecodeError, KeyError, TypeError) as error:
        raise CheckpointError(f"{index} is not JSON with a weight_map ({error}); copy or save it again") from error
    if not isinstance(homes, dict) or not homes:
        raise CheckpointError(f"{index} has a weight_map that names no shards; copy or save it again")
    return homes


def shard_of(index: Location, name: str) -> Location:
    shard = index.parent / name
    shard.require_access()
    if not shard.is_file():
        raise CheckpointError(f"{index} names the shard {name}, which is missing; copy the whole directory")
    return shard


def merged(shards: list[Checkpoint]) -> Checkpoint:
    check_steps({shard.files[0]: shard.step for shard in shards})
    entries: list[SavedEntry] = []
    homes: dict[str, Location] = {}
    for shard in shards:
        for entry in shard.entries:
            if homes.setdefault(entry.name, shard.files[0]) != shard.files[0]:
                raise CheckpointError(
                    f"{entry.name!r} is in both {homes[entry.name]} and {shard.files[0].name}; "
                    "the files are from different saves"
                )
            entries.append(entry)
    files = [file for shard in shards for file in shard.files]
    findings = [finding for shard in shards for finding in shard.findings]
    key_maps = [key_map for shard in shards for key_map in shard.key_maps]
    return replace(shards[0], entries=entries, files=files, findings=findings, key_maps=key_maps)


def check_steps(steps: Mapping[Location, int | None]) -> None:
    """Files of one save that record a step record the same one."""
    file_at = {step: file for file, step in steps.items() if step is not None}
    if len(file_at) > 1:
        (step, file), (other_step, other), *_ = file_at.items()
        raise CheckpointError(
            f"{file} is of step {step}, but {other.name} of step {other_step}; the files are from different saves. "
            "Save it again, to a new directory"
        )


def _shard_names(index: Location) -> list[str]:
    return sorted(set(map(str, weight_map(index).values())))


def _require_all_shards(files: list[Location]) -> None:
    numbers = [(int(found[1]), int(found[2])) for file in files if (found := SHARD_NUMBER.search(file.name))]
    count = len(files)
    complete = [[(first + n, count) for n in range(count)] for first in (0, 1)]
    if numbers and sorted(numbers) not in complete:
        raise CheckpointError(
            f"{files[0].parent}: shards are missing, or are from different saves: it has no index, and holds "
            + ", ".join(file.name for file in files[:20])
        )
