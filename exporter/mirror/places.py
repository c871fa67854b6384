"""The two ends of a mirror. Both have a store's tree of files, and both are read through fsspec."""

from __future__ import annotations

import fcntl
import os
import shutil
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from http import HTTPStatus
from pathlib import Path
from typing import Any, TypeVar
from urllib.parse import unquote

import fsspec

from kvexport.backends.connect import DEFAULT_TIMEOUT, open_backend
from kvexport.backends.directory import draft_of, make_directory, write_atomically
from kvexport.backends.embedded import EmbeddedBackend
from kvexport.backends.errors import GoneError
from kvexport.checkpoints.remote import EXTRAS, WEB, without_secrets
from kvexport.checkpoints.remote_failures import explained, failed_condition, is_missing, retried
from kvexport.errors import OptionError, StoreError
from kvexport.names import is_name
from kvexport.versions.model import Address, Model

KINDS = ("lmdb", "rocksdb")
_MARKER_SUFFIX = ".kvexport-store"
_WHOLE_WRITES = ("s3", "s3a", "gs", "gcs", "abfs", "abfss", "az")  # These show a file only once all of it has arrived.

Files = dict[str, int]  # The size of each file of an object, by its path below `objects/`.
Result = TypeVar("Result")


class Place:
    """Paths are relative to its root. A model's `home` is the path of its directory."""

    def __init__(self, location: str, driver: Any, root: str) -> None:
        self.location, self._driver, self._root = location, driver, root.rstrip("/")

    def __str__(self) -> str:
        return self.location

    def kind(self) -> str | None:
        """Which store's files it holds; None if it is empty or missing."""
        entries = [name for name in self._children("") if name[0] != "." and name != "lost+found"]
        kind = next((kind for kind in KINDS if kind + _MARKER_SUFFIX in entries), None)
        if entries and not kind:
            raise StoreError(
                f"{self} is not a kvexport store and is not empty (it holds {entries[0]!r}). "
                "Check the address; a target must be new, empty or a mirror"
            )
        return kind

    def homes(self) -> dict[str, str]:
        homes = {entry.partition("+")[0]: f"models/{entry}" for entry in self._children("models")}
        return {model: home for model, home in homes.items() if is_name(model)}

    def catalog(self, home: str) -> bytes | None:
        with suppress(GoneError):
            return self.read(f"{home}/catalog")
        return None

    def inventory(self, home: str) -> dict[str, Files]:
        """Every object, finished or not."""
        objects: dict[str, Files] = {}
        with suppress(GoneError):
            found = self._ask(f"{home}/objects", lambda path: self._driver.find(path, detail=True))
            for path, info in found.items():
                if (file := path.rpartition(f"{home}/objects/")[2]) and not path.endswith("/objects"):
                    objects.setdefault(file.partition("/")[0], {})[file] = info["size"]
        return objects

    def read(self, path: str) -> bytes:
        return bytes(self._ask(path, self._driver.cat_file))

    def download(self, path: str, file: Path) -> None:
        self._ask(path, lambda path: self._driver.get_file(path, str(file)), "copy")

    def _children(self, path: str) -> list[str]:
        with suppress(GoneError):
            listed = {name.rstrip("/") for name in self._ask(path, lambda path: self._driver.ls(path, detail=False))}
            # Some tools mark a directory with an empty object.
            return sorted(name.rpartition("/")[2] for name in listed - {f"{self._root}/{path}".rstrip("/")})
        return []

    def _ask(self, path: str, request: Callable[[str], Result], verb: str = "read") -> Result:
        try:
            return retried(lambda: request(f"{self._root}/{path}".rstrip("/")))
        except Exception as error:  # Each driver has errors of its own.
            if is_missing(error) and verb != "write":
                raise GoneError(f"{self}/{path} is missing") from error
            raise StoreError(f"{self}/{path}: cannot {verb} it: {explained(error)}") from error


class Directory(Place):
    """A store on this machine, which servers may be reading."""

    def __init__(self, backend: EmbeddedBackend) -> None:
        self.backend = backend
        self.path = Path(unquote(backend.location.partition("://")[2])).resolve()
        super().__init__(f"{backend.driver.scheme}://{self.path}", fsspec.filesystem("file"), str(self.path))

    def kind(self) -> str | None:
        with self.backend.errors:
            self.backend.check_ownership()
        return super().kind()

    def model(self, name: str) -> Model:
        return Model(Address(self.backend.location, DEFAULT_TIMEOUT), self.backend, name)

    def claim(self, kind: str) -> None:
        if kind != self.backend.driver.scheme:
            raise _other_kind(self, kind, f"Give a new directory as {kind}://DIR")
        with self.backend.errors:
            self.backend.claim()

    @contextmanager
    def turn(self, home: str) -> Iterator[None]:
        """Mirrors take turns. The system frees the lock of one that is killed."""
        with self.backend.errors:
            self.backend.claim()
            make_directory(self.path / home / "objects")
            descriptor = os.open(self.path / home, os.O_RDONLY)
        try:
            with self.backend.errors:
                fcntl.flock(descriptor, fcntl.LOCK_EX)
            yield
        finally:
            os.close(descriptor)

    def swap_catalog(self, home: str, expected: bytes | None, new: bytes) -> bool:
        return self.backend.shelf(Path(home).name.partition("+")[0]).swap_catalog(expected, new)

    def inventory(self, home: str) -> dict[str, Files]:
        with self.backend.errors:  # A segment that was only just begun has no files.
            return {path.name: {} for path in (self.path / home).glob("objects/*")} | super().inventory(home)

    def write(self, path: str, data: bytes) -> None:
        with self.backend.errors:
            write_atomically(self.path / path, draft_of(self.path / path), [data], durable=True)

    def has(self, home: str, name: str) -> bool:
        with self.backend.errors:
            return (self.path / home / "objects" / name).exists()

    def remove(self, home: str, name: str, files: Files) -> None:
        path = self.path / home / "objects" / name
        with self.backend.errors, suppress(FileNotFoundError):
            shutil.rmtree(path) if path.is_dir() else path.unlink()


class Bucket(Place):
    """A prefix in object storage, or in anything else that fsspec can list and write."""

    def __init__(self, scheme: str, rest: str) -> None:
        if scheme in (*WEB, "hf") or "::" in rest:
            raise OptionError(f"a mirror cannot use this {scheme}:// URL. Give a store, or s3://BUCKET/PREFIX")
        if without_secrets(f"{scheme}://{rest}") != f"{scheme}://{rest}":
            raise OptionError(f"give the credentials and settings for {scheme}:// in the environment, not in the URL")
        if not rest.strip("/"):
            raise OptionError(f"{scheme}://{rest} names no bucket. Write {scheme}://BUCKET/PREFIX")
        try:
            driver, root = fsspec.url_to_fs(f"{scheme}://{rest}", use_listings_cache=False)
        except ImportError as error:
            fix = f"pip install 'kvexport[{EXTRAS[scheme]}]'" if scheme in EXTRAS else error
            raise StoreError(f"{scheme}:// needs another package: {fix}") from error
        super().__init__(f"{scheme}://{rest.rstrip('/')}", driver, root)
        self._is_s3, self._writes_whole = EXTRAS.get(scheme) == "s3", scheme in _WHOLE_WRITES
        self._has_conditions = self._is_s3
        self._catalogs: dict[str, tuple[str | None, bytes | None]] = {}  # The last of each home, and its ETag.

    def claim(self, kind: str) -> None:
        found = self.kind()
        if found is None:
            self.write(kind + _MARKER_SUFFIX, b"")
        elif found != kind:
            raise _other_kind(self, kind, "Give a new prefix")

    def turn(self, home: str) -> AbstractContextManager[None]:
        """Object storage has no lock that ends with its holder, so mirrors rely on `swap_catalog`."""
        return nullcontext()

    def catalog(self, home: str) -> bytes | None:
        """It is fetched only when it has changed."""
        try:
            tag = self._ask(f"{home}/catalog", self._driver.info).get("ETag")
        except GoneError:
            return None
        if not tag or self._catalogs.get(home, (None, None))[0] != tag:
            self._catalogs[home] = tag, super().catalog(home)
        return self._catalogs[home][1]

    def swap_catalog(self, home: str, expected: bytes | None, new: bytes) -> bool:
        """S3 compares and writes in one step. Where a service cannot, another writer can come between the two."""
        if self.catalog(home) != expected:
            return False
        for condition in self._conditions(self._catalogs[home][0] if expected is not None else None):
            try:
                self.write(f"{home}/catalog", new, **condition)
                return True
            except StoreError as error:
                if (found := self.catalog(home)) != expected:
                    return found == new
                failure, status = error, failed_condition(error.__cause__)
            if status == HTTPStatus.NOT_IMPLEMENTED and condition:
                self._has_conditions = False
                return self.swap_catalog(home, expected, new)
            if status is None:
                break
        raise failure

    def _conditions(self, tag: str | None) -> list[dict[str, str]]:
        """Ceph finds a true condition untrue while its ETag has quotes."""
        if not self._has_conditions:
            return [{}]
        return [{"IfMatch": tag}, {"IfMatch": tag.strip('"')}] if tag else [{"IfNoneMatch": "*"}]

    def write(self, path: str, data: bytes, **condition: str | None) -> None:
        self._put(path, lambda path: self._driver.pipe_file(path, data, **condition))

    def upload(self, file: Path, path: str) -> None:
        try:
            self._put(path, lambda path: self._driver.put_file(str(file), path))
        except StoreError as error:
            if file.exists():
                raise
            raise GoneError(f"{file} is missing") from error

    def remove(self, home: str, name: str, files: Files) -> None:
        for file in files:
            with suppress(GoneError):
                self._ask(f"{home}/objects/{file}", self._driver.rm_file, "remove")
        if not self._writes_whole and name not in files:
            with suppress(OSError):
                self._driver.rmdir(f"{self._root}/{home}/objects/{name}")

    def abort_uploads(self, home: str) -> None:
        """S3 keeps the parts of a killed upload out of sight, and they may hold rows that were since erased."""

        def abort(path: str) -> None:
            bucket, _, prefix = path.partition("/")
            for upload in [upload for upload in self._uploads(bucket) if upload["Key"].startswith(f"{prefix}/")]:
                which = {"Key": upload["Key"], "UploadId": upload["UploadId"]}
                self._driver.call_s3("abort_multipart_upload", Bucket=bucket, **which)

        if self._is_s3:
            self._ask(f"{home}/objects", abort, "clear unfinished uploads from")

    def _uploads(self, bucket: str) -> Iterator[dict[str, str]]:
        """Those of the whole bucket, since MinIO lists none under a prefix."""
        after: dict[str, str] = {}
        while True:
            page = self._driver.call_s3("list_multipart_uploads", Bucket=bucket, **after)
            yield from page.get("Uploads", [])
            if not page.get("IsTruncated"):
                return
            after = {"KeyMarker": page["NextKeyMarker"], "UploadIdMarker": page["NextUploadIdMarker"]}

    def _put(self, path: str, send: Callable[[str], object]) -> None:
        # A draft lies beside the objects, never in a segment, so that a later pass clears it away as it would one.
        draft = "/".join([self._root, *path.split("/")[:-1][:3], draft_of(Path(".draft")).name])

        def through_draft(path: str) -> None:
            self._driver.makedirs(path.rpartition("/")[0], exist_ok=True)
            send(draft)
            self._driver.mv(draft, path)

        self._ask(path, send if self._writes_whole else through_draft, "write")


def open_place(url: str) -> Directory | Bucket:
    """This does no I/O."""
    if not url:
        raise OptionError("the source and the target cannot be empty")
    scheme, separator, rest = url.partition("://")
    scheme = scheme.strip().lower()
    if separator and scheme in fsspec.available_protocols():
        return Bucket(scheme, rest)
    backend = open_backend(url)
    if not isinstance(backend, EmbeddedBackend):
        backend.close()
        raise OptionError(
            f"{backend.location} is a Redis store, and only LMDB and RocksDB stores can be mirrored. "
            "Use Redis's own replication, or move a version with `kvexport copy MODEL --store SOURCE --to TARGET`"
        )
    return Directory(backend)


def _other_kind(target: Place, kind: str, fix: str) -> StoreError:
    return StoreError(
        f"the source's kind is {kind}, and {target} is of another kind. {fix}, or convert with `kvexport copy`"
    )
