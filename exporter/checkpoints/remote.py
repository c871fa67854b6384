"""Files in object storage, read through fsspec by ranges, with retries."""

from __future__ import annotations

import re
from collections.abc import Callable
from dataclasses import dataclass, field
from datetime import datetime
from functools import cached_property
from pathlib import Path, PurePosixPath
from typing import Any, TypeVar
from urllib.parse import quote, unquote

from kvexport.checkpoints import hub
from kvexport.checkpoints.remote_failures import explained, is_missing, is_refusal, retried
from kvexport.errors import CheckpointError, UnreachableError

WEB = ("http", "https")
EXTRAS = {"s3": "s3", "s3a": "s3", "gs": "gcs", "gcs": "gcs", "hf": "hf", "http": "http", "https": "http"}
# What the various stores call the fields that change with an object's content.
VERSION_FIELDS = (
    *("ETag", "etag", "generation", "blob_id", "tree_id"),
    *("LastModified", "Last-Modified", "last_modified", "mtime", "created"),
)
URL_PARTS = re.compile(
    r"(?P<scheme>.*?)://(?:(?P<login>[^/?@]*|[^/?@:]*:(?!\d+/)[^?@]*)@)?(?P<host>[^/?]*)(?P<path>[^?]*)(?P<query>.*)",
    re.DOTALL,
)
_CONTAINER = r"(?:(?<=abfs:/)|(?<=abfss:/)|(?<=az:/))/?[^/:]*@"  # Azure writes container@account.
LOGIN = re.compile(rf"(?<=:/)(?!{_CONTAINER})(/?)(?:[^/?]*|[^/?@:]*:(?!\d+/)[^?@]*)@")
NOT_IN_URLS = re.compile(r"[^!-~]+|%(?![0-9A-Fa-f]{2})")

Result = TypeVar("Result")


@dataclass
class RemoteFile:
    """Asks the store about itself once, because every reader in turn looks at the source."""

    url: str = field(repr=False)
    refusal: str | None = None  # What the server said in place of `info`.

    def __str__(self) -> str:
        return without_secrets(self.url)

    @property
    def scheme(self) -> str:
        return self._url["scheme"]

    @property
    def name(self) -> str:
        return hub.repository_name(self.url) or self.path.name

    def pinned_url(self) -> str:
        """A URL whose content cannot change, where the store has such URLs."""
        return self._ask(lambda store, path: self._pinned) if self.scheme == "hf" else self.url

    def children(self) -> list[RemoteFile]:
        children = {}
        for info in self._ask(lambda store, path: store.ls(path, detail=True)):
            name = info["name"].rstrip("/")
            if name != self._store[1].rstrip("/"):  # Some tools mark a directory with an empty object.
                child = RemoteFile(self.url_of(self.path / name.rpartition("/")[2]))
                if info.get("size") is not None:
                    child.info = info  # Saves a request for each child.
                children[child.path.name] = child
        return [children[name] for name in sorted(children)]

    @cached_property
    def size(self) -> int:
        self.require_access()
        if not self.info:
            raise CheckpointError(f"{self}: cannot read it: no such object")
        if self.info.get("size") is None:
            raise CheckpointError(f"{self}: the server does not tell its size; download it first")
        return int(self.info["size"])

    @cached_property
    def modified(self) -> float | None:
        time = self.info.get("LastModified") or self.info.get("last_modified") or self.info.get("mtime")
        return time.timestamp() if isinstance(time, datetime) else time if isinstance(time, int | float) else None

    def stamp(self) -> str:
        info = RemoteFile(self.url)._ask(lambda store, path: store.info(path))
        return f"{info.get('size')}:{next((info[field] for field in VERSION_FIELDS if info.get(field)), '')}"

    @cached_property
    def _url(self) -> dict[str, str]:
        match = URL_PARTS.fullmatch(self.url)
        assert match
        return match.groupdict("")

    @property
    def path(self) -> PurePosixPath:
        return PurePosixPath(self._url["path"] or "/")

    def url_of(self, path: PurePosixPath) -> str:
        login = self._url["login"] and self._url["login"] + "@"
        return f"{self._url['scheme']}://{login}{self._url['host']}{path}{self._url['query']}"

    def read(self, offset: int, size: int) -> bytes:
        def fetch(store: Any, path: str) -> bytes:
            exactly = {"cache_type": "none"} if self.scheme == "hf" else {}  # That driver would read 5 MiB ahead.
            data: bytes = store.cat_file(path, start=offset, end=offset + size, **exactly)
            if len(data) != size:
                raise OSError(f"asked for {size} bytes at {offset} and got {len(data)}")
            return data

        return self._ask(fetch) if size else b""

    def upload(self, file: Path) -> None:
        self._ask(lambda store, path: store.put_file(str(file), path), "write")

    def remove(self) -> None:
        self._ask(lambda store, path: store.rm_file(path), "remove")

    @cached_property
    def info(self) -> dict[str, Any]:
        """Empty if there is no such object.

        Also if the server refuses: readers try names beside the source, which a signed URL does not cover.
        """
        if hub.is_above_repositories(self.url):
            return {}
        try:
            return dict(self._retried(lambda store, path: store.info(path)))
        except Exception as error:
            if is_missing(error):
                return {}
            if not is_refusal(error):
                raise self._failure(error, "read") from None
            self.refusal = str(self._failure(error, "read"))
            return {}

    def require_access(self) -> None:
        if not self.info and self.refusal:
            raise UnreachableError(self.refusal)

    @cached_property
    def _pinned(self) -> str:
        import fsspec

        return hub.pinned(self.url, fsspec.filesystem("hf"))

    @property
    def _store(self) -> tuple[Any, str]:
        """The driver, which fsspec keeps between calls, and its name for this object."""
        import fsspec

        if self._url["login"] and self.scheme in EXTRAS and self.scheme not in WEB:
            raise CheckpointError(f"{self}: give the credentials in the environment, not in the URL")
        try:
            if self.scheme in WEB:
                return _web_driver(), self._url_to_send()
            if self.scheme == "hf":  # Its driver always remembers listings, which is right only for a commit.
                driver = fsspec.filesystem("hf", skip_instance_cache=not hub.REPOSITORY_URL.fullmatch(self.url))
                return driver, self._pinned.removeprefix("hf://")
            # A remembered listing would hide a changed or newly finished checkpoint.
            store, path = fsspec.url_to_fs(self.url, use_listings_cache=False)
        except ImportError as error:
            fix = f"pip install 'kvexport[{EXTRAS[self.scheme]}]'" if self.scheme in EXTRAS else error
            raise CheckpointError(f"{self}: {self.scheme}:// needs another package: {fix}") from error
        return store, path

    def _url_to_send(self) -> str:
        """Only what cannot stand in a URL is escaped, since a signature covers the rest as it is."""
        rest = self._url["path"] + self._url["query"]
        return self.url.removesuffix(rest) + NOT_IN_URLS.sub(lambda found: quote(found[0]), rest)

    def _ask(self, request: Callable[[Any, str], Result], verb: str = "read") -> Result:
        try:
            return self._retried(request)
        except Exception as error:  # Drivers' errors quote the URL, so they are not chained.
            raise self._failure(error, verb) from None

    def _retried(self, request: Callable[[Any, str], Result]) -> Result:
        def attempt() -> Result:
            try:
                return request(*self._store)
            except FileNotFoundError as error:
                if self.scheme in WEB and error.__cause__:  # That driver reports every failure as a missing file.
                    raise error.__cause__ from error.__cause__.__cause__
                raise

        return retried(attempt)

    def _failure(self, error: Exception, verb: str) -> CheckpointError:
        if isinstance(error, CheckpointError):
            return error
        kind = CheckpointError if is_missing(error) else UnreachableError
        return kind(f"{self}: cannot {verb} it: {self._scrubbed(explained(error))}")

    def _scrubbed(self, text: str) -> str:
        text = re.sub(r"\?[^\s'\"]+", "", text)
        for secret in filter(None, (self._url["login"], self._url["login"].partition(":")[2])):
            text = text.replace(secret, "***").replace(unquote(secret), "***")
        return text


def without_secrets(text: str) -> str:
    """A source as people may see it. That covers URLs that are chained, or that `Path` has robbed of a slash."""
    if not re.search(r"(^|[\s/:=])[a-zA-Z][\w+.-]+:/", text):
        return text
    return LOGIN.sub(r"\1", text).partition("?")[0]


def leaves_url(name: str) -> bool:
    """fsspec takes "::" for the start of another URL, and a web server decodes "%2e%2e"."""
    return "::" in name or ".." in PurePosixPath(unquote(name)).parts


def _web_driver() -> Any:
    """One that sends URLs as they are given, also those that it is redirected to."""
    import fsspec

    settings = fsspec.config.conf.get("http", {}) | fsspec.config.conf.get("https", {})
    client = settings.get("client_kwargs", {}) | {"requote_redirect_url": False}
    return fsspec.filesystem("http", encoded=True, client_kwargs=client)
