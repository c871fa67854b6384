"""Rolling a stream back, and keeping its versions."""

import json
import time
from datetime import timedelta

import pytest
from click.testing import CliRunner

import kvexport
from kvexport.cli import main
from kvexport.format import retention
from kvexport.streams import compaction, upkeep
from kvexport.tables.opened import Opener
from tests.support.stores import objects
from tests.support.streams import export, listed, push, rows, served, streaming


@pytest.fixture
def stream(lmdb):
    """Version 1 is of step 100, and versions 2 to 5 set the keys 1 to 4 at the steps 110 to 140."""
    export(lmdb)
    with streaming(lmdb) as opened:
        for key in range(1, 5):
            push(opened, key, key, 100 + 10 * key)
        yield opened


@pytest.fixture
def cli(lmdb):
    def invoke(*arguments, status=0):
        result = CliRunner().invoke(main, [*map(str, arguments), "--store", lmdb.location], catch_exceptions=False)
        assert result.exit_code == status, result.output
        return result.output

    return invoke


@pytest.mark.parametrize(("target", "version"), [({}, 4), ({"to_step": 125}, 3), ({"to_full": True}, 1)])
def test_after_a_rollback_the_stream_waits_for_resume(lmdb, stream, target, version):
    assert lmdb.rollback("m", **target) == version
    assert push(stream, 5, 5, 150) == push(stream, 6, 6, 160) == version
    assert (lmdb.history("m").paused, lmdb.resume("m"), push(stream, 7, 7, 170)) == ("run7", 7, 8)
    assert served(lmdb, "user", range(1, 8)) == [key * (key < version or key > 4) for key in range(1, 8)]
    assert lmdb.history("m").paused is None


def test_a_rollback_to_a_time(lmdb, stream):
    first, _, third, *_ = (info.created for info in lmdb.history("m").versions)
    assert lmdb.rollback("m", to_time=third + timedelta(microseconds=1)) == 3
    with pytest.raises(kvexport.NotFoundError, match="was live by"):
        lmdb.rollback("m", to_time=first - timedelta(seconds=1))


def test_a_rollback_never_goes_to_what_was_rolled_back(lmdb, stream):
    lmdb.rollback("m", to_step=110)
    push(stream, 5, 5, 150)
    lmdb.resume("m")
    assert lmdb.rollback("m", to_step=140) == 2


def test_a_full_export_waits_with_its_paused_run_but_another_run_goes_live(lmdb, stream):
    lmdb.rollback("m", to_full=True)
    push(stream, 5, 5, 160)
    assert not export(lmdb, 50, step=150).live
    push(stream, 6, 6, 170)
    lmdb.resume("m")
    assert served(lmdb, "user", [4, 5, 6]) == [50, 5, 6]
    lmdb.rollback("m")
    assert export(lmdb, run="run8").live
    assert lmdb.history("m").paused is None


def test_a_paused_stream_does_not_prune_a_staged_export(lmdb, stream):
    lmdb.rollback("m", to_full=True)
    staged = export(lmdb, 50, step=150, stage=True).version
    with streaming(lmdb, keep=1) as pruning:
        push(pruning, 5, 5, 160)
    lmdb.promote("m", staged)
    assert served(lmdb, "user", [4, 5]) == [50, 5]


def test_a_rollback_during_a_compaction_keeps_the_rows_that_it_brings_back(lmdb, stream, monkeypatch):
    stream.add_rows("word", ["a"], rows(1))
    stream.flush()
    with lmdb.writer("m", base="live") as delta:  # From here on, the log has rows of "user" that no entry uses.
        delta.add_rows("user", [0], rows(9))
    build = compaction.build
    monkeypatch.setattr(compaction, "build", lambda *arguments: (lmdb.rollback("m"), build(*arguments))[1])
    compaction.compact(lmdb._model("m"), Opener())
    assert served(lmdb, "user", range(3)) + served(lmdb, "word", ["a"]) == [0, 1, 2, 1]


def test_the_command_line(lmdb, stream, cli):
    assert "2-4" in (folded := cli("list", "m")) and "110-130" in folded and "3 deltas" in folded
    assert len(cli("list", "m", "--all").splitlines()) == len(folded.splitlines()) + 2
    assert "kvexport resume m" in cli("rollback", "m", "--to-step", 130)
    assert "Version 4 of m is live" in cli("rollback", "m", "--to-time", "2999-01-05T02:00Z")
    assert json.loads(cli("rollback", "m", "--to-full", "--json"))["version"] == 1
    push(stream, 5, 5, 150)
    assert "kvexport resume m" in cli("list", "m")
    assert "Version 6 of m is live" in cli("resume", "m")
    assert "zone" in cli("rollback", "m", "--to-time", "2027-01-05T02:00", status=2)
    assert "only one" in cli("rollback", "m", "--to-full", "--to-step", 1, status=2)
    assert "step 99" in cli("rollback", "m", "--to-step", 99, status=1)
    assert "such as" in cli("prune", "m", "--keep-for", "soon", status=2)
    assert "Removed 4 versions" in cli("prune", "m", "--keep", 1)


def test_the_full_version_under_the_live_one_goes_only_on_request(lmdb, stream):
    assert lmdb.prune("m", keep=3) == [2]
    assert lmdb.prune("m", keep=0, keep_full=0) == [1, 3, 4]
    assert served(lmdb, "user", range(5)) == [0, 1, 2, 3, 4]


def test_keeping_by_age_and_by_full_versions(lmdb, stream, monkeypatch):
    export(lmdb, step=200)
    export(lmdb, step=300)
    push(stream, 1, 1, 310)
    assert lmdb.prune("m", keep_for="1h") == []
    later = time.time() + 7200
    monkeypatch.setattr(time, "time", lambda: later)
    assert lmdb.prune("m", keep_for="1h", keep_full=2) == [1, 2, 3, 4, 5]
    assert lmdb.prune("m", keep_for="1h") == [6]


def test_a_stream_with_retention_keeps_the_store_flat(store, store_url, monkeypatch):
    monkeypatch.setattr(upkeep, "COMPACT_BATCHES", 3)
    export(store)
    with streaming(store, keep=2) as stream:
        for value in range(1, 16):
            push(stream, 1, value)
            stream._upkeep.stop()
    assert (listed(store), served(store, "user", [1])) == ([1, 15, 16], [15])
    assert objects(store_url)["manifest"] <= 4  # With those that the kept ones amend.
    assert objects(store_url)["batch"] <= 3


def test_old_streamed_versions_are_thinned_to_the_compacted_and_the_labelled(lmdb, stream, monkeypatch):
    monkeypatch.setattr(retention, "MAX_STREAMED", 2)
    monkeypatch.setattr(upkeep, "COMPACT_BATCHES", 5)
    lmdb.promote("m", 3, "good")
    for value in range(4):
        push(stream, 1, value)
        stream._upkeep.stop()
    assert listed(lmdb) == [1, 3, 6, 8, 9]
