import json
from decimal import Decimal

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from kvexport.checkpoints.columns import arrow
from tests.checkpoints.loading import assert_refused, load, opened
from tests.checkpoints.vectors.tables import matrix_of, rows_of

VECTORS = [[0.5, 1.5], [2.5, 3.5]]


def write(path, columns, **settings):
    path.parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(pa.table(columns), path, **settings)
    return path


def spark_vectors(indices):
    kind = {"type": pa.int8(), "size": pa.int32(), "indices": pa.list_(pa.int32()), "values": pa.list_(pa.float64())}
    return pa.array([{"type": 1, "indices": indices, "values": vector} for vector in VECTORS], pa.struct(kind))


@pytest.mark.parametrize(
    ("columns", "dtype"),
    [
        ({"features": VECTORS}, "float64"),
        ({"v": pa.array(VECTORS, pa.large_list(pa.float32()))}, "float32"),
        ({"v": pa.FixedSizeListArray.from_arrays(np.float16(VECTORS).ravel(), 2)}, "float16"),
        ({"v": pa.FixedShapeTensorArray.from_numpy_ndarray(np.float32(VECTORS))}, "float32"),
        ({"v": spark_vectors(None)}, "float64"),
        ({"f1": np.float32([1.5, 3.5]), "f0": np.float32([0.5, 2.5]), "year": [1999, 2001]}, "float32"),
        ({"embedding": VECTORS, "genres": [[1], [2, 3]], "__index_level_0__": [5, 6]}, "float64"),
    ],
)
def test_vectors_keep_their_type(tmp_path, columns, dtype):
    path = write(tmp_path / "items.data", {"id": [7, -1], **columns})
    assert rows_of(path) == [(7, VECTORS[0]), (-1, VECTORS[1])]
    assert opened(path).entries[0].dtype == dtype


@pytest.mark.parametrize(
    ("column", "keys"),
    [
        (pa.array([0, 2**64 - 1], pa.uint64()), [0, 2**64 - 1]),
        (pa.array([Decimal(1), Decimal(2**53 + 1)]), [1, 2**53 + 1]),
        (pa.array([907.0, 2.0**40]), [907, 2**40]),
        (pa.array(["007", ""]), [b"007", b""]),
        (pa.array(["é", "b"]).dictionary_encode(), ["é".encode(), b"b"]),
        (pa.array([b"\xff\0", b"ab"], pa.binary(2)), [b"\xff\0", b"ab"]),
    ],
)
def test_keys_come_back_exactly(tmp_path, column, keys):
    path = write(tmp_path / "t.parquet", {"sku": column, "v": VECTORS})
    assert rows_of(path) == list(zip(keys, VECTORS, strict=True))


def test_row_groups_are_shared_among_streams(tmp_path, monkeypatch):
    monkeypatch.setattr(arrow, "PIECE_BYTES", 500)
    path = write(tmp_path / "t.parquet", {"id": range(50), "v": [[n, 1.0] for n in range(50)]}, row_group_size=4)
    assert 1 < len(opened(path).entries[0].streams) < 13
    assert rows_of(path) == [(n, [n, 1]) for n in range(50)]


def test_a_model_directory_gives_a_table_for_each_output(tmp_path):
    columns = {"id": [1, 2], "features": VECTORS}
    files = [
        write(tmp_path / "itemFactors/part-0.parquet", pa.table(columns).slice(0, 0)),
        write(tmp_path / "itemFactors/part-1.parquet", columns),
        write(tmp_path / "userFactors/day=1/part-0", columns),
        write(tmp_path / "userFactors/day=2/part-0", columns | {"id": [3, 4]}),
    ]
    for name in ("userFactors/_SUCCESS", "itemFactors/.part-0.parquet.crc", "metadata/part-00000"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text("{}")
    keys = {name: list(table) for name, table in load(tmp_path).items()}
    assert keys == {"itemFactors": [1, 2], "userFactors": [1, 2, 3, 4]}
    assert list(map(str, opened(tmp_path).files)) == list(map(str, files))


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ({"id": [1, None], "v": VECTORS}, "row 2 has no key"),
        ({"id": [1, 2], "v": [[0.5], None]}, "'v' holds nulls"),
        ({"id": [1, 2], "v": [[0.5], [None]]}, "'v' holds nulls"),
        ({"id": [1, 2], "v0": [0.5, None], "v1": [0.5, 1.5]}, "'v0' holds nulls"),
        ({"id": [1, 2, 3], "v": [[0.5, 1.5], [0.5], [0.5, 1.5, 2.5]]}, "row 2: the vector has 1 values"),
        ({"id": [1.23e18, 2.0], "v": VECTORS}, "rounded"),
        ({"id": [1, 2], "a": VECTORS, "b": VECTORS}, "--vector-column"),
        ({"id": [1, 2], "v": spark_vectors([0, 5])}, "sparse"),
        ({"id": np.float32([7, 2**24]), "v": VECTORS}, "rounded"),
        ({"v0": np.int8([1, 2]), "v1": np.int8([3, 4])}, "keys or values"),
    ],
)
def test_bad_tables_are_refused(tmp_path, columns, message):
    assert_refused(write(tmp_path / "t.parquet", columns), message)


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda folder: (folder / "part-1.parquet").touch(), "part-1.parquet: cannot read it as Parquet"),
        (lambda folder: (folder / "_temporary").mkdir(), "not finished"),
        (lambda folder: (folder / "_delta_log").mkdir(), "Delta"),
        (lambda folder: write(folder / "part-1.parquet", {"id": ["a", "b"], "v": VECTORS}), "string in 'id'"),
        (lambda folder: write(folder / "part-1.parquet", {"id": [3], "v": [[0.5]]}), "has 1 values"),
    ],
)
def test_bad_directories_are_refused(tmp_path, spoil, message):
    write(tmp_path / "part-0.parquet", {"id": [1, 2], "v": VECTORS})
    spoil(tmp_path)
    assert_refused(tmp_path, message)


def with_range_index(columns, name, start, stop, step=1):
    index = {"kind": "range", "name": name, "start": start, "stop": stop, "step": step}
    return pa.table(columns).replace_schema_metadata({"pandas": json.dumps({"index_columns": [index]})})


@pytest.mark.parametrize("name", [None, "item_id", "film"])
def test_a_range_that_pandas_noted_gives_the_keys(tmp_path, name):
    table = with_range_index({"v": VECTORS}, name, 10, 30, 10)
    assert rows_of(write(tmp_path / "t.parquet", table, row_group_size=1)) == [(10, VECTORS[0]), (20, VECTORS[1])]


@pytest.mark.parametrize("index", [(0, 2), (5, 50)], ids=["row numbers", "left over from a larger table"])
@pytest.mark.parametrize("columns", [{"v": VECTORS}, {"0": [0.5, 2.5], "1": [1.5, 3.5]}])
def test_vectors_without_keys_are_a_matrix(tmp_path, columns, index):
    assert matrix_of(write(tmp_path / "t.parquet", with_range_index(columns, None, *index))) == VECTORS


def test_an_index_and_a_count_are_not_guessed_between(tmp_path):
    path = write(tmp_path / "t.parquet", {"v": VECTORS, "shop": [511, 77], "__index_level_0__": [42, 3]})
    assert_refused(path, "pandas' index.*--key-column shop")
    assert [key for key, _ in rows_of(path, key_column="__index_level_0__")] == [42, 3]


@pytest.mark.parametrize(("folders", "keys"), [(["3", "42"], [3, 42]), (["007", "a%2Fb"], [b"007", b"a/b"])])
def test_the_key_may_be_a_partition(tmp_path, folders, keys):
    for folder, vector in zip(folders, VECTORS, strict=True):
        write(tmp_path / f"item_id={folder}/part-0.parquet", {"clicks": [5], "v": [vector]})
    assert rows_of(tmp_path) == list(zip(keys, VECTORS, strict=True))
    write(tmp_path / "item_id=__HIVE_DEFAULT_PARTITION__/part-0.parquet", {"clicks": [5], "v": VECTORS[:1]})
    assert_refused(tmp_path, "has no key")


def test_files_with_unlike_names_are_tables_of_their_own(tmp_path):
    write(tmp_path / "users.parquet", {"id": [1, 2], "v": VECTORS})
    write(tmp_path / "items.parquet", {"id": [3, 4], "v": VECTORS})
    assert {name: list(table) for name, table in load(tmp_path).items()} == {"users": [1, 2], "items": [3, 4]}


def test_page_checksums_are_checked(tmp_path):
    path = write(tmp_path / "t.parquet", {"id": [1, 2], "v": VECTORS}, write_page_checksum=True, compression="none")
    path.write_bytes(path.read_bytes().replace(np.float64(2.5).tobytes(), np.float64(9.5).tobytes()))
    assert_refused(path, "checksum")


def test_single_value_columns_are_joined_across_blocks(tmp_path, monkeypatch):
    monkeypatch.setattr(arrow, "BLOCK_BYTES", 1000)
    columns = {"id": range(300), "v0": np.arange(300, dtype=np.float32), "v1": -np.arange(300, dtype=np.int16)}
    assert rows_of(write(tmp_path / "t.parquet", columns, row_group_size=70)) == [(n, [n, -n]) for n in range(300)]


@pytest.mark.parametrize(
    ("name", "numbers", "is_held"),
    [
        ("part-0000{}", [0, 2], True),
        ("emb_{}", [0, 1, 3], True),
        ("emb_{}", [1, 2, 3], False),
        ("emb_{}", [0, 1000, 2000], False),
    ],
)
def test_a_gap_among_the_parts_holds_the_version(tmp_path, name, numbers, is_held):
    for number in numbers:
        write(tmp_path / f"{name.format(number)}.parquet", {"id": [number], "v": VECTORS[:1]})
    assert [finding.kind for finding in opened(tmp_path).findings] == ["hold"] * is_held
