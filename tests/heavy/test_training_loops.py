"""The examples that export from a training loop: what is stored is what the framework holds at the end."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import kvexport

pytestmark = pytest.mark.heavy

ROOT = Path(__file__).parents[2]
RANK = """
import os, sys, numpy, torch, kvexport
from examples.pytorch_ranks import train
torch.distributed.init_process_group("gloo", os.environ["MEET"], rank=int(os.environ["RANK"]), world_size=2)
with kvexport.open_store() as store:
    model = train(store)
numpy.savez(sys.argv[1], user_ids=model.user_ids, **model.state_dict())
torch.distributed.destroy_process_group()
"""
FIT = """
import sys, numpy, kvexport
from examples.keras_callback import train
with kvexport.open_store() as store:
    numpy.savez(sys.argv[1], **{weight.path: weight.numpy() for weight in train(store).weights})
"""


def start(script, out, **variables):
    return subprocess.Popen([sys.executable, "-c", script, out], cwd=ROOT, env=os.environ | variables)


def finish(*processes):
    try:
        assert [process.wait(200) for process in processes] == [0] * len(processes)
    finally:
        for process in processes:
            process.kill()


def test_pytorch_ranks_write_one_version(store_url, tmp_path):
    # The ranks meet through a file, since PyTorch's TCP rendezvous listens on every interface.
    job = {"MEET": (tmp_path / "meet").as_uri(), "KVEXPORT_STORE": store_url}
    job["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    files = [tmp_path / f"{rank}.npz" for rank in range(2)]
    finish(*(start(RANK, file, RANK=str(rank), **job) for rank, file in enumerate(files)))

    ranks = [dict(np.load(file)) for file in files]
    with kvexport.open_store(store_url) as store:
        assert [(version.version, version.step) for version in store.history("ranker").versions] == [(1, 50), (2, 100)]
        snapshot = store.snapshot("ranker")
        assert {name: table.rows for name, table in snapshot.tables.items()} == {"user": 1000, "item": 400}
        assert_array_equal(snapshot.tensor("item"), np.concatenate([rank["items.weight"] for rank in ranks]))
        for rank in ranks:
            assert_array_equal(snapshot.lookup("user", rank["user_ids"]).vectors, rank["users.weight"])
            assert_array_equal(snapshot.tensor("head.weight"), rank["head.module.weight"])


def test_keras_callback_exports_each_epoch(lmdb_url, tmp_path):
    finish(start(FIT, tmp_path / "weights.npz", KVEXPORT_STORE=lmdb_url, KERAS_BACKEND="tensorflow"))

    weights = dict(np.load(tmp_path / "weights.npz"))
    with kvexport.open_store(lmdb_url) as store:
        assert [(version.version, version.step) for version in store.history("ranker").versions] == [(2, 100), (3, 150)]
        snapshot = store.snapshot("ranker")
        assert snapshot.tables.keys() == {"user", "item"}
        for path, values in weights.items():
            assert_array_equal(snapshot.tensor(path.removesuffix("/embeddings")), values)
