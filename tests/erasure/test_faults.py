"""However an erasure fails or is killed, every version stays right, and running it again finishes it."""

import os
import signal
from contextlib import suppress
from itertools import count
from multiprocessing import get_context

import pytest

import kvexport
from tests.erasure.traces import held
from tests.support.stores import Fault, objects, quick_on_lmdb
from tests.support.tables import as_dict, checkpoint, random_table, scanned, write_table

KEYS, VECTORS = random_table(20)
WHOLE = [as_dict(KEYS, VECTORS), as_dict(KEYS, VECTORS) | as_dict(KEYS[:2], -VECTORS[:2])]
ERASED = [{key: row for key, row in rows.items() if key != KEYS[0]} for rows in WHOLE]


def write_history(store, model):
    write_table(store, KEYS, VECTORS, model)
    write_table(store, KEYS[:2], -VECTORS[:2], model, base="live")


def assert_recovers(store, url, model):
    def versions():
        assert store.verify(model, 1).ok and store.verify(model, 2).ok and store.history(model).live == 2
        return [scanned(store.snapshot(model, number)) for number in (1, 2)]

    assert versions() == (ERASED if store.erased(model) else WHOLE)
    store.erase(model, "t", KEYS[:1], cancel_exports=True)
    assert versions() == ERASED
    assert objects(url, model) == {"erased": 1, "rewritten": 2, "segment": 2, "changes": 1}
    assert not any(held(url, KEYS[0], VECTORS[0], -VECTORS[0]))
    store.delete(model)


@pytest.mark.heavy
@pytest.mark.parametrize("after", [False, True], ids=["lasting", "after it took effect"])
def test_every_backend_call_may_fail(store, store_url, after):
    # The two kinds take turns. The calls are the same on every backend, so the slower ones get a sample.
    for at in count(after, 2 if store_url.startswith("lmdb") else 15):
        model, fault = f"m{at}", Fault(at, after=after, lasting=not after)
        write_history(store, model)
        with fault.store(store_url) as failing, suppress(kvexport.StoreError):
            failing.erase(model, "t", KEYS[:1])
        assert_recovers(store, store_url, model)
        if not fault.happened:
            break
    assert at > 20


def kill_this_process(_):
    os.kill(os.getpid(), signal.SIGKILL)


def die_at(at, url, act):
    """Tells whether the call came."""
    fault = Fault(at, after=True, error=kill_this_process)
    process = get_context("fork").Process(target=lambda: act(fault.store(url)))
    process.start()
    process.join()
    assert process.exitcode in (0, -signal.SIGKILL)
    return bool(process.exitcode)


@quick_on_lmdb
@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_killed_erasure_is_finished_by_the_next(store, store_url):
    for at in count(3, 11):
        write_history(store, model := f"m{at}")
        killed = die_at(at, store_url, lambda dying: dying.erase(model, "t", KEYS[:1]))
        assert_recovers(store, store_url, model)
        if not killed:
            break
    assert at > 20


@pytest.mark.filterwarnings("ignore:.*fork")
def test_what_a_killed_export_left_goes_too(lmdb, lmdb_url, tmp_path):
    def export_until_written(store):
        def progress(stage, done, total):
            if stage == "writing" and done == total and objects(lmdb_url)["receipt"]:
                kill_this_process(None)

        store.export(source, "m", progress=progress)

    source = checkpoint(tmp_path, {"t": (KEYS, 2 * VECTORS)})
    write_history(lmdb, "m")
    assert die_at(-1, lmdb_url, export_until_written) and held(lmdb_url, 2 * VECTORS[0]) == [True]
    assert lmdb.erase("m", "t", KEYS[:1]).exports_in_progress == 0
    assert held(lmdb_url, 2 * VECTORS[0]) == [False]


@pytest.mark.parametrize("meanwhile", ["a delta", "a prune", "another erasure"])
def test_the_model_changes_during_the_rewrite(lmdb, lmdb_url, meanwhile):
    acts = {
        "a delta": lambda: write_table(lmdb, KEYS[:3], 3 * VECTORS[:3], base="live"),
        "a prune": lambda: write_table(lmdb, KEYS[:3], 3 * VECTORS[:3], keep=1),
        "another erasure": lambda: lmdb.erase("m", "t", KEYS[1:2]),
    }
    write_history(lmdb, "m")
    lmdb.erase("m", "t", KEYS[:1], progress=lambda *_: acts.pop(meanwhile, str)())
    assert meanwhile not in acts
    assert not any(held(lmdb_url, KEYS[0], VECTORS[0], -VECTORS[0], 3 * VECTORS[0]))
    assert all(lmdb.verify("m", info.version).ok for info in lmdb.history("m").versions)
    assert lmdb.snapshot("m").lookup("t", KEYS[:3]).found.tolist() == [False, meanwhile != "another erasure", True]
