"""Files and directories, on this machine or behind an fsspec URL. Readers reach the source only through here."""

from __future__ import annotations

import errno
import io
import os
import re
import stat
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path, PurePosixPath
from typing import Any, BinaryIO

from kvexport.checkpoints.remote import RemoteFile, leaves_url, without_secrets
from kvexport.errors import CheckpointError, UnreachableError

URL = re.compile(r"[a-zA-Z][\w+.:-]+://")
READ_AHEAD = 1 << 20
# How NFS, SMB and FUSE mounts report a lost server.
MOUNT_FAILURES = {errno.EIO, errno.ESTALE, errno.ETIMEDOUT, errno.ENOTCONN, errno.EHOSTDOWN, errno.EHOSTUNREACH}


@dataclass(frozen=True)
class Location:
    """A path that may or may not exist. Failures to read it are CheckpointErrors that name it."""

    path: str  # Never for people: a URL may hold secrets, which `str()` and `repr()` leave out.
    _remote: RemoteFile | None = field(default=None, compare=False)

    def __post_init__(self) -> None:
        if self._remote is None and URL.match(self.path):
            object.__setattr__(self, "_remote", RemoteFile(self.path))

    @classmethod
    def parse(cls, source: str | os.PathLike[str] | Location) -> Location:
        if isinstance(source, Location):
            return cls(source.path)  # Afresh, since a Location remembers what it has seen.
        text = os.fspath(source).removeprefix("file://")
        if URL.match(text):
            return cls(text)
        path = Path(text).expanduser().absolute()
        return cls(str(path.resolve() if path.name == ".." else path))

    def pinned(self) -> Location:
        """For a branch of a repository, the commit that it now names. Anything else stays as it is."""
        return Location(self._remote.pinned_url()) if self._remote else self

    def __str__(self) -> str:
        return without_secrets(self.path)

    def __repr__(self) -> str:
        return f"Location({str(self)!r})"

    @property
    def is_local(self) -> bool:
        return self._remote is None

    @property
    def name(self) -> str:
        return self._remote.name if self._remote else self._pure_path.name

    @property
    def stem(self) -> str:
        return PurePosixPath(self.name).stem

    @property
    def parent(self) -> Location:
        return self._at(self._pure_path.parent)

    def __truediv__(self, relative: str) -> Location:
        """A path below this directory. The name may come from a checkpoint, so it must stay inside."""
        path = PurePosixPath(relative)
        if path.is_absolute() or ".." in path.parts or "\0" in relative or (self._remote and leaves_url(relative)):
            raise CheckpointError(f"{self}: the checkpoint names {relative!r}, which is outside its directory")
        child = self._at(self._pure_path / path)
        if self.is_local and not _stays_inside(child.path, self.path):
            raise CheckpointError(
                f"{child} is a link that leads outside the checkpoint's directory. "
                "Pass the directory that holds the real files, or copy them in"
            )
        return child

    def is_file(self) -> bool:
        return self._remote.info.get("type") == "file" if self._remote else os.path.isfile(self.path)  # noqa: PTH113

    def is_dir(self) -> bool:
        return self._remote.info.get("type") == "directory" if self._remote else os.path.isdir(self.path)  # noqa: PTH112

    def require_access(self) -> None:
        """Call it before reporting a file as missing: one that a server refuses looks the same."""
        if self._remote:
            self._remote.require_access()

    def children(self) -> list[Location]:
        """Everything directly in this directory, hidden files too, sorted by name."""
        if self._remote:
            return [Location(child.url, child) for child in self._remote.children()]
        with self._naming_errors():
            return [Location(str(child)) for child in sorted(Path(self.path).iterdir())]

    @cached_property
    def size(self) -> int:
        with self._naming_errors():
            return self._remote.size if self._remote else Path(self.path).stat().st_size

    @cached_property
    def modified(self) -> float | None:
        """Seconds since 1970, if the file system tells."""
        with self._naming_errors():
            return self._remote.modified if self._remote else Path(self.path).stat().st_mtime

    def stamp(self) -> str:
        """Changes whenever the file does. Never cached."""
        if self._remote:
            return self._remote.stamp()
        with self._naming_errors():
            status = Path(self.path).stat()
        return f"{status.st_size}:{status.st_mtime_ns}"

    @contextmanager
    def open(self) -> Iterator[BinaryIO]:
        """A seekable binary file."""
        if self._remote:
            yield io.BufferedReader(RangeFile(self.read, self.size), READ_AHEAD)
            return
        with self._naming_errors():
            if not stat.S_ISREG(Path(self.path).stat().st_mode):  # Opening a pipe would wait for ever.
                raise CheckpointError(f"{self} is not a regular file")
            with Path(self.path).open("rb") as file:
                yield file

    def read(self, offset: int, size: int) -> bytes:
        """Exactly `size` bytes, checked against the file's length before anything is allocated."""
        self.require(offset, size, "the data")
        data = (self._remote.read if self._remote else self._read)(offset, size)
        if len(data) != size:
            raise CheckpointError(f"{self} shrank while it was being read; export it once it is complete")
        return data

    def read_all(self, limit: int) -> bytes:
        """A whole file that describes a checkpoint, and so should be small."""
        if self.size > limit:
            raise CheckpointError(f"{self} has {self.size} bytes; the limit for such a file is {limit}")
        return self.read(0, self.size)

    def head(self, size: int) -> bytes:
        """The first bytes, or all there are; empty for anything but a file."""
        return self.read(0, min(size, self.size)) if self.is_file() else b""

    def require(self, offset: int, size: int, what: str) -> None:
        if offset < 0 or size < 0 or offset + size > self.size:
            raise CheckpointError(
                f"{self}: {what} takes bytes {offset} to {offset + size}, but the file has {self.size}. "
                "It is truncated or damaged; copy or save it again"
            )

    @property
    def _pure_path(self) -> PurePosixPath:
        return self._remote.path if self._remote else PurePosixPath(self.path)

    def _at(self, path: PurePosixPath) -> Location:
        """Another path on the same file system."""
        return Location(self._remote.url_of(path) if self._remote else str(path))

    def _read(self, offset: int, size: int) -> bytes:
        with self.open() as file:
            file.seek(offset)
            return file.read(size)

    @contextmanager
    def _naming_errors(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            kind = UnreachableError if error.errno in MOUNT_FAILURES else CheckpointError
            raise kind(f"{self}: cannot read it: {error.strerror or error}") from error


def _stays_inside(path: str, directory: str) -> bool:
    target, home = Path(os.path.realpath(path)), Path(os.path.realpath(directory))
    allowed = [home]
    # A Hugging Face cache fills REPOSITORY/snapshots/REVISION/ with links to the blobs of the repository or the cache.
    for repository in (folder.parent for folder in home.parents if folder.name == "snapshots"):
        allowed.append(repository / "blobs")
        if repository.name.startswith("models--"):
            allowed.append(repository.parent / "blobs")
    return any(target.is_relative_to(folder) for folder in allowed)


class RangeFile(io.RawIOBase):
    """A seekable file made from a function that reads (offset, size). It never asks for bytes past the end."""

    def __init__(self, read: Callable[[int, int], bytes], size: int) -> None:
        self._read_at, self._size, self._position = read, size, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        position = offset + (0, self._position, self._size)[whence]
        if position < 0:
            raise OSError("cannot seek to before the start of the file")
        self._position = position
        return position

    def read(self, size: int = -1) -> bytes:
        left = self._size - self._position
        size = left if size < 0 else min(size, left)
        data = self._read_at(self._position, size) if size > 0 else b""
        self._position += len(data)
        return data

    def readall(self) -> bytes:
        return self.read()

    def readinto(self, buffer: Any) -> int:
        target = memoryview(buffer).cast("B")
        data = self.read(len(target))
        target[: len(data)] = data
        return len(data)
