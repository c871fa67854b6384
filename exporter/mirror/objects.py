"""One model's objects at a mirror's target. What is known of them lasts from pass to pass, which keeps passes cheap."""

from __future__ import annotations

import logging
import sys
from collections.abc import Callable, Iterable, Iterator, Set
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress

from kvexport.backends.errors import BadObjectError
from kvexport.errors import EntryError
from kvexport.format import envelope
from kvexport.format.catalog import Catalog, Version
from kvexport.format.manifest import Layer, Manifest
from kvexport.mirror import transfer
from kvexport.mirror.checks import check_layers
from kvexport.mirror.places import Bucket, Directory, Files

log = logging.getLogger("kvexport")

_THREADS = 8  # A stream makes many small blobs, and each costs a round trip.

# Messages, by the name of the object that is damaged or gone. An error itself would keep its segment open.
Failures = dict[str, str]


class Objects:
    def __init__(self, source: Directory | Bucket, target: Directory | Bucket, model: str, home: str) -> None:
        self._source, self._target, self._home = source, target, home
        near = target if isinstance(target, Directory) else source
        assert isinstance(near, Directory)
        self._model = near.model(model)  # Manifests and rows are read at the end that is on this machine.
        self.sent: list[int] = []  # The size of each object that was sent.
        self.held: dict[str, Files] = {}  # All that the target has, whole or not.
        self._whole: set[str] = set()
        self._vouched: set[str] = set()  # What the target's catalog names, and so was checked before.
        self._needed: set[str] = set()  # What the catalog that was last brought names.
        self._uses: dict[str, tuple[str, ...]] = {}  # Each manifest's objects, itself included.
        self._segments: set[str] = set()
        self._passed_manifests: set[str] = set()
        self._passed_layers: set[Layer] = set()
        self._suspects: set[str] = set()

    def survey(self, catalog: Catalog) -> None:
        """Finds out what the target has, given its catalog."""
        self.held, originals = self._target.inventory(self._home), self._source.inventory(self._home)
        for version in catalog.versions:
            with suppress(BadObjectError):
                self._learn(version)
        self._vouched = self._named_by(catalog)
        self._whole = {
            name
            for name, files in self.held.items()
            if (transfer.is_same(files, originals[name]) if name in originals else name in self._vouched)
        }
        if isinstance(self._target, Directory):
            manifests = {version.manifest for version in catalog.versions}
            for name in (self._whole - self._vouched) | manifests | catalog.objects():
                if name not in self._uses and name in self.held.get(name, ()):
                    self._recheck_blob(name)

    def bring(self, catalog: Catalog) -> Failures:
        """Sends and checks what the target lacks. It goes on past a failure, which may only be a pruned version's."""
        failures: Failures = {}
        self._suspects = set()
        unknown = [version for version in catalog.versions if version.manifest not in self._uses]
        self._send_manifests({version.manifest for version in unknown}, failures)
        for version in unknown:
            if version.manifest not in failures:
                with _noting(failures, version.manifest):
                    self._learn(version)
        self._needed = self._named_by(catalog)
        self._send_all(self._needed - failures.keys(), failures)
        if unchecked := self._needed & self._segments - self._vouched:
            for version in catalog.versions:
                if failures.keys().isdisjoint(self._used_by(version)):
                    with _noting(failures, version.manifest):
                        self._check(version, unchecked)
                if self._suspects:  # Many later versions may share them, and each would read them again.
                    break
        return failures

    def discard_suspects(self) -> None:
        """The segments that failed their check are sent again next time, when the source may have been repaired."""
        self._passed_manifests, self._passed_layers = set(), set()
        self.remove(self._suspects & self.held.keys())

    def are_in_place(self) -> bool:
        """A prune at the target takes new objects for litter."""
        target, new = self._target, self._needed - self._vouched
        return not isinstance(target, Directory) or all(target.has(self._home, name) for name in new)

    def user(self, catalog: Catalog, name: str) -> str | None:
        """What needs the object, in words for a message."""
        users = (f"version {version.number}" for version in catalog.versions if name in self._used_by(version))
        return "the record of erased keys" if name in catalog.objects() else next(users, None)

    def settle(self, catalog: Catalog) -> set[str]:
        """Notes that the catalog that was brought is now the target's. Gives the objects that it does not need."""
        self._vouched = self._needed.copy()
        self._uses = {version.manifest: self._uses[version.manifest] for version in catalog.versions}
        self._segments &= self._vouched
        self._passed_manifests, self._passed_layers = set(), set()
        return self.held.keys() - self._vouched

    def remove(self, names: Set[str]) -> None:
        def remove(name: str) -> None:
            self._whole.discard(name)
            self._target.remove(self._home, name, self.held[name])
            del self.held[name]

        _in_parallel(remove, names)

    def _named_by(self, catalog: Catalog) -> set[str]:
        return catalog.objects().union(*map(self._used_by, catalog.versions))

    def _used_by(self, version: Version) -> tuple[str, ...]:
        return self._uses.get(version.manifest, (version.manifest,))

    def _learn(self, version: Version) -> None:
        if version.manifest not in self._uses:
            stored = self._model.stored(version)
            # A stream's versions name the same batches hundreds of times over.
            self._uses[version.manifest] = tuple(map(sys.intern, stored.objects()))
            self._segments.update(stored.manifest.segments)

    def _recheck_blob(self, name: str) -> None:
        try:
            transfer.check_blob(self._model.shelf.get(name) or b"", name)
        except BadObjectError:
            self._whole.discard(name)

    def _send_manifests(self, names: set[str], failures: Failures) -> None:
        """With those that they amend, whose own versions may be pruned."""
        seen = set[str]()
        while names := names - seen:
            self._send_all(names, failures)
            seen, sent, names = seen | names, names - failures.keys(), set()
            for name in sent:
                with _noting(failures, name):
                    amends = envelope.load(self._model.shelf, name, Manifest, f"the manifest {name}").amends
                    names |= {amends} - self._vouched if amends else set()

    def _send_all(self, names: Set[str], failures: Failures) -> None:
        def send(name: str) -> None:
            with _noting(failures, name):
                self._send(name)

        lacking = names - self._whole
        _in_parallel(send, lacking - self._segments)
        for name in sorted(lacking & self._segments):
            send(name)

    def _send(self, name: str) -> None:
        source, target = self._source, self._target
        try:
            if name not in self._segments:
                files = transfer.send_blob(source, target, self._home, name)
            elif isinstance(target, Directory):
                files = transfer.download_segment(source, target, self._home, name)
            else:
                assert isinstance(source, Directory)
                files = transfer.upload_segment(source, target, self._home, name)
        except BadObjectError as error:
            if name not in self._vouched or name not in self.held:
                raise
            log.warning("%s keeps its own copy, since %s", target, error)  # A rollback must still get through.
        else:
            self.held[name] = files
            self.sent.append(sum(files.values()))
            self._vouched.discard(name)
        self._whole.add(name)

    def _check(self, version: Version, unchecked: set[str]) -> None:
        segments = unchecked.intersection(self._uses[version.manifest])
        if not segments or version.manifest in self._passed_manifests:
            return
        manifest = self._model.manifest(version)
        try:
            check_layers(self._model.shelf, manifest, segments, self._passed_layers)
        except EntryError as error:
            layers = manifest.all_entries()[error.table].layers
            self._suspects = {name for layer in layers for name in layer.segments} & segments
            raise
        self._passed_manifests.add(version.manifest)


@contextmanager
def _noting(failures: Failures, name: str) -> Iterator[None]:
    try:
        yield
    except (BadObjectError, EntryError) as error:
        failures[name] = str(error)


def _in_parallel(work: Callable[[str], None], names: Iterable[str]) -> None:
    with ThreadPoolExecutor(_THREADS, "kvexport-mirror") as threads:
        list(threads.map(work, names))
