"""An export's entry in the catalog, which keeps clean-up away from its objects and from its base."""

from __future__ import annotations

import os
import random
import tempfile
import threading
import time
import uuid
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from msgspec.structs import replace

from kvexport.errors import ConflictError, NotFoundError, StoreError
from kvexport.format.catalog import LIVE, Catalog, Pending
from kvexport.versions.cleanup import discard, is_abandoned, is_running_here, this_machine
from kvexport.versions.model import Model

LEASE_SECONDS = 300.0
JOB_LEASE_SECONDS = 24 * 3600.0  # No process stays with a job between its parts and its commit.
_RENEW_SECONDS = 30.0
TURN_SECONDS = 5.0


class Lease:
    def __init__(self, model: Model, export: str, pending: Pending, *, resumed: bool = False) -> None:
        self.model = model
        self.export = export
        self.pending = pending
        self.resumed = resumed
        self._released = threading.Event()

    @staticmethod
    def begin(
        model: Model, base: int | str | None = None, work: str | None = None, scratch_root: Path | None = None
    ) -> Lease:
        export = uuid.uuid4().hex
        scratch = str(scratch_root / f"kvexport-{export}") if scratch_root else None

        def register(catalog: Catalog) -> Pending:
            pending = replace(new_pending(model, catalog, base), work=work, scratch=scratch)
            return catalog.pending.setdefault(export, pending)

        return Lease(model, export, model.update(register))

    @staticmethod
    def in_turn(model: Model, seconds: float) -> Lease:
        """A lease on the head, if there is one, that has its turn for so long. See `take_turn`."""
        export = uuid.uuid4().hex

        def register(catalog: Catalog) -> Pending | None:
            if export not in catalog.pending and is_turn_free(catalog):
                pending = new_pending(model, catalog, LIVE if catalog.versions else None)
                scratch = str(Path(tempfile.gettempdir(), f"kvexport-{export}"))
                catalog.pending[export] = replace(pending, scratch=scratch, turn=time.time() + seconds)
            return catalog.pending.get(export)

        return Lease(model, export, _once_free(model, register))

    @staticmethod
    def take_over(model: Model, work: str) -> Lease | None:
        """The lease of an export of the same work that was killed. If it is alive elsewhere, it will fail."""
        owner = uuid.uuid4().hex

        def adopt(catalog: Catalog) -> tuple[str, Pending] | None:
            for export, old in reversed(catalog.pending.items()):
                if old.work == work and not old.parts and not is_running_here(old):
                    new = new_pending(model, catalog, None)
                    catalog.pending[export] = replace(new, owner=owner, base=old.base, work=work, scratch=old.scratch)
                    return export, catalog.pending[export]
            return None

        adopted = model.update(adopt)
        return adopted and Lease(model, *adopted, resumed=True)

    @staticmethod
    def join(model: Model, job: str, parts: int, base: int | str | None, scratch_root: Path | None) -> Lease:
        """The lease that a job's writers share; the first to come registers it."""
        fresh = uuid.uuid4().hex

        def register(catalog: Catalog) -> tuple[str, Pending]:
            export = _job_export(catalog, job) or fresh
            scratch = str(scratch_root / f"kvexport-{export}") if scratch_root else None
            first = replace(new_pending(model, catalog, base), machine=None, work=job, parts=parts, scratch=scratch)
            pending = catalog.pending.get(export, first)
            # Deltas may have overtaken the job since its first part, and its commit is rebased over those.
            overtaken = base == LIVE and pending.base and first.base and pending.base.full == first.base.full
            same = (pending.base and pending.base.number) == (first.base and first.base.number)  # It may be rewritten.
            if (pending.parts, pending.scratch) != (parts, scratch) or not (same or overtaken):
                raise ConflictError(
                    f"the job {job!r} was begun with {pending.parts} parts, or another base or scratch directory; "
                    "its writers must agree. Use a new job name, or discard this job"
                )
            catalog.pending[export] = _renewed(pending)
            return export, pending

        return Lease(model, *model.update(register))

    @staticmethod
    def of_job(model: Model, job: str) -> Lease:
        catalog = model.catalog()
        export = _job_export(catalog, job)
        if export is None:
            raise NotFoundError(f"{model} has no open job {job!r}: none was begun, or it has ended", "version")
        return Lease(model, export, catalog.pending[export])

    def __enter__(self) -> Lease:
        """What is written under it stays only if the catalog names it by the end."""
        self.keep()
        return self

    def __exit__(self, *_: object) -> None:
        self.give_up()

    def take_turn(self, seconds: float) -> None:
        """Waits until no other writer has its turn, and then has them wait. Its `head` is then the model's.

        Turns only spare writers from building on a head that is about to move. The catalog's swap is what is safe.
        """

        def take(catalog: Catalog) -> Pending | None:
            self.check(catalog)
            catalog.pending[self.export] = replace(catalog.pending[self.export], turn=0)
            return self.claim_turn(catalog, seconds) if is_turn_free(catalog) else None

        self.pending = _once_free(self.model, take)

    def claim_turn(self, catalog: Catalog, seconds: float = TURN_SECONDS) -> Pending:
        pending = replace(catalog.pending[self.export], head=catalog.head(), turn=time.time() + seconds)
        catalog.pending[self.export] = pending
        return pending

    def check(self, catalog: Catalog) -> None:
        if not self.holds(catalog):
            raise ConflictError(
                f"this export to {self.model} is no longer registered: it was committed, resumed or cleaned up "
                "elsewhere, or the store lost data. Nothing went live; export again"
            )

    def keep(self) -> None:
        """Renew it in the background until it is released."""
        threading.Thread(target=self._renew, name="kvexport-lease", daemon=True).start()

    def release(self) -> None:
        self._released.set()

    def give_up(self) -> None:
        """Free what the export wrote. What a failing store keeps, the next prune frees."""
        self.release()
        if not self.pending.parts:  # A job outlives any one of its writers, and a commit that failed.
            with suppress(StoreError):
                discard(self.model, self.export, self.pending)

    def holds(self, catalog: Catalog) -> bool:
        listed = catalog.pending.get(self.export) or catalog.streams.get(self.export)
        return listed is not None and listed.owner == self.pending.owner

    def _renew(self) -> None:
        def extend(catalog: Catalog) -> None:
            if self.holds(catalog):
                catalog.pending[self.export] = _renewed(catalog.pending[self.export])

        while not self._released.wait(_RENEW_SECONDS):
            with suppress(StoreError):
                self.model.update(extend)


def is_turn_free(catalog: Catalog) -> bool:
    return not any(pending.turn > time.time() and not is_abandoned(pending) for pending in catalog.pending.values())


def _once_free(model: Model, take: Callable[[Catalog], Pending | None]) -> Pending:
    while not (pending := model.update(take)):
        time.sleep(random.uniform(0.002, 0.02))
    return pending


def new_pending(model: Model, catalog: Catalog, base: int | str | None) -> Pending:
    head, live = catalog.head(), catalog.labels.get(LIVE)
    version = None if base is None else head if base == LIVE and head else model.version(catalog, base)
    return _renewed(Pending(uuid.uuid4().hex, 0, this_machine(), os.getpid(), version, live, head=head))


def _renewed(pending: Pending) -> Pending:
    return replace(pending, expires=time.time() + (JOB_LEASE_SECONDS if pending.parts else LEASE_SECONDS))


def _job_export(catalog: Catalog, job: str) -> str | None:
    return next((export for export, pending in catalog.pending.items() if pending.parts and pending.work == job), None)
