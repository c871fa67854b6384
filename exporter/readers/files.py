"""Files and directories, on this machine or behind an fsspec URL. Readers reach the source only through here."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path, PurePosixPath
from typing import BinaryIO

from kvexport.errors import CheckpointError


@dataclass(frozen=True)
class Location:
    """A path that may or may not exist. Failures to read it are CheckpointErrors that name it."""

    path: str

    @classmethod
    def parse(cls, source: str | os.PathLike[str]) -> Location:
        return cls(str(Path(source).expanduser().absolute()))

    def __str__(self) -> str:
        return self.path

    @property
    def name(self) -> str:
        return PurePosixPath(self.path).name

    @property
    def parent(self) -> Location:
        return Location(str(PurePosixPath(self.path).parent))

    def __truediv__(self, relative: str) -> Location:
        """A path below this directory. The name may come from a checkpoint, so it must stay inside."""
        path = PurePosixPath(relative)
        if path.is_absolute() or ".." in path.parts or "\0" in relative:
            raise CheckpointError(f"{self}: the checkpoint names {relative!r}, which is outside its directory")
        return Location(str(self.path / path))

    def is_file(self) -> bool:
        return os.path.isfile(self.path)  # noqa: PTH113

    def is_dir(self) -> bool:
        return os.path.isdir(self.path)  # noqa: PTH112

    def children(self) -> list[Location]:
        """Everything directly in this directory, hidden files too, sorted by name."""
        with self._naming_errors():
            return [Location(str(child)) for child in sorted(Path(self.path).iterdir())]

    @cached_property
    def size(self) -> int:
        with self._naming_errors():
            return Path(self.path).stat().st_size

    def stamp(self) -> str:
        """Changes whenever the file does. Never cached."""
        with self._naming_errors():
            status = Path(self.path).stat()
        return f"{status.st_size}:{status.st_mtime_ns}"

    @contextmanager
    def open(self) -> Iterator[BinaryIO]:
        """A seekable binary file."""
        with self._naming_errors(), Path(self.path).open("rb") as file:
            yield file

    def read(self, offset: int, size: int) -> bytes:
        """Exactly `size` bytes, checked against the file's length before anything is allocated."""
        self.require(offset, size, "the data")
        with self.open() as file:
            file.seek(offset)
            data = file.read(size)
        if len(data) != size:
            raise CheckpointError(f"{self} shrank while it was being read; export it once it is complete")
        return data

    def head(self, size: int) -> bytes:
        """The first bytes, or all there are; empty for anything but a file."""
        return self.read(0, min(size, self.size)) if self.is_file() else b""

    def require(self, offset: int, size: int, what: str) -> None:
        if offset < 0 or size < 0 or offset + size > self.size:
            raise CheckpointError(
                f"{self}: {what} takes bytes {offset} to {offset + size}, but the file has {self.size}. "
                "It is truncated or damaged; copy or save it again"
            )

    @contextmanager
    def _naming_errors(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise CheckpointError(f"{self}: cannot read it: {error.strerror or error}") from error
