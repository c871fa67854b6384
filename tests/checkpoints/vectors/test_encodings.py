import pytest

from tests.checkpoints.loading import assert_refused
from tests.checkpoints.vectors.tables import rows_of, saved

CSV = "word,a,b\ntea,0.5,1.5\ncafé,2.5,3.5\n"
WORDS = "2 2\ntea 0.5 1.5\ncafé 2.5 3.5\n"
ROWS = [(b"tea", [0.5, 1.5]), ("café".encode(), [2.5, 3.5])]
both_forms = pytest.mark.parametrize("text", [CSV, WORDS], ids=["csv", "word2vec"])


@both_forms
@pytest.mark.parametrize("encoding", ["cp1252", "utf-16-le", "utf-16-be", "utf-32-le"])
def test_an_encoding_without_a_mark_must_be_stated(tmp_path, text, encoding):
    path = saved(tmp_path, text.encode(encoding))
    assert_refused(path, "--encoding")
    assert rows_of(path, encoding=encoding) == ROWS


@both_forms
@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-32"])
@pytest.mark.parametrize("stated", [None, "cp1252", "utf-8"])
def test_a_byte_order_mark_decides(tmp_path, text, encoding, stated):
    assert rows_of(saved(tmp_path, text.encode(encoding)), encoding=stated) == ROWS


@both_forms
@pytest.mark.parametrize("encoding", [None, "utf-8", "cp1252", "ascii", "shift_jis"])
def test_invalid_bytes_are_refused_with_their_line(tmp_path, text, encoding):
    path = saved(tmp_path, text.encode().replace("é".encode(), b"\x81"))
    assert_refused(path, r"line 3 is not valid .*caf\\x81", encoding=encoding)


def test_binary_words_are_decoded_strictly(tmp_path):
    assert rows_of(saved(tmp_path, b"1 2\ncaf\xe9 " + bytes(8)), encoding="cp1252") == [("café".encode(), [0, 0])]
    assert_refused(saved(tmp_path, b"1 2\ncaf\x81 " + bytes(8)), "word 1 is not valid cp1252", encoding="cp1252")
