"""What the SOURCE of --keys names: something in the checkpoint, or a file."""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from kvexport.checkpoints.checkpoint import BLOCK_BYTES, Checkpoint, Tensor
from kvexport.checkpoints.files import URL, Location
from kvexport.checkpoints.options import GivenIds
from kvexport.errors import CheckpointError
from kvexport.wrappers import unwrapped


class IdFile(NamedTuple):
    location: Location
    selector: str | None = None  # What follows the colon.

    def files(self) -> list[Location]:
        if not self.location.is_dir():
            return [self.location]
        return [child for child in self.location.children() if not child.name.startswith((".", "_"))]


class Saved(NamedTuple):
    """A tensor, list or dict of the checkpoint itself."""

    name: str
    selector: str | None = None


IdSource = IdFile | Saved | GivenIds


def saved_in(checkpoint: Checkpoint, source: str) -> Saved | None:
    names = {entry.name: entry.short_name for entry in checkpoint.entries if isinstance(entry, Tensor)}
    names |= dict.fromkeys(checkpoint.containers)
    for name, selector in _splits(source, 0):
        found = [name] if name in names else [n for n, short in names.items() if name in (short, unwrapped(n))]
        if len(found) > 1:
            raise CheckpointError(f"--keys: {name!r} could be {found[0]!r} or {found[1]!r}; give the full name")
        if found:
            return Saved(found[0], selector)
    return None


def directory_of(checkpoint: Location) -> Location:
    return checkpoint if checkpoint.is_dir() else checkpoint.parent


def files_named(source: str, homes: Sequence[Location]) -> list[IdFile]:
    """What FILE or FILE:COLUMN may mean, best first: from the working directory, then from each of `homes`."""
    for path, selector in _splits(source, source.rfind("/") + 1):
        if found := [place for place in _places(path, homes) if place.is_file() or place.is_dir()]:
            return [IdFile(place, selector) for place in dict.fromkeys(found)]
    return []


def differ(one: IdFile, other: IdFile) -> bool:
    ours, theirs = one.files(), other.files()
    if [file.size for file in ours] != [file.size for file in theirs]:
        return True
    return any(
        a.read(offset, size) != b.read(offset, size)
        for a, b in zip(ours, theirs, strict=True)
        for offset in range(0, a.size, BLOCK_BYTES)
        for size in [min(BLOCK_BYTES, a.size - offset)]
    )


def _splits(source: str, after: int) -> Iterator[tuple[str, str | None]]:
    """Into a name and a selector, the longest name first, since a name may hold colons."""
    yield source, None
    for cut in reversed([colon.start() for colon in re.finditer(":", source) if colon.start() > after]):
        yield source[:cut], source[cut + 1 :]


def _places(path: str, homes: Sequence[Location]) -> list[Location]:
    places = [Location.parse(path)]
    if not URL.match(path) and not Path(path).expanduser().is_absolute():
        # The user wrote this path, so unlike one in a checkpoint it may lead out of the directory.
        places += [Location.parse(Path(home.path, path)) for home in homes if home.is_local]
        places += [home / path for home in homes if not home.is_local and ".." not in Path(path).parts]
    return places
