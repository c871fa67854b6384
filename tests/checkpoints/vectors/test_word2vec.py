import gzip

import numpy as np
import pytest

import kvexport
from tests.checkpoints.loading import assert_refused, opened
from tests.checkpoints.vectors.tables import findings_of, rows_of, saved

WORDS = ["nan", "null", '"', ",", "#", "007", "new york", ". . .", "1\u00a01/2", "route 66", "\u2028", "\x85", "", " "]
ROWS = [(word.encode(), [n + 0.5, -1.25, 0.125]) for n, word in enumerate(WORDS)]
GLOVE = "".join(f"{word.decode()} {' '.join(map(str, vector))}\n" for word, vector in ROWS)
WORD2VEC = f"{len(ROWS)} 3\n{GLOVE}"


def binary(rows, end=b"", count=None):
    body = b"".join(word + b" " + np.array(vector, "<f4").tobytes() + end for word, vector in rows)
    return b"%d %d\n" % (count or len(rows), len(rows[0][1])) + body


@pytest.mark.parametrize("text", [GLOVE, WORD2VEC], ids=["glove", "word2vec"])
@pytest.mark.parametrize(
    "save",
    [
        lambda text: text,
        lambda text: "\ufeff" + text.replace("\n", " \r\n\r\n"),
        lambda text: "Vectors of 2024\n\n" + text,
        lambda text: text.replace(" -1.25", "   -1.25"),
        lambda text: text.rstrip("\n"),
        lambda text: text.encode("utf-16"),
        lambda text: gzip.compress(text.encode()),
    ],
)
def test_text_is_the_same_however_it_was_saved(tmp_path, text, save):
    path = saved(tmp_path, save(text), "glove.6B.txt.gz")
    [table] = opened(path).entries
    assert (table.name, table.rows, table.streams[0].keep) == ("glove.6B", len(ROWS), "first")
    assert rows_of(path) == ROWS


def test_a_tab_ends_a_word_that_ends_in_a_number(tmp_path):
    assert rows_of(saved(tmp_path, "a 0.5 1.5\nweb 2.0\t2.5 3.5\n"))[1] == (b"web 2.0", [2.5, 3.5])


def test_numbers_as_words_are_strings_unless_told(tmp_path):
    path = saved(tmp_path, "2 1\n7 0.5\n8 1.5\n")
    assert rows_of(path) == [(b"7", [0.5]), (b"8", [1.5])]
    assert rows_of(path, key_dtype="int64") == [(7, [0.5]), (8, [1.5])]


def test_a_skipped_title_is_reported(tmp_path):
    assert "'My vectors'" in findings_of(saved(tmp_path, "My vectors\n" + GLOVE))


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
def test_a_large_file_comes_whole(tmp_path, pack):
    words = [np.random.default_rng(n).bytes(400).hex().encode() for n in range(8000)]
    path = saved(tmp_path, pack(b"".join(word + b" 0.5 1.5\n" for word in words)))
    assert opened(path).entries[0].rows == 8000
    assert [key for key, _ in rows_of(path)] == words


@pytest.mark.parametrize("end", [b"", b"\n"])
@pytest.mark.parametrize("pack", [bytes, gzip.compress])
def test_binary_values_may_look_like_spaces_and_line_ends(tmp_path, end, pack):
    vector = np.frombuffer(b"\n \n  \n\x00?", "<f4").tolist()
    rows = [(b"</s>", vector), ("é".encode(), vector[::-1]), (b"42", [1.0, 2.0])]
    assert rows_of(saved(tmp_path, pack(binary(rows, end)))) == rows


@pytest.mark.parametrize("end", [b"", b"\n"])
def test_binary_words_may_hold_spaces(tmp_path, end):
    words = [
        b"plan b",
        b"a",
        b"new york city",
        b"a cat",
        "thé noir".encode(),
        *(b"w%d" % n for n in range(2000)),
        b"z z",
    ]
    vectors = np.random.default_rng(0).normal(size=(len(words), 16)).astype(np.float32)
    rows = list(zip(words, vectors.tolist(), strict=True))
    assert rows_of(saved(tmp_path, binary(rows, end))) == rows


def test_binary_rows_cross_blocks(tmp_path):
    rows = [(b"w%d" % n, [float(n)] * 1000) for n in range(2200)]
    assert rows_of(saved(tmp_path, binary(rows))) == rows


def test_words_cut_within_a_character_are_refused(tmp_path):
    assert_refused(saved(tmp_path, binary([(b"caf\xc3", [1.0, 2.0])])), "word 1 is not valid", encoding="utf-8")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("15 3\n" + GLOVE, "promises 15 rows, but it has 14"),
        ("13 3\n" + GLOVE, "promises 13 rows, but it has 14"),
        ("14 2\n" + GLOVE, "line 2 has 4 cells"),
        ("999999999999 3\n" + GLOVE, "truncated"),
        (GLOVE + "cat 0.5 1.", "line 15 has 3 cells"),
        (GLOVE + "cat", "line 15 has 1 cells"),
        (GLOVE + "cat 1 2 3 4\n", "line 15 has 5 cells.*put a tab"),
        ("cat 0.5 1.5\n" + GLOVE, "line 1 has 3 cells"),
        ("cat 0.5 1.5 oops\n" + GLOVE, "line 1.*'oops'"),
        (binary([(b"word" * 9, [1.0, 2.0])] * 2)[:-1], "only 1 are whole"),
        (binary([(b"a", [1.0, 2.0])] * 3, count=2), "goes on after"),
        (binary([(b"new york", [1.0, np.nan]), (b"b", [1.0, 2.0])]), "holds a space"),
    ],
    ids=range(12),
)
def test_bad_input_is_refused(tmp_path, content, message):
    assert_refused(saved(tmp_path, content), message)


@pytest.mark.parametrize("content", ["a 1.0 2.0\na 3.0 4.0\n", binary([(b"a", [1, 2]), (b"a", [3, 4])])])
def test_a_repeated_word_keeps_its_first_vector(tmp_path, lmdb_url, content):
    kvexport.export(saved(tmp_path, content), store=lmdb_url, model="words")
    with kvexport.open_store(lmdb_url) as store:
        assert store.snapshot("words").lookup("table", ["a"]).vectors.tolist() == [[1, 2]]
