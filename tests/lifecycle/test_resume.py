"""Exports whose process is killed, interrupted, or not alone."""

import os
import signal
import subprocess
import sys
import time

import numpy as np
import pytest

import kvexport
from kvexport.commands import read
from kvexport.versions import cleanup, lease
from kvexport.writer import shares
from tests.support.stores import objects, quick_on_lmdb
from tests.support.tables import as_dict, checkpoint, command, random_table, scanned, write_table

KEYS, VECTORS = random_table(8000)
SMALL_TASKS = 30_000
STOPPED_HALFWAY = f"""
import os, sys, kvexport
from signal import SIGINT, default_int_handler, signal as on_signal
from kvexport.commands import read
from kvexport.writer import shares
read.PART_BYTES = shares.SHARE_BYTES = {SMALL_TASKS}
on_signal(SIGINT, default_int_handler)  # A shell makes its background jobs ignore it.
source, url, when, signal, workers = sys.argv[1:]
def progress(stage, done, total):
    if stage == when and done > 0.55 * total:
        os.kill(os.getpid(), int(signal))
kvexport.export(source, store=url, model="m", progress=progress, workers=int(workers))
"""


@pytest.fixture
def source(tmp_path, monkeypatch):
    monkeypatch.setattr(read, "PART_BYTES", SMALL_TASKS)
    monkeypatch.setattr(shares, "SHARE_BYTES", SMALL_TASKS)
    (tmp_path / "scratch").mkdir()
    monkeypatch.setenv("TMPDIR", str(tmp_path / "scratch"))
    np.save(tmp_path / "t.npy", VECTORS)
    return tmp_path / "t.npy"


def stop_halfway(source, url, stage="writing", how=signal.SIGKILL, workers=1):
    arguments = map(str, (source, url, stage, int(how), workers))
    # Its workers hold the pipes too, so this also waits for them to end.
    result = subprocess.run([sys.executable, "-c", STOPPED_HALFWAY, *arguments], capture_output=True, timeout=60)
    assert result.returncode == -how, result.stderr


@pytest.mark.parametrize("scratch_lost", [False, True])
def test_resume_skips_what_was_finished(store_url, source, scratch_lost):
    stop_halfway(source, store_url)
    for file in (source.parent / "scratch").glob("*/*") if scratch_lost else ():
        file.unlink()
    with kvexport.open_store(store_url) as store:
        assert store.models() == []
        report = store.export(source, "m", resume=True)
        assert (report.version, report.rows, report.rows_written) == (1, 8000, pytest.approx(4000, abs=1))
        assert store.verify("m", against=source).ok
    assert objects(store_url) == {"manifest": 1, "segment": 4}
    assert not list((source.parent / "scratch").iterdir())


def test_resume_reads_only_what_was_not_read(store_url, source):
    stop_halfway(source, store_url, "reading")
    totals = {}
    kvexport.export(
        source, store=store_url, model="m", resume=True, progress=lambda stage, _, n: totals.update({stage: n})
    )
    assert 0 < totals["reading"] < 0.6 * VECTORS.nbytes
    assert np.array_equal(kvexport.open_store(store_url).snapshot("m").tensor("t"), VECTORS)


def test_resume_notices_a_changed_source_even_with_its_old_size_and_time(store_url, source):
    stop_halfway(source, store_url)
    before, vectors = source.stat(), np.concatenate([VECTORS[:3000], -VECTORS[3000:]])
    np.save(source, vectors)
    os.utime(source, ns=(before.st_atime_ns, before.st_mtime_ns))
    report = kvexport.export(source, store=store_url, model="m", resume=True)
    assert report.rows_written == 8000 and "starting afresh" in report.warnings[0]
    assert np.array_equal(kvexport.open_store(store_url).snapshot("m").tensor("t"), vectors)


@pytest.mark.parametrize(("how", "workers"), [(signal.SIGKILL, 1), (signal.SIGKILL, 2), (signal.SIGINT, 2)])
@quick_on_lmdb
def test_a_stopped_export_leaves_live_alone_and_its_space_is_freed(store_url, source, how, workers):
    with kvexport.open_store(store_url) as store:
        write_table(store, KEYS[:9], VECTORS[:9])
        stop_halfway(source, store_url, how=how, workers=workers)
        if how == signal.SIGKILL:
            assert objects(store_url)["segment"] > 1
            store.prune("m", keep=5)
        assert scanned(store.snapshot("m")) == as_dict(KEYS[:9], VECTORS[:9])
    assert objects(store_url) == {"manifest": 1, "segment": 1}
    assert not list((source.parent / "scratch").glob("kvexport-*"))


def test_an_export_elsewhere_is_spared_while_it_renews_its_lease(lmdb_url, monkeypatch):
    monkeypatch.setattr(lease, "_RENEW_SECONDS", 0.01)
    monkeypatch.setattr(cleanup, "this_machine", lambda: "another")
    store = kvexport.open_store(lmdb_url)
    writer = store.writer("m")
    writer.add("w", VECTORS)
    store.prune("m", keep=1)
    assert store._existing("m").catalog().pending

    monkeypatch.setattr(lease, "LEASE_SECONDS", -1)
    while store._existing("m").catalog().pending:
        time.sleep(0.01)
        store.prune("m", keep=1)
    with pytest.raises(kvexport.ConflictError, match="no longer registered"):
        writer.finish()


def test_exporters_that_race_each_get_a_whole_version(store_url, tmp_path):
    sources = [checkpoint(tmp_path / str(n), {"t": (KEYS, VECTORS + n)}, step=n) for n in range(3)]
    racers = [
        subprocess.Popen(command("export", s, "--model", "m", "--store", store_url, "--keep", 3)) for s in sources
    ]
    assert [racer.wait() for racer in racers] == [0, 0, 0]
    with kvexport.open_store(store_url) as store:
        history = store.history("m")
        assert (history.live, sorted(info.step for info in history.versions)) == (3, [0, 1, 2])
        for info in history.versions:
            assert scanned(store.snapshot("m", info.version)) == as_dict(KEYS, VECTORS + info.step)
