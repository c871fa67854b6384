"""Stream: how training code keeps a served model fresh."""

from __future__ import annotations

import atexit
import math
import os
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from types import TracebackType
from typing import Any

from kvexport.commands.erase import are_erased
from kvexport.dtypes import Array
from kvexport.errors import CheckpointError, NotFoundError, OptionError, StoreError
from kvexport.format.catalog import LIVE
from kvexport.format.manifest import Manifest, steps_name
from kvexport.keys import Keys
from kvexport.options import WriteOptions, check_run, checked
from kvexport.snapshots.snapshot import Snapshot
from kvexport.streams.commits import Committer, Group, HeldBackError
from kvexport.streams.updates import NO_STEP, Call
from kvexport.streams.upkeep import Upkeep
from kvexport.tables.opened import Opener
from kvexport.versions.admission import FencedError
from kvexport.versions.model import Model
from kvexport.writer.report import log

COMMIT_BYTES = 8 << 20  # This much is published without waiting for the interval.
MAX_BUFFER_BYTES = 64 << 20  # Beyond it, calls wait for the store.

Refused = Callable[[Mapping[str, int], Exception], None]


class Stream:
    """Publishes updates as versions, from `Store.stream`. Safe to share between threads.

    Arrays are copied before a call returns, and are published in the background. A call that is wrong raises and is
    left out. What goes wrong in the background is raised by the next call. As a context manager, it closes on a
    clean exit, and drops what is not yet published on an exception.
    """

    def __init__(
        self, model: Model, run: str | None, interval: float, options: WriteOptions, refused: Refused | None = None
    ) -> None:
        """`refused` is told of a group that the model cannot take. Unless it raises, the stream goes on without it."""
        if not 0 < (checked("interval", interval, float) or 0) < math.inf:
            raise OptionError(f"interval is a number of seconds above 0, not {interval}")
        opener = Opener()
        self._committer = Committer(model, check_run(run), options, opener)
        self.run, self._step = self._committer.run.name, NO_STEP
        self._model, self._interval, self._refused, self._pid = model, interval, refused, os.getpid()
        self._upkeep = Upkeep(model, opener, options.retention())
        self._groups: list[Group] = []
        self._nbytes = 0
        self._in_doubt = 0  # So many of the oldest groups are of a commit that failed, yet may be stored.
        self._open_group = threading.local()
        self._buffering, self._committing, self._wake = threading.Lock(), threading.Lock(), threading.Event()
        self._trouble: Exception | None = None  # It is raised once, and the stream goes on.
        self._end: Exception | None = None  # Every call raises it.
        self._is_closed = self._has_begun = False
        threading.Thread(target=self._publish_regularly, name="kvexport-stream", daemon=True).start()
        atexit.register(self.close)

    def __enter__(self) -> Stream:
        return self

    def __exit__(self, kind: type[BaseException] | None, error: BaseException | None, _: TracebackType | None) -> None:
        if kind is None:
            self.close()
        else:
            self._stop()

    def add_rows(self, name: str, keys: Keys, vectors: Any, *, step: int | None = None, by_row: bool = False) -> None:
        """Add or overwrite rows. A new id needs no row of its matrix.

        Without a `step`, a call is of the last one that was given. With `by_row`, the keys are the trainer's row
        numbers, also where the matrix has ids.
        """
        self._take("add_rows_by_number" if by_row else "add_rows", name, keys, vectors, step)

    def delete_rows(self, name: str, keys: Keys, *, step: int | None = None) -> None:
        self._take("delete_rows", name, keys, (), step)

    def add_keys(self, name: str, ids: Keys, rows: Keys, *, step: int | None = None) -> None:
        """Say which rows the trainer has given to these ids, so that `by_row` can be followed."""
        self._take("add_keys", name, ids, rows, step)

    def add(self, name: str, values: Any, *, step: int | None = None) -> None:
        """Add or overwrite a whole tensor. A matrix may have more rows than before."""
        self._take("add", name, (), values, step)

    def together(self, positions: Mapping[str, int] | None = None) -> AbstractContextManager[None]:
        """The calls that this thread makes within it land in one version, or in none if it raises.

        `positions` say how far each source has been read with these calls, and are stored in the same swap.
        """
        return self._grouped(Group(positions=dict(positions or {})))

    @contextmanager
    def restart(self) -> Iterator[None]:
        """Like `together`, for the calls that make the store equal to a trainer that starts again from a checkpoint.

        The run's steps are forgotten, and all that the store then has counts as from before the next one given.
        It is published when the block ends.
        """
        self._step = NO_STEP
        with self._grouped(Group(rewinds=self._model.catalog().rewinds)):
            yield
        self._publish()
        self._check_open()

    def erased(self, name: str, keys: Keys) -> Array:
        """Tells which keys of a table are erased. The stream leaves their rows out."""
        return are_erased(self._model, name, keys)

    def matrices_with_changed_ids(self) -> set[str]:
        """Those whose ids streams have added or deleted since the last full export or restart."""
        _, manifest = self._model.head() or (None, Manifest({}, {}, {}))
        return {one.matrix for name, one in manifest.key_maps.items() if steps_name(name, "ids") in manifest.steps}

    @property
    def positions(self) -> dict[str, int]:
        """Those that the store had when the stream was opened, and those that it has stored since."""
        return dict(self._committer.positions)

    @property
    def snapshot(self) -> Snapshot:
        """The version that the next commit will lie over. It is not the live one while the run is paused."""
        head, manifest = self._model.head() or (None, Manifest({}, {}, {}))
        return Snapshot.of(self._model, head.number if head else 0, manifest)

    def flush(self) -> int:
        """Publish now. Gives the live version's number, or 0 if there is none."""
        self._check_open()
        self._publish()
        self._raise_trouble()
        return self._model.catalog().labels.get(LIVE, 0)

    def close(self) -> None:
        """Publish what is left, and wait for a compaction that is under way."""
        if not self._is_closed and os.getpid() == self._pid:
            try:
                self.flush()
                self._upkeep.finish()
            finally:
                self._stop()

    def _take(self, call: Call, name: str, keys: Keys, values: Any, step: int | None) -> None:
        self._check_open()
        if (step := checked("step", step, int)) is not None and not 0 <= step < 1 << 63:
            raise OptionError(f"a step cannot be {step}")
        update = self._committer.checked(call, name, keys, values, self._step if step is None else step)
        self._step = self._step if step is None else step
        if len(update):
            self._add(Group([update], nbytes=update.nbytes))

    @contextmanager
    def _grouped(self, group: Group) -> Iterator[None]:
        outer, self._open_group.group = getattr(self._open_group, "group", None), group
        try:
            yield
        finally:
            self._open_group.group = outer
        self._add(group)

    def _add(self, group: Group) -> None:
        if (outer := getattr(self._open_group, "group", None)) is not None:
            outer.extend(group)
            return
        if not self._has_begun:
            self._begin(group)
        if self._nbytes > MAX_BUFFER_BYTES:
            self._publish()
        self._check_open()
        with self._buffering:
            self._groups += [group] if group else []
            self._nbytes += group.nbytes
        if self._nbytes > COMMIT_BYTES and not self._trouble:
            self._wake.set()
        self._raise_trouble()

    def _begin(self, group: Group) -> None:
        """Positions, rather than steps, say where a stream that has them goes on."""
        steps = [int(update.steps[0]) for update in group.updates if update.steps[0] != NO_STEP]
        if steps and not (group.restarts or group.positions):
            self._committer.run.check_first_step(min(steps))
        self._has_begun = bool(steps or group.restarts or group.positions)

    def _publish_regularly(self) -> None:
        due = time.monotonic() + self._interval
        while not self._end:
            self._wake.wait(min(max(0.0, due - time.monotonic()), threading.TIMEOUT_MAX))
            self._wake.clear()
            due = time.monotonic() + self._interval
            try:
                self._publish()
            except Exception as error:
                self._trouble = error

    def _publish(self) -> None:
        """All that was given before. If the store fails, it stays in the buffer for the next attempt."""
        with self._committing:
            if self._in_doubt and self._committer.went_through():
                self._drop(self._in_doubt)
            left, self._in_doubt = len(self._groups), 0
            while left and not self._end:
                count, nbytes = 1, self._groups[0].nbytes
                while count < left and nbytes < 2 * COMMIT_BYTES and not self._groups[count].restarts:
                    count, nbytes = count + 1, nbytes + self._groups[count].nbytes
                try:
                    self._upkeep.make_room(self._committer.head.manifest)
                    self._commit(self._groups[:count])
                except Exception as error:
                    if isinstance(error, FencedError) or not isinstance(error, StoreError):
                        self._end = error
                    raise
                left -= count
                self._upkeep.after_commit(self._committer.head.manifest, nbytes)
            if isinstance(self._trouble, StoreError):
                self._trouble = None  # It has passed.

    def _commit(self, groups: list[Group]) -> None:
        """They are the oldest in the buffer. If the model cannot take them, halving finds the one that is to blame."""
        whole = Group()
        for group in groups:
            whole.extend(group)
        try:
            self._store(whole, len(groups))
        except (ValueError, NotFoundError) as error:
            if len(groups) > 1:
                self._commit(groups[: len(groups) // 2])
                self._commit(groups[len(groups) // 2 :])
                return
            if not self._refused:
                raise CheckpointError(f"{error}. The stream has ended, with all that came before published") from None
            self._refused(whole.positions, error)
            self._store(Group(positions=whole.positions), 1)

    def _store(self, group: Group, groups: int) -> None:
        try:
            if group:  # A refused one may leave nothing.
                self._committer.commit(group)
        except HeldBackError as error:
            self._trouble = error
        except StoreError:
            self._in_doubt = groups
            raise
        self._drop(groups)

    def _drop(self, groups: int) -> None:
        with self._buffering:
            self._nbytes -= sum(group.nbytes for group in self._groups[:groups])
            del self._groups[:groups]

    def _check_open(self) -> None:
        if os.getpid() != self._pid:
            raise CheckpointError("a stream does not outlive a fork; open one in each process")
        if self._end:
            raise self._end

    def _raise_trouble(self) -> None:
        trouble, self._trouble = self._end or self._trouble or self._upkeep.take_failure(), None
        if trouble:
            raise trouble

    def _stop(self) -> None:
        self._is_closed, self._end = True, self._end or CheckpointError("this stream is closed; open a new one")
        atexit.unregister(self.close)
        self._wake.set()
        with self._committing:
            if calls := sum(len(group.updates) for group in self._groups):
                log.warning("the last %d calls of a stream to %r were not published", calls, self._model.name)
            self._groups, self._in_doubt = [], 0
        self._upkeep.stop()
        self._committer.run.leave()
