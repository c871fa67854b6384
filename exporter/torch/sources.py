"""One version of a model, read in the same way from a store and through a client."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from kvexport.dtypes import Array
from kvexport.server.client import Client
from kvexport.snapshots.info import TableInfo, TensorInfo
from kvexport.snapshots.queries import Rows
from kvexport.snapshots.snapshot import Snapshot
from kvexport.store import Store


@dataclass
class StoreSource:
    snapshot: Snapshot

    def __post_init__(self) -> None:
        self.model, self.version = self.snapshot.model, self.snapshot.version
        self.tables, self.tensors = self.snapshot.tables, self.snapshot.tensors

    def load(self, names: Sequence[str]) -> dict[str, Array]:
        """Read whole tensors, and open the tables so that no lookup has to."""
        self.snapshot.preload()
        return {name: self.snapshot.tensor(name) for name in names}

    def lookup(self, entries: Mapping[str, Any]) -> list[Rows]:
        return list(self.snapshot.lookup_many(entries).values())


@dataclass
class ClientSource:
    client: Client
    model: str
    version: int
    tables: Mapping[str, TableInfo]
    tensors: Mapping[str, TensorInfo]

    def load(self, names: Sequence[str]) -> dict[str, Array]:
        """Even with no names, this has the server open the version."""
        return self.client.tensors(self.model, names, version=self.version).tensors

    def lookup(self, entries: Mapping[str, Any]) -> list[Rows]:
        found = self.client.lookup_many(self.model, entries, version=self.version)
        return [Rows(found[name].vectors, found[name].found) for name in entries]


Source = StoreSource | ClientSource  # Two are equal if one can stand for the other.


def source_of(origin: Store | Client, model: str, version: int | str) -> Source:
    if isinstance(origin, Store):
        return StoreSource(origin.snapshot(model, version))
    reply = origin.contents(model, version)
    return ClientSource(origin, model, reply.version, reply.tables, reply.tensors)
