"""Text is read in the one way that fits, or refused with the readings that it has."""

import re
from itertools import product

import numpy as np
import pytest

from kvexport.errors import OptionError
from tests.checkpoints.loading import assert_refused, opened
from tests.checkpoints.vectors.tables import matrix_of, rows_of, saved

IDS = [42, 3, 907]
VECTORS = [[0.5, -1.25, 0.75], [0.0, 0.125, -2.5], [-1.5, 3.25, 0.25]]
ROWS = list(zip(IDS, VECTORS, strict=True))


def lines(form, between=" ", keys=IDS):
    return "".join(form.format(key, between.join(map(str, row))) + "\n" for key, row in zip(keys, VECTORS, strict=True))


def as_text(rows):
    return [(key if isinstance(key, bytes) else b"%d" % key, vector) for key, vector in rows]


@pytest.mark.parametrize("after_key", [" ", "\t", ",", ", ", ";", "|", ":", ": ", "::", "=", " -> "])
def test_a_key_and_a_vector_may_have_any_two_separators(tmp_path, after_key):
    forms = product([" ", ",", ", ", ";"], ["{}", "[{}]", '"{}"'], ["", "3 3\n", "Vectors from the March run\n"])
    for (between, vector, above), keys in product(forms, [IDS, ["pear", "user:7", "http://example.org/a"]]):
        text = above + lines("{}" + after_key + vector, between, keys)
        expected = [(str(key).encode(), row) for key, row in zip(keys, VECTORS, strict=True)]
        assert as_text(rows_of(saved(tmp_path, text))) == expected, text


SAVED_AS = {
    "pandas with spaces": "node 0 1 2\n" + lines("{} {}"),
    "a header and another column": "id year v0 v1 v2\n" + lines("{} 1999 {}"),
    "R": '"V1" "V2" "V3"\n' + lines('"{}" {}'),
    "quoted under a count": "3\t3\n" + lines('"{}"\t{}', "\t"),
    "savetxt": lines("{:.18e} {}"),
    "savetxt with commas": lines("{:.18e},{}", ","),
    "savetxt with a header": "# id v0 v1 v2\n" + lines("{:f} {}"),
    "tuples": lines("({}, [{}])", ", "),
    "flat tuples": lines("({},{})", ","),
    "numpy's print without quotes": lines("{} [{}]", "\n "),
    "a separator after the last value": lines("{}\t{};", ";"),
    "decimal commas": lines("{} {}").replace(".", ","),
    "RecBole": "iid:token\titem_emb:float_seq\n" + lines("{}\t{}"),
    "one name for all the values": "id,embedding\n" + lines("{},{}", ","),
    "a run and a norm": "id,0,1,2,norm\n" + lines("{},{},1.5", ","),
    "a name that pandas found repeated": "id,v,v.1,v.2\n" + lines("{},{}", ","),
    "merged cells": "id,embedding,Unnamed: 2,Unnamed: 3\n" + lines("{},{}", ","),
    "features by name": "id,height,weight,age\n" + lines("{},{}", ","),
    "another id beside the values": "id,x,y,z,shop_id\n" + lines("{},{},7", ","),
}


@pytest.mark.parametrize("form", SAVED_AS)
def test_forms_that_scripts_write(tmp_path, form):
    assert rows_of(saved(tmp_path, SAVED_AS[form])) == ROWS


@pytest.mark.parametrize("keys", [["user:1", "user:2", "item:1"], ["a=1", "b=2", "c=3"], ["12:30", "13:45", "9:15"]])
def test_a_key_may_end_in_an_integer(tmp_path, keys):
    assert [key.decode() for key, _ in rows_of(saved(tmp_path, lines("{} {}", keys=keys)))] == keys


def test_only_words_with_spaces_may_be_quoted(tmp_path):
    path = saved(tmp_path, lines("{} {}", keys=["pear", '"new york"', '"']))
    assert [key for key, _ in rows_of(path)] == [b"pear", b"new york", b'"']


def test_two_readings_are_shown_and_each_flag_gives_its_own(tmp_path):
    path = saved(tmp_path, "42:1 2 3\n7:4 5 6\n")
    assert_refused(path, "--delimiter : gives the key '42' and 3 values.*--delimiter space gives the key '42:1' and 2")
    assert rows_of(path, delimiter=":") == [(42, [1, 2, 3]), (7, [4, 5, 6])]
    assert rows_of(path, delimiter="space") == [(b"42:1", [2, 3]), (b"7:4", [5, 6])]
    with pytest.raises(OptionError, match="--delimiter takes"):
        opened(path, delimiter="comma")


def test_a_key_that_holds_a_value_is_never_taken_unasked(tmp_path):
    path = saved(tmp_path, lines("{}!{}"))
    assert_refused(path, "'42!0.5' seem to end in a value")
    assert_refused(path, "end in a value", format="word2vec")
    assert rows_of(path, delimiter="!") == ROWS


@pytest.mark.parametrize("delimiter", [" ", ","])
def test_two_columns_of_ids_need_a_flag_and_neither_becomes_a_value(tmp_path, delimiter):
    path = saved(
        tmp_path, lines(f"{{}}{delimiter}{{}}", delimiter, [f"{n}{delimiter}{id}" for n, id in enumerate(IDS)])
    )
    assert_refused(path, "any of 'A', 'B' could hold the keys")
    assert rows_of(path, key_column="B") == ROWS
    assert rows_of(path, key_column="A", vector_column="B:C")[0] == (0, [42, 0.5])
    assert rows_of(path, key_column="A", vector_column="D:")[0] == (0, [-1.25, 0.75])


@pytest.mark.parametrize(
    ("names", "values"),
    [("x,y,z,norm", "x:z"), ("red,green,blue,score", "red:blue"), ("a,b,c,mass", "a:c"), ("vector,norm", "B:D")],
)
def test_a_norm_or_score_does_not_join_the_vector(tmp_path, names, values):
    path = saved(tmp_path, f"id,{names}\n" + lines("{},{},1.5", ","))
    assert_refused(path, f"'{names.split(',')[-1]}'.*--vector-column")
    assert rows_of(path, vector_column=values) == ROWS


@pytest.mark.parametrize("names", [range(11), "abcdefghijklmnop"])
def test_short_names_are_all_values(tmp_path, names):
    path = saved(tmp_path, f"id,{','.join(map(str, names))}\n7{',0.5' * len(names)}\n")
    assert rows_of(path) == [(7, [0.5] * len(names))]


def test_an_abandoned_read_waits_for_no_thread(tmp_path, monkeypatch):
    blocks = opened(saved(tmp_path, lines("{},{}", ","))).entries[0].streams[0].read()
    joined, _ = [], next(blocks)
    monkeypatch.setattr("threading.Thread.join", lambda thread: joined.append(thread))
    blocks.close()
    assert joined == []


def test_pandas_index_against_another_column(tmp_path):
    path = saved(tmp_path, ",0,1,2,clicks\n" + lines("{},{},511", ",").replace("511", "77", 1))
    assert rows_of(path) == ROWS
    path.write_text(path.read_text().replace("clicks", "shop"))
    assert_refused(path, "pandas' index.*pass --key-column '' or --key-column shop")
    assert rows_of(path, key_column="") == ROWS
    shuffled = saved(tmp_path, ",film,0,1,2\n" + lines("{},{}", ",", ["5,42", "0,3", "2,907"]))
    assert_refused(shuffled, "pandas' index.*or --key-column film")
    assert rows_of(shuffled, key_column="film") == ROWS


def test_ids_saved_as_floats_are_taken_only_if_no_digit_can_be_lost(tmp_path):
    def saved_with(id):
        return saved(tmp_path, lines("{:.18e},{}", ",", [id, 3, 907]))

    assert rows_of(saved_with(2**40 + 1))[0][0] == 2**40 + 1
    assert_refused(saved_with(2**40), "float32 rounds ids")
    assert rows_of(saved_with(2**40), key_dtype="int64")[0][0] == 2**40
    assert_refused(saved_with(2**60), "digits are lost. Save the ids again as integers or text$")


@pytest.mark.parametrize(
    "text",
    [
        *(lines("{1}", between) for between in (" ", "\t", ",", ";")),
        "0,1,2\n" + lines("{1}", ","),
        "x y z\n" + lines("{1}"),
        "3 3\n" + lines("{1}"),
        lines("[{1}]", ", "),
        "embedding\n" + lines('"[{1}]"', ", "),
    ],
)
def test_rows_without_keys_are_a_matrix_named_after_the_file(tmp_path, text):
    path = saved(tmp_path, text, "vectors.tsv")
    assert (opened(path).entries[0].name, matrix_of(path)) == ("vectors", VECTORS)


def test_a_first_row_that_may_be_the_columns_names_is_refused(tmp_path):
    path = saved(tmp_path, "0.0,1.0,2.0\n" + lines("{1}", ","))
    assert_refused(path, "--header yes")
    assert matrix_of(path, header="yes") == VECTORS


def test_a_matrix_keeps_its_order_across_blocks(tmp_path, monkeypatch):
    monkeypatch.setattr("kvexport.checkpoints.columns.delimited.BLOCK_CHARACTERS", 5000)
    matrix = np.arange(1800, dtype=np.float32).reshape(-1, 2) + 0.5
    np.savetxt(tmp_path / "m.txt", matrix)
    assert matrix_of(tmp_path / "m.txt") == matrix.tolist()


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (lines("{1},{0}", ","), "--key-column D if it holds keys"),
        ("0,0.5,1.5\n0,2.5,3.5\n0.25,0.5,1.5\n0,1.5,2.5\n", "keys or values"),
        ("v0,v1\n7,-3\n9,4\n", "keys or values"),
        ("0.5,1.5\n,\n2.5,3.5\n", "line 2.*renumber"),
        ("4 3\n" + lines("{}:{}"), "promises 4 rows, but it has 3"),
        ("word\tembedding\n" + lines("\t[{1}]", ", "), "line 2 has no key"),
        ("item_id,v0,v1\n", "no rows"),
        ("sku,v0,v1,v2\n" + lines("{},{}", ",", ["Hat", "Cap", "Total"]), "line 4.*marks a summary"),
        (("7" + ",0.5" * 140_000 + "\n") * 2, "more than 131,072 columns"),
    ],
    ids=range(9),
)
def test_unclear_and_bad_files_are_refused(tmp_path, text, message):
    assert_refused(saved(tmp_path, text), re.compile(message))


@pytest.mark.parametrize("delimiter", [" ", ","])
def test_a_matrix_of_integers_needs_a_flag(tmp_path, delimiter):
    path = saved(tmp_path, "7 -3 5\n9 4 1\n".replace(" ", delimiter))
    assert_refused(path, "--key-column none")
    assert matrix_of(path, key_column="none") == [[7, -3, 5], [9, 4, 1]]


@pytest.mark.parametrize("between", [",", " "])
def test_numbers_are_parsed_exactly_and_strictly(tmp_path, between):
    matrix = np.random.default_rng(0).normal(size=(600, 100)) * 10.0 ** np.arange(-50, 50)
    text = "".join(between.join([f"w{n}", *map(repr, row)]) + "\n" for n, row in enumerate(matrix.tolist()))
    assert [row for _, row in rows_of(saved(tmp_path, text), value_dtype="float64")] == matrix.tolist()
    for odd in ("0x10", "1_0", "1.5f"):
        assert_refused(
            saved(tmp_path, text + between.join(["z", *[odd] * 100]) + "\n"), "line 601", value_dtype="float64"
        )
