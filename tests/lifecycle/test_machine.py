"""Any sequence of exports, deltas, promotions, rollbacks and prunes, against dictionaries."""

import tempfile
import uuid
from pathlib import Path

import numpy as np
import pytest
from hypothesis import HealthCheck, Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule, run_state_machine_as_test

import kvexport
from kvexport.writer import compare
from tests.support.tables import checkpoint

KEYS = list(range(-20, 20))
TABLES = ("t", "u")
FIRST = {"t": dict.fromkeys(KEYS[5:], 9), "u": dict.fromkeys(KEYS[::3], 8), "bias": 7}

row_edits = st.dictionaries(st.sampled_from(KEYS), st.none() | st.integers(0, 3), max_size=4)
changes = st.fixed_dictionaries({"t": row_edits}, optional={"u": row_edits, "bias": st.integers(0, 3)})


def columns(rows):
    return np.array(list(rows), np.int64), np.array(list(rows.values()), np.float32).reshape(-1, 1)


def bias(value):
    return np.full(3, value, np.float32)


def edited(rows, edits):
    return {key: value for key, value in {**rows, **edits}.items() if value is not None}


def changed(content, edits):
    return content | edits | {name: edited(content[name], edits.get(name, {})) for name in TABLES}


class Life(RuleBasedStateMachine):
    def __init__(self, url, cache_mb):
        super().__init__()
        self.store, self.model = kvexport.open_store(url, cache_mb=cache_mb), uuid.uuid4().hex
        self.versions, self.labels, self.earlier, self.hold, self.count = {}, {}, [], False, 0
        self.waiting = None  # The last delta under a hold, which the next one lies over.
        self.snapshots = []  # Those of the last step, which keep their rows in memory.
        self.export({}, stage=False, delta=False)

    def teardown(self):
        self.store.close()

    def live_content(self):
        return self.versions.get(self.labels.get("live"), FIRST)

    def go_live(self, number):
        if self.labels.get("live", number) != number:
            self.earlier.append(self.labels["live"])
        self.labels["live"] = number

    def stored(self, report, content, stage):
        self.count += 1
        self.versions[self.count] = content
        assert (report.version, report.live) == (self.count, not stage and not self.hold)
        if report.live:
            self.go_live(self.count)

    @rule(edits=changes, stage=st.booleans(), delta=st.booleans())
    def export(self, edits, stage, delta):
        content = changed(self.live_content(), edits)
        with tempfile.TemporaryDirectory() as directory:
            tables = {name: columns(content[name]) for name in TABLES}
            source = checkpoint(Path(directory), tables, {"bias": bias(content["bias"])})
            self.stored(self.store.export(source, self.model, stage=stage, delta=delta), content, stage)

    @rule(steps=st.lists(changes, min_size=1, max_size=3))
    def write_deltas(self, steps):
        for edits in steps:
            with self.store.writer(self.model, base="live") as writer:
                for name, edit in edits.items():
                    if name in TABLES:
                        writer.add_rows(name, *columns(edited({}, edit)))
                        writer.delete_rows(name, [key for key, value in edit.items() if value is None])
                    else:
                        writer.add(name, bias(edit))
            base = self.versions[self.waiting or self.labels["live"]]
            self.stored(writer.report, changed(base, edits), stage=False)
            self.waiting = self.count if self.hold else None

    @rule(data=st.data(), label=st.sampled_from(["live", "canary"]))
    def promote(self, data, label):
        number = data.draw(st.sampled_from(sorted(self.versions)))
        self.store.promote(self.model, number, label)
        if label == "live":
            self.go_live(number)
            self.hold, self.waiting = False, None
        self.labels[label] = number

    @precondition(lambda self: set(self.earlier) & set(self.versions) - {self.labels["live"]})
    @rule(hold=st.booleans())
    def roll_back(self, hold):
        while (number := self.earlier.pop()) not in self.versions or number == self.labels["live"]:
            pass
        assert self.store.rollback(self.model, hold=hold) == number
        self.labels["live"], self.hold, self.waiting = number, self.hold or hold, None

    @rule(keep=st.integers(1, 3))
    def prune(self, keep):
        self.store.prune(self.model, keep)
        kept = {*sorted(self.versions)[-keep:], *self.labels.values(), self.waiting} - {None}
        self.versions = {number: self.versions[number] for number in sorted(kept)}

    @invariant()
    def every_version_answers_as_its_dictionary(self):
        history = self.store.history(self.model)
        assert (history.labels, [info.version for info in history.versions]) == (self.labels, list(self.versions))
        self.snapshots = [self.store.snapshot(self.model, number) for number in self.versions]
        for snapshot, content in zip(self.snapshots, self.versions.values(), strict=True):
            for _ in ("before it is loaded", "and after"):
                for name in TABLES:
                    got = snapshot.lookup(name, KEYS)
                    assert got.found.tolist() == [key in content[name] for key in KEYS]
                    assert got.vectors[:, 0].tolist() == [content[name].get(key, 0) for key in KEYS]
                assert snapshot.preload(wait=60)
            assert snapshot.tensor("bias").tolist() == bias(content["bias"]).tolist()
        assert self.store.verify(self.model).ok
        if stats := self.store.cache_stats():
            assert 0 < stats.nbytes <= stats.budget


@pytest.mark.filterwarnings("ignore::hypothesis.errors.HypothesisWarning")
@pytest.mark.parametrize(
    ("backend", "cache_mb"),
    # 600 bytes hold one table whole and leave hot rows for the other; 1,500 hold the live version and little more.
    [
        ("lmdb", None),
        ("lmdb", 600 / 2**20),
        *(pytest.param(*case, marks=pytest.mark.heavy) for case in [("rocksdb", 1500 / 2**20), ("redis", 1)]),
    ],
)
def test_a_models_life(backend, cache_mb, request, monkeypatch):
    url = request.getfixturevalue(f"{backend}_url")
    monkeypatch.setattr(compare, "MAX_LAYERS", 3)
    quick = settings(
        max_examples=10,
        stateful_step_count=15,
        derandomize=True,
        deadline=None,
        phases=[Phase.generate],  # Shrinking a failure would take many minutes.
        suppress_health_check=list(HealthCheck),
    )
    run_state_machine_as_test(lambda: Life(url, cache_mb), settings=quick)
