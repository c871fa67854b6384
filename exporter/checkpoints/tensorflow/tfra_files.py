"""TFRA's `-keys` and `-values` files without their bundle: a directory of them, or one table by any of its files."""

import re
from collections import defaultdict
from typing import NamedTuple

from kvexport.checkpoints.files import Location
from kvexport.checkpoints.tensorflow.locate import suffixed
from kvexport.errors import CheckpointError

_FILE = re.compile(r"(.+)-(?:keys|values)(\.tmp)?")
_SHARD = re.compile(r"(.+)_mht_(\d{1,9})of(\d{1,9})(?:_rank(\d{1,9})_size(\d{1,9}))?")


class ShardFiles(NamedTuple):
    keys: Location
    values: Location


def recognise(source: Location) -> bool:
    if source.is_file() and not _FILE.fullmatch(source.name):
        return False
    directory, table = scope_of(source)
    stems = [stem for stem in _stems(directory) if table in (None, _table_of(stem))]
    return any(_SHARD.fullmatch(stem) or all(map(Location.is_file, _files(directory, stem))) for stem in stems)


def find_tables(directory: Location, only: str | None = None) -> dict[str, list[ShardFiles]]:
    """Each table's files, after checking that no shard or rank is missing."""
    stems = defaultdict(list)
    for stem in _stems(directory):
        stems[_table_of(stem)].append(stem)
    return {table: _complete(directory, table, group) for table, group in stems.items() if only in (None, table)}


def scope_of(source: Location) -> tuple[Location, str | None]:
    """The directory, and the one table in it that the source names, if it does."""
    if source.is_dir():
        return source, None
    match = _FILE.fullmatch(source.name)
    return source.parent, _table_of(match[1] if match else source.name)


def _stems(directory: Location) -> list[str]:
    files = directory.children() if directory.is_dir() else []
    # A leading dot marks what other tools leave behind, such as macOS's `._` files.
    return sorted({match[1] for file in files if (match := _FILE.fullmatch(file.name)) and file.name[0] != "."})


def _table_of(stem: str) -> str:
    match = _SHARD.fullmatch(stem)
    return match[1] if match else stem


def _files(directory: Location, stem: str) -> ShardFiles:
    return ShardFiles(directory / f"{stem}-keys", directory / f"{stem}-values")


def _complete(directory: Location, table: str, stems: list[str]) -> list[ShardFiles]:
    matches = [_SHARD.fullmatch(stem) for stem in stems]
    saves = {(match[3], match[5]) if match else None for match in matches}
    if len(saves) > 1:
        raise CheckpointError(
            f"{directory}: table {table!r} has files from saves with different numbers of shards or ranks. "
            "Remove those of the older save"
        )
    wanted = iter(stems)
    if save := saves.pop():
        count, size = save
        wanted = (
            f"{table}_mht_{shard + 1}of{count}" + (f"_rank{rank}_size{size}" if size else "")
            for rank, shard in (divmod(number, int(count)) for number in range(int(count) * int(size or 1)))
        )
    shards = []
    for stem in wanted:
        shards.append(_files(directory, stem))
        for file in shards[-1]:
            if suffixed(file, ".tmp").is_file():
                raise CheckpointError(f"{file}.tmp shows that the table is still being saved, or its save failed")
            if not file.is_file():
                raise CheckpointError(f"{file} is missing. Gather the files of every shard and rank in one directory")
    if len(shards) != len(stems):
        raise CheckpointError(
            f"{directory}: table {table!r} has {len(stems)} shards, but their names say {len(shards)}"
        )
    return shards
