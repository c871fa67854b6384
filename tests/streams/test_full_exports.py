"""Full exports and ordinary deltas beside a stream."""

import numpy as np
import pytest

import kvexport
from kvexport.streams import catch_up
from tests.support.streams import export, listed, push, rows, served, streaming
from tests.support.tables import checkpoint


def from_checkpoint(store, directory, value, step, **options):
    tables = {"user": (range(20), rows(value, *[0] * 19)), "item": ([1], rows(0))}
    return store.export(checkpoint(directory / str(step), tables, step=step), "m", run="run7", **options)


@pytest.mark.parametrize(("run", "step"), [("run8", 150), (None, 201)])
def test_an_export_of_another_run_fences_the_stream_off(store, run, step):
    export(store)
    stream = streaming(store)
    push(stream, 1, 1, 201)
    report = export(store, 50, step=step, run=run)
    assert report.live
    assert "can write no more" in report.warnings[0]
    for call in (lambda: push(stream, 2, 2, 202), stream.close, lambda: streaming(store)):
        with pytest.raises(kvexport.ConflictError, match="'run7' may not write"):
            call()
    assert (served(store, "user", [1, 2]), listed(store)) == ([50, 50], [1, 2, 3])


def test_a_restarted_stream_goes_on_only_over_its_own_unnamed_export(lmdb):
    export(lmdb, run=None)
    with streaming(lmdb) as stream:
        push(stream, 1, 1)
    export(lmdb, run="run8")
    lmdb.promote("m", 1)
    with pytest.raises(kvexport.ConflictError, match="names no run"):
        streaming(lmdb, "run8")
    with streaming(lmdb, None) as stream:
        assert stream.run == "run7"


def test_a_delta_of_another_run_is_refused(lmdb):
    export(lmdb)
    with pytest.raises(kvexport.ConflictError, match="run8"), lmdb.writer("m", base="live", run="run8") as delta:
        delta.add_rows("user", [1], rows(1))


def test_a_stream_does_not_bring_a_deleted_model_back(lmdb):
    export(lmdb)
    stream = streaming(lmdb)
    lmdb.delete("m")
    stream.add_rows("user", [1], rows(1))
    with pytest.raises(kvexport.ConflictError, match="deleted"):
        stream.close()
    assert lmdb.models() == []


def test_a_compared_export_goes_live_while_the_stream_moves_on(lmdb, tmp_path, storing):
    from_checkpoint(lmdb, tmp_path, 0, 100)
    with streaming(lmdb) as stream:
        stream.add_rows("item", [1], rows(0), step=140)  # The export has this table just as it was streamed.
        push(stream, 1, 1, 140)
        steps = [160]

        def progress(*_):
            while steps:
                push(stream, 2, 2, steps.pop())

        assert from_checkpoint(lmdb, tmp_path, 50, 150, delta=True, progress=progress).live
        assert served(lmdb, "user", [0, 1, 2]) + served(lmdb, "item", [1]) == [50, 0, 2, 0]
        stream.add_rows("item", [2], rows(3), step=170)
    assert served(lmdb, "item", [1, 2]) == [0, 3]
    assert all(lmdb.verify("m", version).ok for version in listed(lmdb))


def test_a_staged_export_gets_the_steps_up_to_its_promotion(lmdb, storing):
    export(lmdb)
    with streaming(lmdb, keep=1) as stream:
        push(stream, 1, 1, 140)
        staged = export(lmdb, 50, step=150, stage=True).version
        push(stream, 2, 2, 160)
        push(stream, 3, 3, 170)
        assert served(lmdb, "user", [0, 1, 2]) == [0, 1, 2]
        assert lmdb.promote("m", staged) == lmdb.history("m").live
        push(stream, 4, 4, 180)
    assert served(lmdb, "user", range(5)) == [50, 50, 2, 3, 4]


@pytest.mark.parametrize("after_a_delta", [False, True])
@pytest.mark.parametrize(("step", "reason"), [(None, "without --step"), (90, "Export a later checkpoint")])
def test_an_export_that_would_lose_steps_stays_staged(lmdb, step, reason, after_a_delta):
    export(lmdb)
    with streaming(lmdb) as stream:
        push(stream, 1, 1, 201)
        if after_a_delta:
            with lmdb.writer("m", base="live") as delta:
                delta.add_rows("word", ["a"], rows(1))
        report = export(lmdb, 50, step=step)
        assert not report.live
        assert reason in report.held_back[0]
        assert lmdb.history("m").versions[-1].held_back == report.held_back
        push(stream, 2, 2, 202)
    assert served(lmdb, "user", range(3)) == [0, 1, 2]


def test_an_export_of_another_width_stays_staged(lmdb):
    export(lmdb)
    with streaming(lmdb) as stream:
        push(stream, 1, 1, 201)
    with lmdb.writer("m", run="run7", step=150) as full:
        full.add_rows("user", [1], np.ones((1, 8), np.float32))
    assert (full.report.live, served(lmdb, "user", [1])) == (False, [1])


def test_steps_that_come_between_the_rounds_of_catching_up_are_kept(lmdb, monkeypatch):
    monkeypatch.setattr(catch_up, "LAST_ROUND_BYTES", 0)
    export(lmdb)
    with streaming(lmdb, keep=1) as stream:
        stream.add_rows("user", range(10), rows(*[1] * 10), step=160)
        stream.flush()
        meanwhile(monkeypatch, lambda: (stream.delete_rows("user", [1], step=170), push(stream, 2, 2)))
        assert export(lmdb, 50, step=150).live
    assert served(lmdb, "user", [0, 1, 2, 10]) == [1, None, 2, 50]


def test_what_is_rolled_back_between_the_rounds_does_not_come_back(lmdb, monkeypatch):
    monkeypatch.setattr(catch_up, "LAST_ROUND_BYTES", 0)
    export(lmdb)
    with streaming(lmdb) as stream:
        push(stream, 1, 666, 160)
        meanwhile(monkeypatch, lambda: (lmdb.rollback("m"), push(stream, 2, 2, 170)))
        export(lmdb, 50, step=150)
        lmdb.resume("m")
    assert served(lmdb, "user", [0, 1, 2]) == [50, 50, 2]


def meanwhile(monkeypatch, act):
    """Acts once, after the first round of catching up."""
    lay_over, acts = catch_up._Rounds._lay_over, [act]

    def disturbed(*arguments, **keywords):
        lay_over(*arguments, **keywords)
        while acts:
            acts.pop()()

    monkeypatch.setattr(catch_up._Rounds, "_lay_over", disturbed)


@pytest.mark.parametrize("job", [{}, {"job": "j", "part": 0, "parts": 1}], ids=["writer", "job"])
def test_a_slow_delta_gets_past_a_stream_on_another_table(lmdb, storing, job):
    export(lmdb)
    with streaming(lmdb, keep=1) as stream:
        push(stream, 1, 1, 160)
        with lmdb.writer("m", base="live", **job) as slow:
            slow.add_rows("word", ["a"], rows(9))
            push(stream, 2, 2, 170)
        if job:
            push(stream, 2, 2, 170)
            lmdb.commit("m", "j")
        assert served(lmdb, "user", [1, 2]) + served(lmdb, "word", ["a"]) == [1, 2, 9]
        assert lmdb.verify("m").ok
        assert export(lmdb, 50, step=165).live  # The delta has no step, but what lies under it has.
    assert served(lmdb, "user", [1, 2]) == [50, 2]


def test_a_delta_on_a_streamed_table_counts_unless_it_is_overtaken(lmdb, storing):
    export(lmdb)
    with streaming(lmdb) as stream:
        push(stream, 1, 1)
        stream._upkeep.stop()
        with lmdb.writer("m", base="live") as delta:
            delta.add_rows("user", [2], rows(2))
        with pytest.raises(kvexport.ConflictError), lmdb.writer("m", base="live") as late:
            late.add_rows("user", [3], rows(3))
            push(stream, 4, 4)
    assert served(lmdb, "user", range(5)) == [0, 1, 2, 0, 4]
    assert lmdb.verify("m").ok
