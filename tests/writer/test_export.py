import pickle
import time
from pathlib import Path

import numpy as np
import pytest

import kvexport
from kvexport.commands import read
from kvexport.workers import workspace
from kvexport.writer import shares
from tests.support.redis import RedisServer
from tests.support.tables import as_dict, checkpoint, random_table, scanned

KEYS, VECTORS = random_table(3000)
CORPUS = Path(__file__).parents[1] / "corpus"


def exported(url, source, **options):
    report = kvexport.export(source, store=url, model="m", **options)
    return report, kvexport.open_store(url).snapshot("m", report.version)


@pytest.mark.parametrize(
    ("name", "shape", "is_table"),
    [
        ("embeddings.word_embeddings.weight", (50, 4), True),
        ("transformer.wte.weight", (50, 4), True),
        ("item_factors", (50, 4), True),
        ("wide/weights", (5000, 1), True),
        ("dense/kernel", (5000, 4), False),
        ("embedding_proj.weight", (50, 4), False),
        ("ensemble.weight", (50, 4), False),
        ("embeddings.LayerNorm.weight", (50,), False),
    ],
)
def test_embedding_matrices_are_recognised_and_flags_override_it(lmdb_url, tmp_path, name, shape, is_table):
    source = checkpoint(tmp_path, {}, {name: np.zeros(shape, np.float32)})
    assert (name in exported(lmdb_url, source)[1].tables) == is_table
    assert (name in exported(lmdb_url, source, table="*")[1].tables) == (len(shape) == 2)
    assert not exported(lmdb_url, source, no_table=[name])[1].tables


def test_include_and_exclude(lmdb_url, tmp_path):
    source = checkpoint(tmp_path, {}, dict.fromkeys(["a/x", "a/y", "b[0]", "c"], VECTORS[0]))
    report, snapshot = exported(lmdb_url, source, include=["a/*", "b[0]"], exclude="*/y")
    assert list(snapshot.tensors) == ["a/x", "b[0]"]
    (no_table,) = report.warnings
    assert "no embedding table is exported" in no_table
    with pytest.raises(kvexport.CheckpointError, match="nothing to export: all its 4 entries are excluded"):
        exported(lmdb_url, source, exclude="*")


def test_tied_weights_are_stored_once(store_url):
    report, snapshot = exported(store_url, CORPUS / "torch_state_dict" / "model")
    sizes = {name: info.nbytes for name, info in snapshot.tensors.items()}
    assert report.bytes_written == sum(sizes.values()) - sizes["decoder.weight"]
    assert np.array_equal(snapshot.tensor("decoder.weight"), snapshot.tensor("user_emb.weight"))


def test_workers_give_the_same_digests(store_url, tmp_path, monkeypatch):
    monkeypatch.setattr(read, "PART_BYTES", 20_000)
    monkeypatch.setattr(shares, "SHARE_BYTES", 20_000)
    source = checkpoint(tmp_path, {"t": (KEYS, VECTORS)}, {"emb": VECTORS, "w": VECTORS.T})
    alone, together = (exported(store_url, source, workers=workers)[1] for workers in (1, 2))
    assert (together.tables, together.tensors) == (alone.tables, alone.tensors)
    assert scanned(together) == as_dict(KEYS, VECTORS)


def test_workers_keep_a_formats_rule_for_repeats_and_check_its_checksums(lmdb_url, tmp_path, monkeypatch):
    monkeypatch.setattr(read, "PART_BYTES", 20_000)
    stem = tmp_path / "tfra" / "t_mht_1of1_rank0_size1"
    stem.parent.mkdir()
    np.tile(KEYS, 2).tofile(f"{stem}-keys")
    np.concatenate([-VECTORS, VECTORS]).tofile(f"{stem}-values")
    assert scanned(exported(lmdb_url, stem.parent, workers=2, key_dtype="int64", value_dtype="float32")[1]) == as_dict(
        KEYS, VECTORS
    )

    (data,) = checkpoint(tmp_path / "tf", {"t": (KEYS, VECTORS)}).glob("*.data-*")
    data.write_bytes(data.read_bytes().replace(VECTORS[1500].tobytes(), VECTORS[0].tobytes()))
    with pytest.raises(kvexport.CheckpointError, match=f"{data.name}.*checksum"):
        exported(lmdb_url, data.parent, workers=2)


def test_a_source_that_changes_under_the_export_is_refused(lmdb_url, tmp_path):
    path = tmp_path / "emb.npy"
    np.save(path, VECTORS)

    def overwrite(stage, done, total):
        if (stage, done) == ("reading", total):
            np.save(path, -VECTORS)

    with pytest.raises(kvexport.CheckpointError, match="changed while it was being read"):
        exported(lmdb_url, path, progress=overwrite)


def test_a_throttled_export_waits_as_long_as_its_bytes_take(redis_url, tmp_path, monkeypatch):
    class Clock:
        now = time.monotonic()

        def monotonic(self):
            return self.now

        def sleep(self, seconds):
            self.now += seconds

    monkeypatch.setattr(workspace, "time", clock := Clock())
    report, _ = exported(redis_url, checkpoint(tmp_path, {"t": random_table(20_000)}), max_mb_per_s=0.01)
    assert clock.now - Clock.now == pytest.approx(report.bytes_written / 10_000, rel=0.1)


@pytest.mark.parametrize(
    "options", [{"dtype": "int3"}, {"workers": 0}, {"label": "7"}, {"max_row_drop": 5}, {"engine": "x"}]
)
def test_a_wrong_option_is_refused_before_anything_is_stored(lmdb_url, tmp_path, options):
    with pytest.raises(ValueError):
        exported(lmdb_url, checkpoint(tmp_path, {"t": (KEYS, VECTORS)}), **options)
    assert kvexport.open_store(lmdb_url).models() == []


@pytest.mark.parametrize(
    "options",
    [
        {"stage": "false"},
        {"keep": "3"},
        {"keep": 1.5},
        {"keep": True},
        {"max_drift": "0.1"},
        {"delta": "no"},
        {"label": 7},
        {"table": True},
        {"min_freq": "2"},
    ],
    ids=str,
)
def test_an_option_of_the_wrong_type_is_named(lmdb_url, tmp_path, options):
    with pytest.raises(ValueError, match=f"^{next(iter(options))} takes .*, not"):
        exported(lmdb_url, checkpoint(tmp_path, {"t": (KEYS, VECTORS)}), **options)
    assert kvexport.open_store(lmdb_url).models() == []


def test_other_keywords_have_their_types_checked_too(lmdb_url, tmp_path):
    source = checkpoint(tmp_path / "run", {"t": (KEYS, VECTORS)})
    report, _ = exported(lmdb_url, source, keep=np.int64(2), stage=np.bool_(False), scratch_dir=tmp_path)
    assert report.live
    store = kvexport.open_store(lmdb_url)
    for name, call in {
        "hold": lambda: store.rollback("m", hold="false"),
        "keep": lambda: store.prune("m", "3"),
        "parts": lambda: store.writer("m", job="j", part=0, parts="2"),
        "cache_mb": lambda: kvexport.open_store(lmdb_url, cache_mb="64"),
        "table": lambda: store.writer("m").add("w", VECTORS, table="false"),
    }.items():
        with pytest.raises(ValueError, match=f"{name} takes"):
            call()


def test_without_a_running_ray_the_engine_is_local_and_says_so(lmdb_url, tmp_path, monkeypatch):
    monkeypatch.delenv("RAY_ADDRESS", raising=False)
    report, snapshot = exported(lmdb_url, checkpoint(tmp_path, {"t": (KEYS, VECTORS)}), engine="ray", workers=2)
    assert scanned(snapshot) == as_dict(KEYS, VECTORS)
    assert report.warnings == ["Ray is not running and RAY_ADDRESS is not set, so this runs on local processes"]


def test_workers_wait_for_redis_as_long_as_the_store_was_told_to(tmp_path):
    with RedisServer() as server, server.client() as client:
        here = kvexport.open_store(server.url, timeout=0.05)._model("m")
        in_a_worker = pickle.loads(pickle.dumps(here))
        client.client_pause(2500)  # The default timeout would outlast this.
        with pytest.raises(kvexport.StoreError):
            in_a_worker.catalog()
