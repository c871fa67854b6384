"""Any sequence of streamed steps, exports, deltas, erasures, rollbacks, restarts and prunes, against dictionaries.

The table `t` is keyed. `u` is a matrix whose ids are admitted, evicted and renumbered. Both are checked by id.
"""

import os
import threading
import uuid
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace

import numpy as np
import pytest
from hypothesis import HealthCheck, seed, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule, run_state_machine_as_test

import kvexport
from kvexport.streams import catch_up, compaction
from kvexport.tables.opened import Opener
from kvexport.writer import compare
from tests.support.streams import NEVER, rows, served

EXAMPLES = int(os.environ.get("KVEXPORT_TEST_EXAMPLES", 5))
SEED = int(os.environ.get("KVEXPORT_TEST_SEED", 0))
KEYS = range(6)
ROWS = [(table, key) for table in "tu" for key in KEYS]
BIAS = ("bias", 0)
SLOTS = 6  # The trainer gives out these rows. An id that it has given none is exported in a row past them.
ANY_LOSS = {"max_row_drop": 1}

edits = st.dictionaries(st.sampled_from(ROWS), st.booleans(), max_size=5)  # Whether each is written, or deleted.


@dataclass(frozen=True)
class Version:
    values: dict  # By table and key. A deleted row's is None.
    run: str
    step: int | None  # A restart has none.
    full: int  # The number of the full export under it.
    full_step: int
    streamed_at: dict = field(default_factory=dict)


class Trainer:
    """It gives the rows of `u` to ids, and streams them by row number."""

    def __init__(self):
        self.rows, self.last_numbered_step = {}, -1
        self._history = {-1: {}}  # Its rows after each step.

    def rows_at(self, step):
        return self._history[max(earlier for earlier in self._history if earlier <= step)]

    def start_from(self, snapshot):
        stored = snapshot.without_key_maps().lookup(snapshot.key_maps()["u"].vocabulary, KEYS)
        self.rows = {key: int(row) for key, (row,), found in zip(KEYS, *stored, strict=True) if found and row < SLOTS}
        self._history, self.last_numbered_step = {-1: dict(self.rows)}, -1

    def write(self, stream, key, value, step, by_row):
        if value is None:
            self.rows.pop(key, None)
            stream.delete_rows("u", [key], step=step)
        elif by_row:
            if key not in self.rows:
                self.rows[key] = min(set(range(SLOTS)) - set(self.rows.values()))
                stream.add_keys("u", [key], [self.rows[key]], step=step)
            stream.add_rows("u", [self.rows[key]], rows(value), step=step, by_row=True)
            self.last_numbered_step = step
        else:
            stream.add_rows("u", [key], rows(value), step=step)
        self._history[step] = dict(self.rows)


def write(target, changes, **step):
    for (name, key), value in changes.items():
        if name == "bias":
            target.add(name, np.float32([value]), **step)
        elif value is None:
            target.delete_rows(name, [key], **step)
        else:
            target.add_rows(name, [key], rows(value), **step)


class Life(RuleBasedStateMachine):
    def __init__(self, url, cache_mb, built):
        super().__init__()
        self.store, self.model = kvexport.open_store(url, cache_mb=cache_mb), uuid.uuid4().hex
        self.versions, self.erased, self.ranks, self.trainer = {}, set(), {}, Trainer()
        self.past, self.head, self.is_paused = [], None, False  # The live version is the last of the past.
        self.step, self.last_value, self.abandoned = 0, 0, set()
        self.built, self.thread, self.compacting = built, ThreadPoolExecutor(1), None
        self.export_another_run()

    def teardown(self):
        self.end_compaction()
        self.close_ranks()
        self.check(self.versions)
        assert all(self.store.verify(self.model, number).ok for number in self.versions)
        self.thread.shutdown()
        self.store.close()

    def value(self):
        """No two writes have the same, so another id's vector or an abandoned step's is always seen."""
        self.last_value += 1
        return self.last_value

    def close_ranks(self):
        while self.ranks:
            self.ranks.popitem()[1].close()

    def rank(self, number):
        if number not in self.ranks:
            self.ranks[number] = self.store.stream(self.model, self.versions[self.head].run, interval=NEVER, **ANY_LOSS)
            if number == 0:
                self.trainer.start_from(self.ranks[0].snapshot)
        return self.ranks[number]

    def add(self, version, number=None):
        self.head = number or self.store.history(self.model).versions[-1].version
        self.versions[self.head] = version
        if not self.is_paused:
            self.past.append(self.head)

    def export(self, run, step, base, shift=0, **options):
        """It has each id that the trainer had a row for at that step, `shift` rows on."""
        numbered = self.trainer.rows_at(step)
        fresh = (*ROWS[step % 3 :: 3], BIAS, *(("u", key) for key in numbered if base.get(("u", key)) is None))
        values = base | {row: self.value() for row in fresh}
        t, u = ([key for key in KEYS if values.get((name, key)) is not None] for name in "tu")
        places = [(numbered[key] + shift) % SLOTS if key in numbered else SLOTS + key for key in u]
        matrix = rows(*[-1] * (SLOTS + len(KEYS)))
        matrix[places] = rows(*[values["u", key] for key in u])
        with self.store.writer(self.model, run=run, step=step, **ANY_LOSS, **options) as writer:
            writer.add_rows("t", t, rows(*[values["t", key] for key in t]))
            writer.add("u", matrix, table=True)
            writer.add_keys("u", u, places)
            writer.add("bias", np.float32([values[BIAS]]))
        number = next(info.version for info in self.store.history(self.model).versions[::-1] if info.full)
        self.versions[number] = Version(values, run, step, number, step)
        return number, writer.report

    @precondition(lambda self: self.step % 4 == 3)
    @rule()
    def export_another_run(self):
        number, _ = self.export(uuid.uuid4().hex, self.step, {})
        self.is_paused = False
        self.add(self.versions[number], number)
        while self.ranks:
            write(fenced := self.ranks.popitem()[1], {BIAS: -1}, step=self.step)
            with pytest.raises(kvexport.ConflictError):
                fenced.close()

    @precondition(lambda self: self.versions[self.head].step is not None)
    @rule(lag=st.integers(0, 3), shift=st.integers(0, 2), stage=st.booleans())
    def export_this_run(self, lag, shift, stage):
        head = self.versions[self.head]
        step = max(head.step - lag, head.full_step)
        full, report = self.export(head.run, step, head.values, shift, stage=stage)
        number = report.version
        if stage:
            number, self.is_paused = self.store.promote(self.model, full), False
        elif not self.store.history(self.model).paused:  # After a rollback, only a run that streams is paused.
            self.is_paused = False
        later = {row: at for row, at in head.streamed_at.items() if at > step}
        values = self.versions[full].values | {row: head.values[row] for row in later}
        assert (number != full) == (step < head.step)
        self.add(Version(values, head.run, head.step, full, step, later), number)
        if shift and self.trainer.last_numbered_step <= step:  # The trainer has renumbered too.
            self.close_ranks()

    @rule(steps=st.lists(edits, min_size=1, max_size=3), by_row=st.booleans(), flush=st.booleans())
    def train(self, steps, by_row, flush):
        stream, version = self.rank(0), self.versions[self.head]
        for left, edit in zip(reversed(range(len(steps))), steps, strict=True):
            self.step += 1
            changes = {row: self.value() if is_written else None for row, is_written in edit.items()}
            changes = changes or {BIAS: self.value()}
            for (name, key), value in changes.items():
                if name == "u":
                    self.trainer.write(stream, key, value, self.step, by_row)
                else:
                    write(stream, {(name, key): value}, step=self.step)
            version = self.streamed(version, changes)
            if flush or not left:
                stream.flush()
                self.add(version)

    @rule(written=st.sets(st.sampled_from([*ROWS, BIAS]), min_size=1, max_size=3))
    def stream_from_another_rank(self, written):
        self.step += 1
        write(self.rank(1), changes := {row: self.value() for row in sorted(written)}, step=self.step)
        self.ranks[1].flush()
        self.add(self.streamed(self.versions[self.head], changes))

    def streamed(self, version, changes):
        streamed_at = version.streamed_at | dict.fromkeys(changes, self.step)
        version = replace(version, full_step=self.step - 1) if version.step is None else version
        return replace(version, values=version.values | changes, step=self.step, streamed_at=streamed_at)

    @rule(back=st.integers(1, 4), rolls_back=st.booleans())
    def restart_from_a_checkpoint(self, back, rolls_back):
        self.close_ranks()
        head, checkpoint = self.versions[self.head], self.versions[self.past[-min(back, len(self.past))]]
        self.step, stream = max(1, (head.step or self.step) - back), self.rank(0)
        if self.step < (head.step or 0):
            with pytest.raises(kvexport.ConflictError, match="restart"), stream.together():
                write(stream, {BIAS: -1}, step=self.step)
        values = {row: checkpoint.values.get(row) for row in (*ROWS, BIAS)}
        changes = {row: value for row, value in values.items() if value != head.values.get(row)}
        with stream.restart():
            write(stream, changes)
        ours = {number: version.step for number, version in self.versions.items() if version.run == head.run}
        self.add(restarted := Version(values, head.run, None, head.full, -1))
        if rolls_back and not self.is_paused:
            self.past.pop()
            assert self.store.rollback(self.model) == self.past[-1]
            self.is_paused = True
        write(stream, first := {BIAS: self.value()}, step=self.step)
        stream.flush()
        self.trainer.start_from(stream.snapshot)
        self.add(self.streamed(restarted, first))
        self.abandoned |= {number for number, step in ours.items() if step is None or step >= self.step}

    @rule(edit=edits.filter(bool))
    def write_delta(self, edit):
        head = self.versions[self.head]
        changes = {row: self.value() if is_written or row[0] == "u" else None for row, is_written in edit.items()}
        changes = {row: value for row, value in changes.items() if row[0] == "t" or head.values.get(row)}
        with self.store.writer(self.model, base="live", **ANY_LOSS) as writer:
            write(writer, changes := changes | {BIAS: self.value()})
        self.is_paused &= not writer.report.live
        self.add(replace(head, values=head.values | changes))

    @rule(key=st.sampled_from(KEYS), tables=st.sampled_from(["t", "u", "tu"]))
    def erase(self, key, tables):
        self.built.may_go_on.set()  # An erasure waits for a compaction, so the two race.
        self.store.erase(self.model, list(tables), [key])
        self.end_compaction()
        self.erased |= {(name, key) for name in tables}

    @rule(back=st.integers(0, 4), to=st.sampled_from(["previous", "step", "full"]))
    def roll_back(self, back, to):
        live, past = self.versions[self.past[-1]], [number for number in self.past if number not in self.abandoned]
        with_fulls = [n for number in past for n in (self.versions[number].full, number) if n in self.versions]
        with_fulls = [number for number in dict.fromkeys(with_fulls) if number not in self.abandoned]
        if to == "previous":
            target, fitting = {}, [number for number in past if number != self.past[-1]]
        elif to == "full":
            fulls = [n for n in with_fulls if self.versions[n].full == n != self.past[-1]]
            target, fitting = {"to_full": True}, [live.full] if live.full in fulls else fulls
        else:
            target = {"to_step": (step := (live.step or self.step) - back)}
            ours = [n for n in with_fulls if self.versions[n].run == live.run and self.versions[n].step is not None]
            fitting = [n for n in ours if self.versions[n].step <= step]
            fitting.sort(key=lambda n: self.versions[n].step)
        if not fitting:
            with pytest.raises(kvexport.NotFoundError):
                self.store.rollback(self.model, **target)
            return
        self.head, self.is_paused = fitting[-1], True
        assert self.store.rollback(self.model, **target) == self.head
        self.past = [*(number for number in past if number < self.head), self.head]
        self.step = max(self.step, self.versions[self.head].step or 0)
        if self.versions[self.head].run != live.run:  # The stream neither ends nor writes over the other run.
            for stream in self.ranks.values():
                write(stream, {BIAS: -1}, step=self.step)
            self.close_ranks()

    @precondition(lambda self: self.is_paused)
    @rule()
    def resume(self):
        assert self.store.resume(self.model) == self.head
        self.past += [self.head] * (self.head != self.past[-1])
        self.is_paused = False

    @rule(keep=st.integers(0, 4))
    def prune(self, keep):
        live, gone = self.past[-1], set(self.store.prune(self.model, keep, keep_full=1))
        assert not gone & {live, self.head, self.versions[live].full, *sorted(self.versions)[::-1][:keep]}
        self.versions = {number: version for number, version in self.versions.items() if number not in gone}
        self.past = [number for number in self.past if number not in gone]

    @rule()
    def begin_or_end_a_compaction(self):
        """It stops once its layers are built, so that any steps come before it swaps them in."""
        if self.compacting:
            self.end_compaction()
            return
        self.built.may_go_on.clear()
        self.built.clear()
        self.compacting = self.thread.submit(compaction.compact, self.store._model(self.model), Opener())
        self.compacting.add_done_callback(lambda _: self.built.set())
        self.built.wait()

    def end_compaction(self):
        self.built.may_go_on.set()
        if self.compacting:
            self.compacting, _ = None, self.compacting.result()

    @invariant()
    def the_live_version_and_the_head_answer_as_their_dictionaries(self):
        history = self.store.history(self.model)
        assert history.live == self.past[-1]
        assert [info.version for info in history.versions] == sorted(self.versions)
        self.check({history.live, self.head})

    def check(self, numbers):
        for number in numbers:
            values, snapshot = (
                self.versions[number].values | dict.fromkeys(self.erased),
                self.store.snapshot(self.model, number),
            )
            for name in "tu":
                expected = [values.get((name, key)) for key in KEYS]
                assert served(self.store, name, KEYS, number, self.model) == expected
                assert snapshot.table_info(name).rows == len(KEYS) - expected.count(None)
            assert snapshot.tensor("bias").tolist() == [values[BIAS]]


@pytest.fixture
def built(monkeypatch):
    """It is set when a compaction is about to swap its layers in, which then waits for `may_go_on`."""
    event, swap_in = threading.Event(), compaction.swap_in
    event.may_go_on = threading.Event()
    monkeypatch.setattr(compaction, "swap_in", lambda *given: (event.set(), event.may_go_on.wait(), swap_in(*given)))
    return event


@pytest.mark.filterwarnings("ignore::hypothesis.errors.HypothesisWarning")
@pytest.mark.parametrize("examples", [EXAMPLES, pytest.param(12 * EXAMPLES, marks=pytest.mark.heavy)])
@pytest.mark.parametrize(
    ("backend", "cache_mb", "last_round"), [("lmdb", None, 1e6), ("rocksdb", None, 0), ("redis", 1, 500)]
)
def test_a_streamed_models_life(backend, cache_mb, last_round, examples, built, request, monkeypatch):
    url = request.getfixturevalue(f"{backend}_url")
    monkeypatch.setattr(compare, "MAX_LAYERS", 3)
    monkeypatch.setattr(catch_up, "LAST_ROUND_BYTES", int(last_round))
    chosen = settings(
        max_examples=examples,
        stateful_step_count=25,
        database=None,
        deadline=None,
        report_multiple_bugs=False,
        suppress_health_check=list(HealthCheck),
    )
    run_state_machine_as_test(seed(f"{backend} {SEED}")(lambda: Life(url, cache_mb, built)), settings=chosen)
