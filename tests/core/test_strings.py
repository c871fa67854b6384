"""Strings against a list."""

import pytest

from kvexport.core.packing import pack_command
from kvexport.core.strings import Strings


def strings_of(items):
    (strings := Strings()).extend(items)
    return strings


def test_items_and_slices_are_those_of_a_list():
    items = [b"a", None, b"", b"\0b"]
    strings = strings_of(items)
    assert (len(strings), [strings[at] for at in range(-4, 4)]) == (4, items * 2)
    for start in range(-6, 6):
        assert [list(strings[start:stop]) for stop in range(-6, 6)] == [items[start:stop] for stop in range(-6, 6)]
    for index, error in (4, IndexError), (-5, IndexError), (slice(0, 4, 2), ValueError):
        with pytest.raises(error):
            strings[index]


def test_they_outlive_their_source_and_may_extend_themselves():
    source = [bytes([number]) * 1000 for number in range(50)]
    strings = strings_of(strings_of(source)[10:])
    source[:] = [bytes(1000) for _ in source]
    strings.extend(strings)
    assert list(strings) == [bytes([number]) * 1000 for number in range(10, 50)] * 2


def test_only_bytes_go_into_a_command():
    assert pack_command([b"a"], strings_of([b"bc"])) == pack_command([b"a", b"bc"])
    for word in None, "text", bytearray(1):
        with pytest.raises(TypeError):
            pack_command([b"a"], [word])
