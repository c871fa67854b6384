import csv
import gzip
import io
import re
from itertools import product

import numpy as np
import pytest

from tests.checkpoints.loading import assert_refused, contents, opened
from tests.checkpoints.vectors.tables import findings_of, rows_of, saved

ROWS = [(7, [0.5, -1.25]), (-3, [2.5, 0.125])]
CLEAN = "id,v0,v1\n7,0.5,-1.25\n-3,2.5,0.125\n"


def listed(first, second):
    return f'id,vector\n7,"{first}"\n-3,"{second}"\n'


SAVED_AS = {
    "clean": CLEAN,
    "bom": "\ufeff" + CLEAN,
    "crlf": CLEAN.replace("\n", "\r\n"),
    "cr": CLEAN.replace("\n", "\r"),
    "utf-16": CLEAN.replace(",", "\t").encode("utf-16"),
    "gzip": gzip.compress(CLEAN.encode()),
    "blank lines": "\n" + CLEAN.replace("\n", "\n\n,,\n"),
    "spaces": CLEAN.replace(",", " , ").replace("\n", "  \n"),
    "trailing delimiters": CLEAN.replace("\n", ",\n"),
    "title": "Item vectors, March\nversion,1.2\n\n" + CLEAN,
    "padded title": "Item vectors,,\n" + CLEAN,
    "title and no header": "Item vectors\n7,0.5,-1.25\n-3,2.5,0.125\n",
    "decimal commas": "sep=;\n" + CLEAN.replace(",", ";").replace(".", ","),
    "decimal commas and no header": "7;0,5;-1,25\n-3;2,5;0,125\n",
    "quoted decimal commas": 'id,a,b\n7,"0,5","-1,25"\n-3,"2,5","0,125"\n',
    "bars": CLEAN.replace(",", "|"),
    "all quoted": '"id","v0","v1"\n"7","0.5","-1.25"\n"-3","2.5","0.125"\n',
    "reordered": "v1,id,v0\n-1.25,7,0.5\n0.125,-3,2.5\n",
    "other columns": 'id,title,year,v0,v1\n7,"a, b\nc",1999,0.5,-1.25\n-3,5" disk,2001,2.5,0.125\n',
    "pandas index": ",sku,0,1\n0,7,0.5,-1.25\n1,-3,2.5,0.125\n",
    "pandas index as key": ",0,1\n7,0.5,-1.25\n-3,2.5,0.125\n",
    "pandas index saved twice": ",Unnamed: 0,id,x,y\n0,0,7,0.5,-1.25\n1,1,-3,2.5,0.125\n",
    "pandas without names": "0,1,2\n7,0.5,-1.25\n-3,2.5,0.125\n",
    "pandas series": ',0\n7,"[0.5, -1.25]"\n-3,"[2.5, 0.125]"\n',
    "pandas float ids": "id,v0,v1\n7.0,0.5,-1.25\n-3.0,2.5,0.125\n",
    "R row names": '"V1" "V2"\n"7" 0.5 -1.25\n"-3" 2.5 0.125\n'.replace(" ", ","),
    "python list": listed("[0.5, -1.25]", "[2.5, 0.125]"),
    "unquoted list": "id,vector\n7,[0.5, -1.25]\n-3,[2.5, 0.125]\n",
    "numpy print": listed("[ 5.0e-01\n -1.25e+00]", "[2.5   0.125 ]"),
    "numpy repr": listed("array([ 0.5 ,\n  -1.25], dtype=float32)", "array([2.5, 0.125], dtype=float32)"),
    "numpy scalars": listed("[np.float32(0.5), np.float32(-1.25)]", "[np.float32(2.5), np.float32(0.125)]"),
    "torch": listed("tensor([[ 0.5000, -1.2500]])", "tensor([2.5000, 0.1250], device='cuda:0')"),
    "postgres": listed("{0.5,-1.25}", "{2.5,0.125}"),
    "spaced list": "7,0.5 -1.25\n-3,2.5 0.125\n",
    "tab and commas": "7\t0.5,-1.25\n-3\t2.5,0.125\n",
    "Hive": "7\x010.5\x02-1.25\n-3\x012.5\x020.125\n",
    "Hive's columns": CLEAN.replace(",", "\x01"),
    "a count": "id,x,y,count\n7,0.5,-1.25,500\n-3,2.5,0.125,9\n",
    "no last line end": CLEAN[:-1],
    "vector first": 'vector,id\n"[0.5, -1.25]",7\n"[2.5, 0.125]",-3\n',
}


@pytest.mark.parametrize("form", SAVED_AS)
def test_a_table_is_the_same_however_it_was_saved(tmp_path, form):
    assert rows_of(saved(tmp_path, SAVED_AS[form])) == ROWS


@pytest.mark.parametrize(
    ("written", "key_type", "keys"),
    [
        ([-(2**63), 2**63 - 1, 2**53 + 1], "int64", [-(2**63), 2**63 - 1, 2**53 + 1]),
        ([0, 2**64 - 1], "uint64", [0, 2**64 - 1]),
        ([-1, 2**63], "string", [b"-1", b"%d" % 2**63]),
        (["7", "007"], "string", [b"7", b"007"]),
        (["a", '"', "nan", "null", '"x', 'y"', "#", "é"], "string", [*b'a " nan null "x y" #'.split(), "é".encode()]),
    ],
)
def test_keys_come_back_as_written(tmp_path, written, key_type, keys):
    path = saved(tmp_path, "".join(f"{key}\t0.5\t1.5\n" for key in written))
    assert opened(path).entries[0].key_type == key_type
    assert [key for key, _ in rows_of(path)] == keys


def test_a_late_key_decides_the_type(tmp_path):
    path = saved(tmp_path, "id,vector\r\n" + "".join(f'{n},"[{n}\r\n 1]"\r\n' for n in [*range(9000), "007"]))
    [table] = opened(path).entries
    expected = {str(n).encode(): np.float32([int(n), 1]).tobytes() for n in [*range(9000), "007"]}
    assert table.rows == 9001
    assert contents(table) == expected
    assert "line 18002: the key '007'" in findings_of(path)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (CLEAN + "1.23E+18,1.5,2.5\n", "line 4.*rounded"),
        ("id;a;b\n1,23E+18;0,5;1,5\n", "rounded"),
        (CLEAN + "16777216.0,1.5,2.5\n", "floating-point"),
        (CLEAN + ",1.5,2.5\n", "line 4 has no key"),
        (CLEAN + "NaN,1.5,2.5\n", "missing id"),
        (CLEAN + "Total,3.0,-1.125\n", "summary"),
        (CLEAN + "9,1.5", "line 4 has 2 cells"),
        (CLEAN + "9,1.5,2.5,3.5\n", "line 4 has 4 cells"),
        (CLEAN + "9,,2.5\n", "nothing where a number belongs"),
        (CLEAN + "9,1e39,2.5\n", "too large for float32"),
        ("1,oops,0.5\n7,0.5,-1.25\n-3,2.5,0.125\n", "line 1.*'oops'"),
        ("id;a;b\n1;0,5;1,5\n2;1.234;2,5\n", "line 3"),
        (listed("[0.5 1.5 ... 2.5 3.5]", "[0.5 1.5 ... 2.5 3.5]"), "in place of most values"),
        (listed("[0.5, 1.5]", "[0.5, 1.5, 2.5]"), "3 values, but the table's rows have 2"),
        (listed("[0.5, 1.5]", "[0.5, 1.5]") + "9,\n", "line 4.*nothing where a number belongs"),
        (listed("[0.5, 1.5]", "[0.5, 1.5]") + '9,"[0.5, 1', "quotes"),
        ("id,x,y,stock\n7,0.5,-1.25,500\n-3,2.5,0.125,9\n", "count or a label, pass --vector-column x:y"),
        ("a 0.5 -1.25 1\nb 2.5 0.125 2\n", "count or a label, pass --vector-column B:C; if it is a value, .* B:D"),
        ("id;a;b\n1;1,234;5,678\n", "decimals or thousands"),
        ("userId,movieId,rating\n1,2,3.5\n", "could hold the keys; pass --key-column"),
        ("id,a,b\n1,[1 2],[3 4]\n", "could hold the vectors; pass --vector-column"),
        ("word,a,b\ncafé,0.5,1.5\n".encode("cp1252"), "--encoding"),
        (gzip.compress(CLEAN.encode(), mtime=0)[:-6], "gzip"),
        (CLEAN.encode("utf-16")[:-1], "not valid utf-16"),
    ],
)
def test_bad_input_is_refused(tmp_path, content, message):
    assert_refused(saved(tmp_path, content), message)


@pytest.mark.parametrize(
    "content",
    [
        "Dear team,\nthe model, all 3 parts, is done.\nIn 2024, 15 were trained.\nRegards, A.\n",
        "epoch 1 loss 0.53\nepoch 2 loss 0.41\n",
        "name,city\nAda,Paris\n",
        "the\nof\n42\n",
        np.random.default_rng(0).bytes(5000),
    ],
    ids=range(5),
)
def test_other_files_are_not_recognised(tmp_path, content):
    assert_refused(saved(tmp_path, content, "vectors.csv"), "unknown format")


def test_flags_settle_what_the_file_does_not(tmp_path):
    path = saved(tmp_path, "a_id,b_id,u1,u0,w0,w1\n1, é,0.1,0.2,0.3,0.4\n".encode("cp1252"))
    flags = {"key_dtype": "string", "value_dtype": "float64", "encoding": "cp1252"}
    assert rows_of(path, key_column="b_id", vector_column="u*", **flags) == [(" é".encode(), [0.2, 0.1])]
    assert_refused(path, "names 0 columns.*'a_id'", key_column="id")


@pytest.mark.parametrize("dim", [237, 768, 7600])  # The columns' letters then spell ID, IDS and KEY.
def test_the_letters_of_a_column_do_not_make_it_the_key(tmp_path, dim):
    path = saved(tmp_path, "".join(f"{key}{',0.5' * dim}\n" for key in (1000, 1001)))
    assert rows_of(path) == [(1000, [0.5] * dim), (1001, [0.5] * dim)]


def test_what_is_left_out_is_noted(tmp_path):
    assert rows_of(saved(tmp_path, "0,1,2\n7,0.5,-1.25\n"), header="no", key_column="A")[0] == (0, [1, 2])
    assert re.match("note.*leaving out 'title', 'year'", findings_of(saved(tmp_path, SAVED_AS["other columns"])))
    assert re.match("note.*skipped 2 line", findings_of(saved(tmp_path, SAVED_AS["title"])))
    assert not findings_of(saved(tmp_path, CLEAN))


@pytest.mark.parametrize("form", ["{:.6f}", "{:.3e}", "{}"])
def test_a_file_that_was_cut_within_its_last_number_is_held(tmp_path, form):
    values = np.random.default_rng(0).normal(size=(20, 3)).tolist()
    whole = "".join(f"{key},{','.join(map(form.format, row))}\n" for key, row in enumerate(values))
    assert findings_of(saved(tmp_path, whole[:-1])) == ""
    assert re.match("hold.*cut short", findings_of(saved(tmp_path, whole[:-6])))


def test_digits_that_only_the_key_quotes_are_strings(tmp_path):
    assert rows_of(saved(tmp_path, '"sku","a","b"\n"4003",0.5,1.5\n')) == [(b"4003", [0.5, 1.5])]


@pytest.mark.parametrize("form", SAVED_AS)
def test_a_block_may_end_anywhere(tmp_path, monkeypatch, form):
    for size in (1, 100, 200):
        monkeypatch.setattr("kvexport.checkpoints.columns.delimited.BLOCK_CHARACTERS", size)
        assert rows_of(saved(tmp_path, SAVED_AS[form])) == ROWS


@pytest.mark.parametrize("dim", [8, 13, 20, 1000])
def test_numpy_prints_over_any_number_of_lines_are_read(tmp_path, dim):
    vector = (np.arange(dim) - 3) * 2.0**-9
    path = saved(tmp_path, "id,vector\n" + "".join(f'{key},"{vector}"\n' for key in range(12)))
    assert rows_of(path) == [(key, pytest.approx(vector.tolist(), abs=1e-7)) for key in range(12)]


@pytest.mark.parametrize("form", [np.ndarray.tolist, lambda v: [str(v)], lambda v: [repr(v)], lambda v: [str(list(v))]])
def test_what_the_csv_module_writes_comes_back(tmp_path, form):
    random = np.random.default_rng(0)
    for dim, rows, key, titled, delimiter in product([1, 2, 13], [1, 5], [int, "k {}".format], [0, 1], ",\t;"):
        vectors = (random.integers(-999, 999, (rows, dim)) / 32 + 1 / 64).astype(np.float32)
        header = ["name", *(f"d{n}" for n in range(len(form(vectors[0]))))]
        text = io.StringIO()
        csv.writer(text, delimiter=delimiter).writerows(
            [header] * titled + [[key(n), *form(vector)] for n, vector in enumerate(vectors)]
        )
        keys = [n if key is int else key(n).encode() for n in range(rows)]
        assert rows_of(saved(tmp_path, text.getvalue())) == list(zip(keys, vectors.tolist(), strict=True))
