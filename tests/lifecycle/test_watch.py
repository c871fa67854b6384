import json
import subprocess

import numpy as np
import pytest
from safetensors.numpy import save_file

import kvexport
from tests.support.bundles import delta_prefix, embedding_delta, write_bundle
from tests.support.tables import checkpoint, command, random_table

KEYS, VECTORS = random_table(50)


def save_tensorflow(directory, step):
    checkpoint(directory, {}, {"emb": VECTORS + step}, step=step)
    return directory / f"model.ckpt-{step}.data-00000-of-00001"


def save_files(directory, step):
    save_file({"emb": VECTORS + step}, directory / f"model-{step}.safetensors")
    return directory / f"model-{step}.safetensors"


def save_directories(directory, step):
    (directory / f"checkpoint-{step}").mkdir(exist_ok=True)
    return save_files(directory / f"checkpoint-{step}", step)


def settled(watcher):
    """Nothing is exported at first sight."""
    assert list(watcher.look()) == []
    return [report.version for report in watcher.look()]


@pytest.mark.parametrize("save", [save_tensorflow, save_files, save_directories])
def test_each_complete_checkpoint_is_exported_once_and_a_bad_one_is_survived(lmdb_url, tmp_path, save, caplog):
    store = kvexport.open_store(lmdb_url)
    watcher = store.watcher(tmp_path, "m")
    (tmp_path / "metrics.csv").write_text("step,loss,auc\n1,0.5,0.6\n2,0.4,0.7\n")
    assert settled(watcher) == []
    save(tmp_path, 8)
    save(tmp_path, 9)
    assert (settled(watcher), settled(watcher)) == ([1], [])

    half = save(tmp_path, 10)
    half.write_bytes(half.read_bytes()[:-9])
    assert settled(watcher) == []
    assert half.name in caplog.text
    assert np.array_equal(store.snapshot("m").tensor("emb"), VECTORS + 9)
    save(tmp_path, 10)
    assert settled(watcher) == [2]
    assert np.array_equal(store.snapshot("m").tensor("emb"), VECTORS + 10)
    assert settled(store.watcher(tmp_path, "m")) == []


def test_a_wrong_checksum_is_tried_once_and_increments_follow(lmdb_url, tmp_path, caplog):
    watcher = kvexport.open_store(lmdb_url).watcher(tmp_path, "m")
    data = save_tensorflow(tmp_path, 1)
    data.write_bytes(data.read_bytes()[::-1])
    assert (settled(watcher), settled(watcher)) == ([], [])
    assert caplog.text.count("has checksum") == 1
    checkpoint(tmp_path, {"t": (KEYS, VECTORS)}, step=2)
    assert settled(watcher) == [1]
    write_bundle(delta_prefix(tmp_path, 3), embedding_delta("t", KEYS[:2], -VECTORS[:2]))
    assert settled(watcher) == [2]


def test_the_command_runs_until_it_is_stopped(store_url, tmp_path):
    arguments = command("watch", tmp_path, "--model", "m", "--store", store_url, "--interval", 0.05, "--json")
    with subprocess.Popen(arguments, stdout=subprocess.PIPE) as process:
        try:
            for step in (1, 2):
                save_files(tmp_path, step)
                assert json.loads(process.stdout.readline())["version"] == step
        finally:
            process.terminate()
    assert process.returncode == 0


def test_it_never_goes_back(lmdb_url, tmp_path):
    store = kvexport.open_store(lmdb_url)
    watcher = store.watcher(tmp_path, "m")
    newest = [save_files(tmp_path, step) for step in (1, 2, 3)][-1]
    assert settled(watcher) == [1]
    newest.unlink()
    assert settled(watcher) == []
    save_files(tmp_path, 4)
    assert settled(watcher) == [2]
    store.rollback("m")
    store.delete("m", 2)
    assert settled(store.watcher(tmp_path, "m")) == []
