import json

import pytest

from tests.checkpoints.loading import assert_refused, load
from tests.checkpoints.vectors.tables import matrix_of, rows_of, saved

ROWS = [(42, [0.5, -1.25]), (3, [2, 0.125])]
RECORDS = [{"id": key, "title": "x", "embedding": vector} for key, vector in ROWS]


def as_lines(values):
    return "".join(json.dumps(value) + "\n" for value in values)


SAVED_AS = {
    "lines": as_lines(RECORDS),
    "lines from Windows": "\ufeff" + as_lines(RECORDS).replace("\n", "\r\n\r\n"),
    "a field for each value": as_lines({"v1": vector[1], "id": key, "v0": vector[0]} for key, vector in ROWS),
    "a batch of one": as_lines({"id": key, "v": [vector]} for key, vector in ROWS),
    "numbers as text": as_lines({"id": key, "v": list(map(str, vector))} for key, vector in ROWS),
    "a list as text": as_lines({"id": key, "v": str(vector)} for key, vector in ROWS),
    "Spark's vectors": as_lines({"id": key, "features": {"type": 1, "values": vector}} for key, vector in ROWS),
    "ids as floats": as_lines({"id": float(key), "v": vector} for key, vector in ROWS),
    "a member on each line": as_lines({key: vector} for key, vector in ROWS),
    "an object": json.dumps(dict(ROWS)),
    "an indented object": json.dumps(dict(ROWS), indent=2),
    "an object in UTF-16": json.dumps(dict(ROWS)).encode("utf-16"),
    "an object of objects": json.dumps({key: {"title": "x", "vector": vector} for key, vector in ROWS}),
    "an array": json.dumps(RECORDS),
    "an array of pairs": json.dumps(ROWS, indent=1),
    "parallel lists": json.dumps({"ids": [42, 3], "embeddings": [v for _, v in ROWS], "included": ["embeddings"]}),
    "pandas by index": json.dumps(dict(enumerate(RECORDS))),
    "pandas by columns": json.dumps({name: dict(enumerate(row[name] for row in RECORDS)) for name in RECORDS[0]}),
    "pandas split": json.dumps({"columns": [0, 1], "index": [42, 3], "data": [v for _, v in ROWS]}),
    "an array in a reply": json.dumps({"object": "list", "data": RECORDS, "usage": {}}),
}


@pytest.mark.parametrize("form", SAVED_AS)
def test_a_table_is_the_same_however_it_was_saved(tmp_path, form):
    assert rows_of(saved(tmp_path, SAVED_AS[form])) == ROWS


@pytest.mark.parametrize(
    "document",
    [
        {"users": RECORDS, "items": [{"id": 7, "vector": [1.5]}]},
        {"users": dict(ROWS), "items": {"7": [1.5]}},
        {"users_ids": [42, 3], "users": [vector for _, vector in ROWS], "items_ids": [7], "items": [[1.5]]},
    ],
)
def test_two_arrays_are_two_tables(tmp_path, document):
    tables = load(saved(tmp_path, json.dumps(document)))
    assert {name: list(table) for name, table in tables.items()} == {"users": [42, 3], "items": [7]}


def test_a_document_may_have_keys_of_all_64_bits(tmp_path):
    assert rows_of(saved(tmp_path, json.dumps([{"id": 2**64 - 1, "v": [0.5, 1e-05]}])))[0][0] == 2**64 - 1


def test_one_line_is_one_row(tmp_path):
    assert rows_of(saved(tmp_path, as_lines(RECORDS[:1]))) == ROWS[:1]


def test_strings_are_keys_exactly_as_written(tmp_path):
    keys = ["7", " a ", "", "1.5", "null", "1.2E+18", "id", "é\n"]
    expected = [(key.encode(), [0.5]) for key in keys]
    assert rows_of(saved(tmp_path, json.dumps(dict.fromkeys(keys, (0.5,))))) == expected
    assert rows_of(saved(tmp_path, as_lines({"id": key, "v": [0.5]} for key in keys))) == expected
    assert rows_of(saved(tmp_path, as_lines({"id": key, "v": [0.5]} for key in "78")))[0][0] == b"7"


def test_a_repeated_member_reaches_the_writer(tmp_path):
    assert rows_of(saved(tmp_path, '{"7": [0.5], "7": [1.5]}')) == [(7, [0.5]), (7, [1.5])]


@pytest.mark.parametrize("save", [json.dumps, as_lines, lambda rows: as_lines({"embedding": row} for row in rows)])
def test_vectors_without_keys_are_a_matrix(tmp_path, save):
    vectors = [[0.5, -1.25], [2.5, 0.125]]
    assert matrix_of(saved(tmp_path, save(vectors))) == vectors


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (as_lines(RECORDS)[:-9], "line 2 is not valid JSON"),
        (json.dumps(dict(ROWS))[:-5], "record 2 is not valid JSON"),
        (json.dumps(RECORDS) + "[]", "not valid JSON"),
        (as_lines([{"id": 1, "embedding": [float("nan"), 1]}, *RECORDS]), "line 1.*JSON has no NaN"),
        (as_lines([*RECORDS, {"id": 1}]), "line 3 lacks 'embedding'"),
        (as_lines([*RECORDS, {"id": None, "embedding": [1, 2]}]), "line 3 has no key"),
        (as_lines([*RECORDS, {"id": 1, "embedding": [1]}]), "line 3.*has 1 values"),
        (as_lines([*RECORDS, {"id": 1, "embedding": [1, None]}]), "'null' where a number belongs"),
        (as_lines([*RECORDS, {"id": 1, "embedding": [1, True]}]), "'true' where a number belongs"),
        (json.dumps({"id": [42, 3], "x": [0.5, 2.5], "y": [1.5, 3.5]}), "is JSON, but not of vectors"),
        (json.dumps({"columns": [0, 1], "index": [42, 3], "data": [[0.5, 1.5]]}), "record 2 lacks a value"),
        (json.dumps({"0": {"42": 0.5, "3": 2.5}, "1": {"42": 1.5, "3": 3.5}}), "but not of vectors"),
        (json.dumps({"dim_0": [0.5, 2.5], "dim_1": [1.5, 3.5]}), "A list for each column"),
        (json.dumps({"ids": [42, 3, 7], "vectors": [[0.5, 1], [2.5, 1]]}), "one item for each of 'ids'"),
        (json.dumps({"layers": 2, "name": "m", "betas": [0.9, 0.99], "lr": 0.1}), "but not of vectors"),
    ],
    ids=range(15),
)
def test_bad_input_is_refused(tmp_path, content, message):
    assert_refused(saved(tmp_path, content), message)
