import ml_dtypes
import numpy as np
import pyarrow.parquet as pq
import pytest
from safetensors import safe_open
from safetensors.numpy import save_file

import kvexport
from kvexport.commands.restore import restore
from tests.checkpoints.loading import CORPUS, assert_refused, assert_same, comparable, contents, in_halves, load, opened

IDS = np.array([0, -1, 2**53 + 1, 2**63 - 1, -(2**63)])
WORDS = [b"", "東京".encode(), b"x" * 700, b"a\0", b"007"]
ROWS = np.arange(15, dtype=np.float32).reshape(5, 3)
both_formats = pytest.mark.parametrize("format", ["safetensors", "parquet"])


@pytest.fixture
def store(lmdb):
    return lmdb


@pytest.fixture
def users(store):
    with store.writer("users") as writer:
        writer.add_rows("user", IDS, ROWS)
    return store.snapshot("users")


@pytest.fixture
def mixed(store):
    with store.writer("mixed", allow_nan=True) as writer:
        writer.add_rows("user", IDS, ROWS.astype(ml_dtypes.bfloat16))
        writer.add_rows("User", IDS.view(np.uint64), ROWS.astype(np.int8))
        writer.add_rows("../words", WORDS, ROWS.astype(np.float16))
        writer.add_rows("raw", [b"\xff", b"ok"], ROWS[:2].astype(np.complex64))
        writer.add_rows("nobody", np.array([], "S1"), ROWS[:0])
        writer.add("user.keys", ROWS > 4)
        writer.add("__metadata__", np.array(1.5))
        writer.add("optimizer.state.0.exp_avg", np.array([np.nan, -0.0, np.inf]))
        writer.add("labels", np.array([WORDS[:2], WORDS[2:4]], object))
        writer.add("title", np.array(b"\xfe", object))
        writer.add("waves", (ROWS + 1j).astype(np.complex128).reshape(5, 1, 3))
        writer.add("empty", np.zeros((3, 0), np.float32))
    return store.snapshot("mixed")


def everything(snapshot):
    infos = {**snapshot.tensors, **snapshot.tables}
    return (
        {name: (info.short_name, info.dtype, info.shape) for name, info in infos.items()},
        {name: comparable(snapshot.tensor(name)) for name in snapshot.tensors},
        {name: (info.key_type, info.dense, rows_of(snapshot, name)) for name, info in snapshot.tables.items()},
    )


def rows_of(snapshot, table):
    batches = snapshot.scan(table)
    return {key: row.tobytes() for keys, rows in batches for key, row in zip(keys.tolist(), rows, strict=True)}


def assert_round_trip(store, url, snapshot, out, format=None):
    restore(snapshot, out, format)
    kvexport.export(out, store=url, model="again", allow_nan=True)
    assert everything(store.snapshot("again")) == everything(snapshot)


@both_formats
def test_every_kind_of_entry_comes_back(store, lmdb_url, mixed, tmp_path, format):
    assert_round_trip(store, lmdb_url, mixed, tmp_path / "out", format)
    assert [path.name for path in tmp_path.iterdir()] == ["out"]


@both_formats
@pytest.mark.parametrize(
    ("case", "options"),
    [
        ("torch_dtypes", {}),
        ("torch_nested", {"with_optimizer": True, "table": "model.mlp.0.weight"}),
        ("dcp_torchrec", {"dtype": "float16"}),
        ("tf2_hash_tables", {}),
    ],
)
def test_checkpoints_come_back(store, lmdb_url, tmp_path, format, case, options):
    kvexport.export(CORPUS / case / "model", store=lmdb_url, model="first", allow_nan=True, **options)
    assert_round_trip(store, lmdb_url, store.snapshot("first"), tmp_path / "out", format)


@both_formats
def test_in_many_blocks(store, lmdb_url, tmp_path, monkeypatch, format):
    monkeypatch.setattr("kvexport.commands.restore_parquet.ROW_GROUP_BYTES", 1000)
    for module in ("parquet", "safetensors"):
        monkeypatch.setattr(f"kvexport.checkpoints.restored.{module}.BLOCK_BYTES", 50_001)
    values = np.random.default_rng(0).normal(size=(6000, 100))
    with store.writer("large") as writer:
        writer.add_rows("words", [b"%d" % n * (n % 300 + 1) + b"/%d" % n for n in range(6000)], values)
        writer.add("item_embedding", values)
        writer.add("cube", (values + 1j).reshape(60, 100, 100))
    assert_round_trip(store, lmdb_url, store.snapshot("large"), tmp_path / "out", format)


def test_the_safetensors_library_loads_it(mixed, tmp_path):
    restore(mixed, tmp_path / "out.safetensors")
    with safe_open(tmp_path / "out.safetensors", "numpy") as file:
        arrays = {name: file.get_tensor(name) for name in file.offset_keys()}
    assert np.array_equal(arrays["user.keys"], ROWS > 4)
    assert dict(zip(arrays["user.keys_"].tolist(), arrays["user.values"].tolist(), strict=True))[-1] == [3, 4, 5]
    words = np.split(arrays["../words.bytes"], arrays["../words.offsets"][1:-1])
    assert {word.tobytes() for word in words} == set(WORDS)


def test_workers_can_share_restored_tables(mixed, tmp_path):
    restore(mixed, tmp_path / "out")
    tables = {
        entry.name: contents(entry, in_halves) for entry in opened(tmp_path / "out").entries if entry.name == "../words"
    }
    assert_same(tables, {"../words": rows_of(mixed, "../words")})


def test_one_table_is_one_plain_parquet_file(store, lmdb_url, users, tmp_path):
    assert_round_trip(store, lmdb_url, users, tmp_path / "renamed.parquet")
    columns = pq.read_table(tmp_path / "renamed.parquet").to_pydict()
    assert dict(zip(columns["key"], columns["vector"], strict=True)) == dict(zip(IDS, ROWS.tolist(), strict=True))


def test_parquet_has_types_that_spark_reads(mixed, tmp_path):
    restore(mixed, tmp_path / "out.parquet")
    schemas = {path.stem: pq.read_schema(path) for path in (tmp_path / "out.parquet").glob("*.parquet")}
    assert schemas["words"].field("vector").type.value_type == "float32"
    assert (schemas["words"].field("key").type, schemas["raw"].field("key").type) == ("string", "binary")


def test_a_lost_or_damaged_parquet_file_is_noticed(mixed, tmp_path):
    restore(mixed, tmp_path / "out", "parquet")
    file = tmp_path / "out/words.parquet"
    file.write_bytes(file.read_bytes().replace(b"007", b"008"))
    assert_refused(tmp_path / "out", "checksum")
    file.unlink()
    assert_refused(tmp_path / "out", "words.parquet, which is missing")


def test_a_file_edited_under_the_old_metadata(users, tmp_path):
    restore(users, tmp_path / "out")
    with safe_open(tmp_path / "out", "numpy") as file:
        metadata = file.metadata()
    save_file({"user.keys": IDS, "user.values": ROWS, "added": ROWS}, tmp_path / "more", metadata)
    assert set(load(tmp_path / "more")) == {"user", "added"}
    save_file({"user.keys": IDS[:2], "user.values": ROWS}, tmp_path / "less", metadata)
    assert_refused(tmp_path / "less", r"'user' is not the float32 \[5, 3\]")


@both_formats
def test_nothing_is_overwritten(users, tmp_path, format):
    (tmp_path / "out").write_text("mine")
    with pytest.raises(FileExistsError, match="already exists"):
        restore(users, tmp_path / "out", format)
    assert (tmp_path / "out").read_text() == "mine"


@both_formats
def test_a_failure_leaves_nothing_behind(users, tmp_path, monkeypatch, format):
    def failing_scan(table):
        yield IDS[:2], ROWS[:2]
        raise kvexport.StoreError("lost")

    monkeypatch.setattr(users, "scan", failing_scan)
    with pytest.raises(kvexport.StoreError):
        restore(users, tmp_path / "out", format)
    assert list(tmp_path.iterdir()) == []
