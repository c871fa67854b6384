"""One model in a store: its catalog and manifests."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import lru_cache, reduce
from typing import Any, NamedTuple, TypeVar

from kvexport.backends.connect import open_backend
from kvexport.backends.contract import Backend, Shelf
from kvexport.errors import ConflictError, NotFoundError, StoreError
from kvexport.format import envelope
from kvexport.format.amendments import amended, amendment
from kvexport.format.catalog import Catalog, Version
from kvexport.format.manifest import Manifest
from kvexport.names import check_name
from kvexport.versions.events import record_moves

MAX_CHAIN = 1024  # Of manifests that amend each other. Compaction ends a chain long before.
_ATTEMPTS = 50  # A stream may prune all the time, and a version be damaged nonetheless.

Result = TypeVar("Result")


class Address(NamedTuple):
    """All that another process needs to open a store as this one did. The URL may hold a password."""

    url: str
    timeout: float


class Stored(NamedTuple):
    """A manifest, and the blobs that it is read from."""

    manifest: Manifest
    chain: tuple[str, ...]  # Its own, the one that it amends, and so on.

    @property
    def name(self) -> str:
        return self.chain[0]

    @property
    def is_amendment(self) -> bool:
        return len(self.chain) > 1

    def requires(self) -> tuple[str, ...]:
        return self.manifest.requires() + (envelope.AMENDMENTS,) * self.is_amendment

    def objects(self) -> set[str]:
        return self.manifest.objects().union(self.chain)


class Model:
    """It can be sent to another process, which opens the store again."""

    def __init__(self, address: Address, backend: Backend, name: str) -> None:
        self.address = address
        self.backend = backend
        self.name = check_name(name, "model")
        self.shelf = backend.shelf(name)
        self._memory = _memory_of(address.url, name)

    def __reduce__(self) -> tuple[Any, ...]:
        return _reopen, (self.address, self.name)

    def __str__(self) -> str:
        return f"model {self.name!r} in {self.backend.location}"

    def catalog(self) -> Catalog:
        return self._decode(self.shelf.catalog())

    def update(self, change: Callable[[Catalog], Result], command: str = "") -> Result:
        """Change the catalog in one atomic step. `change` runs again if another process got there first.

        The labels that it moves are recorded under the `command`.
        """
        while True:
            before = self.shelf.catalog()
            catalog = self._decode(before)
            unchanged = catalog.copy()
            result = change(catalog)
            if catalog == unchanged:
                return result
            record_moves(catalog, unchanged.labels, command)
            if self.shelf.swap_catalog(before, after := envelope.pack(catalog, catalog.requires())):
                self._memory.catalog = after, catalog.copy()
                return result

    def steadily(self, read: Callable[[Catalog], Result]) -> Result:
        """For a reader without a lease. It runs again if it fails while a version is rewritten or pruned."""
        for _ in range(_ATTEMPTS - 1):
            catalog = self.catalog()
            try:
                return read(catalog)
            except StoreError as error:
                if isinstance(error, ConflictError) or set(catalog.versions) <= set(self.catalog().versions):
                    raise
        return read(self.catalog())

    def manifest(self, version: Version) -> Manifest:
        return self.stored(version).manifest

    def stored(self, version: Version) -> Stored:
        """Its own blob is always read, so that a version that is gone or damaged says so."""
        what, recent = f"the manifest of version {version.number} of {self}", self._memory.manifests
        chain, documents = [version.manifest], [envelope.load(self.shelf, version.manifest, Manifest, what)]
        base, known = None, {stored.name: stored for stored in recent.copy()}
        while (name := documents[-1].amends) and not (base := known.get(name)):
            chain.append(name)
            documents.append(envelope.load(self.shelf, name, Manifest, f"a part of {what}"))
        manifest = reduce(amended, reversed(documents), base.manifest) if base else reduce(amended, reversed(documents))
        stored = Stored(manifest.linked(), (*chain, *(base.chain if base else ())))
        if version.streamed and stored.name not in known:
            recent.append(stored)
        return stored

    def objects(self, version: Version, known: set[str]) -> Iterator[str]:
        """All that its chain of manifests names, but for the `known` manifests, which those that are read join."""
        name: str | None = version.manifest
        while name and name not in known:
            known.add(name)
            read = _named_by if version.streamed else _named_by.__wrapped__
            yield name
            name, objects = read(_Blob(name, self.shelf, f"the manifest of version {version.number} of {self}"))
            yield from objects

    def head(self) -> tuple[Version, Manifest] | None:
        return self.steadily(lambda catalog: (head, self.manifest(head)) if (head := catalog.head()) else None)

    def store_manifest(self, name: str, manifest: Manifest, base: Stored | None = None) -> Stored:
        """With a base, only what differs from that is stored, and the base stays for as long as this does."""
        document = manifest.linked(to_log=False)
        if base and len(base.chain) < MAX_CHAIN:
            document = amendment(document, base.manifest.linked(to_log=False), base.name)
        stored = Stored(manifest, (name, *(base.chain if base and document.amends else ())))
        self.shelf.put(name, [envelope.pack(document, stored.requires())])
        return stored

    def require(self, catalog: Catalog) -> Catalog:
        if not catalog.versions:
            raise NotFoundError(f"there is no {self}", "model")
        return catalog

    def version(self, catalog: Catalog, wanted: int | str) -> Version:
        version = self.require(catalog).find(wanted)
        if version is None:
            numbers = ", ".join(str(version.number) for version in catalog.versions[-10:])
            raise NotFoundError(
                f"model {self.name!r} has no version {wanted!r:.140}; its newest versions are {numbers} "
                f"and its labels are {', '.join(catalog.labels) or 'none (promote a version)'}",
                "version",
            )
        return version

    def _decode(self, data: bytes | None) -> Catalog:
        if data is None:
            return Catalog()
        if (last := self._memory.catalog) is None or last[0] != data:
            last = self._memory.catalog = data, envelope.unpack(data, Catalog, f"the catalog of {self}")
        return last[1].copy()


@dataclass
class _Memory:
    """What was last read of one model."""

    # It is read far more often than it changes, and a stream's lists many versions.
    catalog: tuple[bytes, Catalog] | None = None
    # The next streamed manifest is likely to amend one of these.
    manifests: deque[Stored] = field(default_factory=lambda: deque(maxlen=4))


@lru_cache(maxsize=1024)
def _memory_of(url: str, model: str) -> _Memory:
    return _Memory()


@dataclass(frozen=True)
class _Blob:
    name: str  # It is random, and the blob never changes.
    shelf: Shelf = field(compare=False)
    what: str = field(compare=False)


@lru_cache(maxsize=4 * MAX_CHAIN)
def _named_by(blob: _Blob) -> tuple[str | None, tuple[str, ...]]:
    """What a manifest amends, and its own objects. Each sweep of a streamed model asks that of a thousand."""
    document = envelope.load(blob.shelf, blob.name, Manifest, blob.what)
    return document.amends, tuple(document.objects())


_shared_backend = lru_cache(maxsize=1)(open_backend)


def _reopen(address: Address, name: str) -> Model:
    return Model(address, _shared_backend(address.url, timeout=address.timeout), name)
