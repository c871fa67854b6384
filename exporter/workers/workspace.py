"""Where one export writes. It is handed to every task, in this process or another."""

from __future__ import annotations

import os
import tempfile
import time
import uuid
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from kvexport.backends.contract import Blobs
from kvexport.backends.directory import DirectoryBlobs, draft_of
from kvexport.lazy import lazy
from kvexport.versions.model import Model


def _ignore(nbytes: int) -> None:
    pass


class _PrivateBlobs(DirectoryBlobs):
    """Only their owner can read them, since they hold keys and rows in a place that is often shared, such as /tmp."""

    def put(self, name: str, chunks: Sequence[bytes | memoryview], *, durable: bool = True) -> None:
        """None is synced. What a crash has damaged fails its checksum."""
        with self._errors:
            self._path.mkdir(0o700, parents=True, exist_ok=True)
            draft = draft_of(self._path / name)
            with open(draft, "xb", opener=partial(os.open, mode=0o600)) as file:
                file.writelines(chunks)
            draft.replace(self._path / name)


@dataclass
class Workspace:
    model: Model
    export: str  # Every object's name starts with this, which is how clean-up knows whose it is.
    scratch_dir: str | None = None  # Without one, rows wait in the store itself.
    resumed: bool = False  # Whether a killed export may have done some of the tasks.
    bytes_per_s: float | None = None
    processes: int = 1  # This many share the throttle.
    advance: Callable[[int], None] = _ignore  # Tasks that run in this process tell it of their progress.
    in_worker: bool = False  # Whether it was sent to a process whose death the export would outlive and report.
    _free_at: float = 0.0

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "scratch"} | {
            "advance": _ignore,
            "in_worker": True,
        }

    @lazy
    def scratch(self) -> Blobs:
        return _PrivateBlobs(Path(self.scratch_dir)) if self.scratch_dir else self.model.shelf

    def name(self, suffix: str) -> str:
        return f"{self.export}.{suffix}"

    def new_name(self, kind: str) -> str:
        """No two attempts share a name, so a late retry cannot touch what was published."""
        return self.name(f"{kind}-{uuid.uuid4().hex[:12]}")

    def pace(self, nbytes: int) -> None:
        """Call it after writing to the store. It sleeps as long as the throttle asks."""
        if self.bytes_per_s:
            cost, now = nbytes * self.processes / self.bytes_per_s, time.monotonic()
            self._free_at = max(self._free_at, now - cost) + cost
            time.sleep(max(0.0, self._free_at - now))


def scratch_root(model: Model, given: str | None, *, shared: bool) -> Path | None:
    """Rows wait in the store itself if it is a directory, or if nothing else is shared by all who write."""
    if given:
        return Path(given).expanduser().absolute()
    return Path(tempfile.gettempdir()) if model.backend.remote and not shared else None
