"""A file of keys to erase is read in the one way that it has, or refused with the flag for each."""

import gzip
import re
import shlex

import pytest

from kvexport.erasure.keys_file import keys_in
from kvexport.errors import CheckpointError

KEYS = [b"1907", b"42"]


def source_of(directory, source, content):
    (directory / source.partition(":")[0]).write_bytes(content.encode() if isinstance(content, str) else content)
    return str(directory / source)


@pytest.mark.parametrize(
    ("source", "content", "expected"),
    [
        ("a.txt", "\ufeff1907\r\n\r\n 42 \r\n\r\n", KEYS),
        ("a.txt.gz", gzip.compress(b"1907\n42"), KEYS),
        ("a.txt", "alice\nbob smith\n", [b"alice", b"bob smith"]),
        ("a.txt", "1907.0\n42.0\n", [1907, 42]),
        ("a.csv", "user_id\n1907\n42\n", KEYS),
        ("a.csv", "Users to forget\n\nuser_id\n1907\n42\n", KEYS),
        ("a.csv", ",user_id\n0,1907\n1,42\n", KEYS),
        ("a.csv:@2", "x,1907\ny,42\n", KEYS),
        ("a.json", "[1907, 42]", KEYS),
        ("a.json", '[" a", "007"]', [b" a", b"007"]),
        ("a.json", """["b'7'"]""", [b"b'7'"]),
        ("a.json:forget.users", '{"forget": {"users": [1907, 42]}}', KEYS),
    ],
)
def test_a_file_with_one_reading(tmp_path, source, content, expected):
    assert keys_in(source_of(tmp_path, source, content), None) == expected


def test_a_first_key_of_two_words_is_not_dropped_as_a_header(tmp_path):
    with pytest.raises(CheckpointError, match="gives 'Pink Floyd', 'The Who'"):
        keys_in(source_of(tmp_path, "a.csv", "Pink Floyd\nThe Who\n"), None)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.json", '{"0":1907,"1":42}'),
        ("a.json", '{"1907":0,"42":1}'),
        ("a.json", '{"keep":[1907,42]}'),
        ("a.csv", "0\n1907\n42\n"),
        ("a.txt", "0\n1907\n42\n"),
        ("a.txt", "2\n1907\n42\n"),
        ("a.txt", "admin\n1907\n42\n"),
        ("a.csv", ",0\n0,1907\n1,42\n"),
        ("a.csv", "user_id,shop\n1907,7\n42,9\n"),
        ("a.txt", "0\t1907\n1\t42\n"),
    ],
)
def test_a_second_reading_is_refused_and_one_of_its_flags_is_right(tmp_path, name, content):
    with pytest.raises(CheckpointError, match="more than one way") as refusal:
        keys_in(source_of(tmp_path, name, content), None)
    flags = re.findall("--keys-file (.*?) gives", str(refusal.value))
    assert KEYS in [keys_in(shlex.split(flag)[0], None) for flag in flags]
