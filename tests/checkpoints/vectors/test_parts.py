"""Directories of CSV and JSON parts."""

import gzip

import numpy as np
import pytest

from tests.checkpoints.loading import assert_refused, load, opened
from tests.checkpoints.vectors.tables import matrix_of, rows_of

ROWS = [(1, [0.5, 1.5]), (2, [2.5, 3.5]), (3, [4.5, 5.5])]
FORMS = {
    "csv": ("id,a,b\n", "{},{},{}\n"),
    "headerless": ("", "{},{},{}\n"),
    "text": ("", "{} {} {}\n"),
    "json": ("", '{{"id":{},"features":[{},{}]}}\n'),
}


def folder_of(directory, files):
    for name, content in files.items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return directory


@pytest.mark.parametrize("form", FORMS)
def test_parts_make_one_table_even_if_some_are_empty(tmp_path, form):
    header, row = FORMS[form]
    first, *rest = (row.format(key, *vector) for key, vector in ROWS)
    files = {"part-0-c000": header, "part-1-c000": header + first, "part-2-c000": "", "_SUCCESS": "", "README": "x"}
    folder = folder_of(tmp_path / "items", files | {"part-3-c000": gzip.compress("".join([header, *rest]).encode())})
    assert (opened(folder).entries[0].name, rows_of(folder)) == ("items", ROWS)


@pytest.mark.parametrize(("numbers", "missing"), [([0, 2], 1), ([1, 2], 0), ([0, 1], None)])
def test_a_gap_among_numbered_parts_is_held(tmp_path, numbers, missing):
    folder_of(tmp_path, {f"part-0000{number}.csv": f"{number},0.5,1.5\n" for number in numbers})
    expected = [] if missing is None else [("hold", True)]
    assert [(one.kind, f"not number {missing}" in one.text) for one in opened(tmp_path).findings] == expected


def test_a_key_in_any_part_decides_the_type(tmp_path):
    folder_of(tmp_path, {"part-0.csv": "7,0.5,1.5\n8,0.5,1.5\n", "part-1.csv": "x,0.5,1.5\n"})
    assert [key for key, _ in rows_of(tmp_path)] == [b"7", b"8", b"x"]


def test_a_lone_part_keeps_its_name_and_answers_to_the_directory(tmp_path):
    [table] = opened(folder_of(tmp_path / "items", {"part-0.csv": "7,0.5,1.5\n"})).entries
    assert (table.name, table.short_name) == ("part-0", "items")


def test_the_key_may_be_a_partition(tmp_path):
    folder_of(tmp_path, {f"item_id={key}/part-0.csv": f"v0,v1\n{a},{b}\n" for key, (a, b) in ROWS})
    assert rows_of(tmp_path) == ROWS


def test_parts_without_keys_are_numbered_only_when_asked(tmp_path):
    folder_of(tmp_path, {"part-10.csv": "2.5,3.5\n", "part-9.csv": "0.5,1.5\n"})
    assert_refused(tmp_path, "need not be in the order")
    assert matrix_of(tmp_path, key_column="none") == [[0.5, 1.5], [2.5, 3.5]]


@pytest.mark.parametrize(
    "other", ["[42, 3, 907]", '["a", "b"]', '{"a": 0, "b": 1}', '{"dim": 2, "lr": 0.1}', "42\n3\n"]
)
def test_ids_and_settings_beside_a_table_are_no_rivals(tmp_path, other):
    assert rows_of(folder_of(tmp_path, {"v.csv": "1,0.5,1.5\n", "other.json": other})) == ROWS[:1]


def test_parts_beside_a_checkpoint_do_not_hide_it(tmp_path):
    np.save(folder_of(tmp_path, {"logs/part-0.csv": "step,loss\n1,0.5\n"}) / "weights.npy", np.eye(2))
    assert list(load(tmp_path)) == ["weights"]


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"part-0.csv": "id,a,b\n1,0.5,1.5\n2,0.5,1.5\n", "part-1.csv": "id,b,a\n3,0.5,1.5\n"}, "same header"),
        ({"part-0.csv": "1,0.5,1.5\n2,0.5,1.5\n", "part-1.csv": "3,0.5\n"}, "part-1.csv, line 1 has 2 cells"),
        ({"part-0.csv": "1,0.5,1.5\n", "_temporary/0": ""}, "not finished"),
        ({"part-0.json": '{"id": 1, "v": [0.5]}\n', "part-1.json": bytes(9)}, "part-1.json.*JSON"),
        ({"part-0.csv": "1,0.5,1.5\n2,0.5,1.5\n", "part-1.csv.bak": "3,0.5,1.5\n"}, "several checkpoints"),
        ({"epoch1.csv": "1,0.5,1.5\n", "epoch2.csv": "1,0.5,1.5\n"}, "several checkpoints"),
    ],
    ids=range(6),
)
def test_bad_directories_are_refused(tmp_path, files, message):
    assert_refused(folder_of(tmp_path, files), message)
