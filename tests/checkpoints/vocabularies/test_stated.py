"""--keys and --unknown-row."""

import gzip
import json
import pickle
from contextlib import nullcontext

import fsspec
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from kvexport.checkpoints.options import ReadOptions
from kvexport.errors import CheckpointError, OptionError
from kvexport.format.fallbacks import FixedRow
from tests.checkpoints.by_id import answers, key_map_named, rows_by_id
from tests.checkpoints.loading import opened, said

MATRIX = np.arange(6, dtype=np.float32).reshape(3, 2)
IN_ORDER = {b"c": 0, b"a": 1, b"b": 2}
SHUFFLED = {b"c": 2, b"a": 0, b"b": 1}


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.savez("model.npz", user=MATRIX, user_extra=MATRIX + 10, tall=np.zeros((5, 2)), names=np.array(["c", "a", "b"]))
    return tmp_path


@pytest.fixture
def keyed(here):
    def keyed(source, content=None, matrix="user", **options):
        if content is not None:
            text = content if isinstance(content, str | bytes) else json.dumps(content)
            (here / source.partition(":")[0]).write_bytes(text.encode() if isinstance(text, str) else text)
        return opened("model.npz", keys=[f"{matrix}={source}"], **options)

    return keyed


def rows(checkpoint):
    [key_map] = checkpoint.key_maps
    return rows_by_id(key_map)


@pytest.mark.parametrize(
    ("source", "content", "expected"),
    [
        ("names", None, IN_ORDER),
        ("model.npz:names", None, IN_ORDER),
        ("ids.txt", "c\na\nb", IN_ORDER),
        ("ids.txt", "\ufeffc\r\na\r\nb\r\n", IN_ORDER),
        ("ids.txt:@lines", " \n\u2028\x85\x0c\n\n", {b" ": 0, "\u2028\x85\x0c".encode(): 1, b"": 2}),
        ("ids.txt", "7\n-3\n0\n", {7: 0, -3: 1, 0: 2}),
        ("ids.txt", f"7\n{2**64 - 1}\n0\n", {7: 0, 2**64 - 1: 1, 0: 2}),
        ("ids.txt", f"-7\n{2**63}\n0\n", {b"-7": 0, b"%d" % 2**63: 1, b"0": 2}),
        ("ids.txt", "7\n007\n1\n", {b"7": 0, b"007": 1, b"1": 2}),
        ("ids.txt", "-0\n0\n1\n", {b"-0": 0, b"0": 1, b"1": 2}),
        ("ids.json", ["c", "a", "b"], IN_ORDER),
        ("ids.json", [2**64 - 1, 5, 1], {2**64 - 1: 0, 5: 1, 1: 2}),
        ("ids.json", ["7", "5", "1"], {b"7": 0, b"5": 1, b"1": 2}),
        ("ids.json", {"0": "c", "1": "a", "2": "b"}, IN_ORDER),
        ("ids.json", {"0": 907, "2": 42, "1": 3}, {907: 0, 3: 1, 42: 2}),
        ("ids.json:@keys", {"0": 1, "1": 2, "2": 0}, {0: 1, 1: 2, 2: 0}),
        ("ids.json:@values", {"0": 1, "1": 2, "2": 0}, {1: 0, 2: 1, 0: 2}),
        ("ids.json", {"0": 0, "1": 1, "2": 2}, {0: 0, 1: 1, 2: 2}),
        ("ids.json", {"version": 2, "users": ["c", "a", "b"], "items": ["x"]}, IN_ORDER),
        ("ids.json:maps.user", {"maps": {"user": {"c": 2, "a": 0, "b": 1}, "item": {"x": 0}}}, SHUFFLED),
        ("ids.json:user:@values", {"user": {"0": 1, "1": 2, "2": 0}}, {1: 0, 2: 1, 0: 2}),
        ("ids.json", {"sku": ["c", "a", "b"], "row": [2, 0, 1]}, SHUFFLED),
        ("ids.json", [["c", 2], ["a", 0], ["b", 1]], SHUFFLED),
        ("ids.jsonl", '{"sku": "c", "row": 2}\n{"sku": "a", "row": 0}\n{"sku": "b", "row": 1}\n', SHUFFLED),
        ("ids.json", {"sku2row": {"c": 2, "a": 0, "b": 1}, "row2sku": {"0": "a", "1": "b", "2": "c"}}, SHUFFLED),
        ("ids.json", {"sku": {"0": "c", "1": "a", "2": "b"}, "row": {"0": 2, "1": 0, "2": 1}}, SHUFFLED),
        ("ids.pkl", pickle.dumps({"c": 2, "a": 0, "b": 1}), SHUFFLED),
        ("ids.pkl:user", pickle.dumps({"user": ["c", "a", "b"], "item": ["x", "y", "z"]}), IN_ORDER),
        ("ids.json", {"sku": {"2": "c", "0": "a", "1": "b"}, "row": {"2": 2, "0": 0, "1": 1}}, SHUFFLED),
        ("ids.txt", "'c'\n'a'\n'b'\n", IN_ORDER),
        ("ids.txt", "u:2\nu:0\nu:1\n", {b"u:2": 0, b"u:0": 1, b"u:1": 2}),
        ("ids.csv", "_c0\nc\na\nb\n", IN_ORDER),
        ("ids.yaml", "c: 2\na: 0\nb: 1\n", SHUFFLED),
        ("ids.yml:a.b", "lr: 0.1\na:\n  b:\n  - c  # first\n  - 'a'\n  - b\n  z: [x, y, z]\n", IN_ORDER),
        ("ids.yaml", "[007, NO, '5']", {b"007": 0, b"NO": 1, b"5": 2}),
        ("ids.txt", "907,42,15", {907: 0, 42: 1, 15: 2}),
        ("ids.txt", "[907  42\n  15]\n", {907: 0, 42: 1, 15: 2}),
        ("ids.json", {"columns": ["sku", "row"], "data": [["c", 2], ["a", 0], ["b", 1]]}, SHUFFLED),
        ("ids.json", {"name": None, "index": ["c", "a", "b"], "data": [2, 0, 1]}, SHUFFLED),
        ("ids.json:@keys", {"c": 2, "a": 1, "b": 1}, {b"c": 2, b"a": 1, b"b": 1}),
        ("ids.json:@keys:-", {"c": 2, "a": 1, "b": 1}, IN_ORDER),
        ("ids.json", {"c": 0, "a": 1, "b": 1}, {b"c": 0, b"a": 1, b"b": 1}),
        ("ids.txt", "of\nand\ntotal\n", {b"of": 0, b"and": 1, b"total": 2}),
        ("ids.csv", "sku,category_idx\nc,1\na,0\nb,1\n", IN_ORDER),
        ("ids.csv", "sku,category_idx,sku_idx\nc,1,2\na,0,0\nb,1,1\n", SHUFFLED),
        ("ids.csv", "sku,sku_idx\nc,1\na,0\nb,1\n", {b"c": 1, b"a": 0, b"b": 1}),
        ("ids.txt.gz", gzip.compress(b"c\na\nb\n"), IN_ORDER),
        ("ids.txt", "c\na\nb".encode("utf-16"), IN_ORDER),
        ("ids.txt", "c\na\nb\n\n\n", IN_ORDER),
        ("ids.txt", "c\n\nb\n", {b"c": 0, b"": 1, b"b": 2}),
        ("ids.txt", "c\n\na\n\nb\n", IN_ORDER),
        ("ids.txt", "id\nc\na\nb\n", IN_ORDER),
        ("ids.txt", "Users of March\n\nc\na\nb\n", IN_ORDER),
        ("ids.txt", "3\nc\na\nb\n", IN_ORDER),
        ("ids.txt", "3\n7\n9\n", {3: 0, 7: 1, 9: 2}),
        ("ids.txt", "c \na \nb \n", IN_ORDER),
        ("ids.txt", '"c"\n"a"\n"b"\n', IN_ORDER),
        ("ids.txt", '"7"\n"5"\n"1"\n', {b"7": 0, b"5": 1, b"1": 2}),
        ("ids.txt", "<pad>\n907\n42\n", {b"<pad>": 0, b"907": 1, b"42": 2}),
        ("ids.txt", "item 1\nitem 2\nitem 0\n", {b"item 1": 0, b"item 2": 1, b"item 0": 2}),
        ("ids.txt", "4.200000000000000000e+01\n3.0\n1.0\n", {42: 0, 3: 1, 1: 2}),
        ("ids.txt", "c\t2\na\t0\nb\t1\n", SHUFFLED),
        ("ids.txt", "3\nc\t2\na\t0\nb\t1\n", SHUFFLED),
        ("ids.txt", "c 90\na 80\nb 7\n", IN_ORDER),
        ("ids.txt", "org_id remap_id\n907 0\n42 1\n15 2\n", {907: 0, 42: 1, 15: 2}),
        ("ids.tsv", "2\tc\n0\ta\n1\tb\n", SHUFFLED),
        ("ids.tsv", "id\tlabel\n0\tc\n1\ta\n2\tb\n", IN_ORDER),
        ("ids.tsv:@1:@2", "0\t1\n1\t2\n2\t0\n", {0: 1, 1: 2, 2: 0}),
        ("ids.vocab", 'c\t0\n"a"\t0\n"\t-2.5\n', {b"c": 0, b'"a"': 1, b'"': 2}),
        ("ids.csv", "0\n907\n42\n15\n", {907: 0, 42: 1, 15: 2}),
        ("ids.csv", "shelf\n907\n42\n15\n", {907: 0, 42: 1, 15: 2}),
        ("ids.csv", ",0\n907,2\n42,0\n15,1\n", {907: 2, 42: 0, 15: 1}),
        ("ids.csv", "0,1\n907,2\n42,0\n15,1\n", {907: 2, 42: 0, 15: 1}),
        ("ids.txt", "[907, 42, 15]", {907: 0, 42: 1, 15: 2}),
        ("ids.txt", "2\n1\n0\n", {2: 0, 1: 1, 0: 2}),
        ("ids.csv", ",0\n0,907\n1,42\n2,15\n", {907: 0, 42: 1, 15: 2}),
        ("ids.csv", '"","x"\n"1","c"\n"2","a"\n"3","b"\n', IN_ORDER),
        ("ids.csv", "Items, March\n\nsku,title\nc,x\na,y\nb,z\n", IN_ORDER),
        ("ids.csv", "item_id,row\n907.0,2.0\n42.0,0.0\n15.0,1.0\n", {907: 2, 42: 0, 15: 1}),
        ("ids.csv", '"sku","row"\n"7",2\n"5",0\n"1",1\n', {b"7": 2, b"5": 0, b"1": 1}),
        ("ids.json", '\ufeff{"c": 2, "a": 0, "b": 1}', SHUFFLED),
        ("ids.json", {"9": 1, "-4": 1}, {9: 1, -4: 1}),
        ("ids.json", {"model": 2, "version": 0}, {b"model": 2, b"version": 0}),
        ("ids.csv", 'c\n"a"\nb\n', IN_ORDER),
        ("ids.csv", "user_id\nc\na\nb\n\n", IN_ORDER),
        ("ids.tsv:@1", 'id\n"\n"a"\n', {b"id": 0, b'"': 1, b'"a"': 2}),
        ("ids.csv:sku", '\ufeffsku,title\r\nc,"x,\r\ny"\r\na,\r\nb,z\r\n,\r\n', IN_ORDER),
        ("ids.csv:sku", "price;sku\n1,5;c\n2;a\n3;b\n", IN_ORDER),
        ("ids.csv:sku", 'row, sku\n2, c\n  \n0, "a"\n1, b\n', SHUFFLED),
        ("ids.csv:sku", ",sku\n0,c\n1,a\n2,b\n", IN_ORDER),
        ("ids.csv:sku", "line,sku,sold\n1,c,9\n2,a,2\n3,b,2\n", IN_ORDER),
        ("ids.csv:sku", "sku,row\nc,2\na,0\nb,1\n", SHUFFLED),
        ("ids.csv", "item_idx,sku\n2,c\n0,a\n1,b\n", SHUFFLED),
        ("ids.csv:sku", "sku,index\na,1\nb,2\n", {b"a": 1, b"b": 2}),
        ("ids.csv:sku:code", "sku,code\nc,2\na,0\nb,1\n", SHUFFLED),
        ("ids.csv:sku:-", "sku,row\nc,2\na,0\nb,1\n", IN_ORDER),
        ("ids.item:id:token", 'id:token\tsize\n"\t5\n"a""b"\t5\nb\t5\n', {b'"': 0, b'a"b': 1, b"b": 2}),
    ],
)
def test_each_source_gives_its_rows(keyed, source, content, expected):
    assert rows(keyed(source, content)) == expected


@pytest.mark.parametrize(
    ("source", "content", "message"),
    [
        ("ids.txt", "a\nb\n", "lists 2 ids, but 'user' has 3 rows"),
        ("ids.txt", "d\na\nb\nc\n", "lists 4 ids, but 'user' has 3 rows"),
        ("ids.txt", "a\nb\n\n", "lists 2 ids"),
        ("ids.txt", "Our users\n\nid\na\nb\n", "'id' was taken for a header"),
        ("ids.txt", "2\na\nb\n", "taken for their number"),
        ("ids.csv", "shelf\n907\n42\n", "'shelf' was taken for a header"),
        ("ids.txt", "4\nc\t2\na\t0\nb\t1\n", "promises 4 rows"),
        ("ids.txt", "0 new york\n1 rome\n2 san luis obispo\n", "more than an id"),
        ("ids.json", {"0": 1, "1": 2, "2": 0}, "from row to id.*user=ids.json:@keys.*user=ids.json:@values"),
        ("ids.json", {"a": ["c", "a", "b"], "b": ["x", "y", "z"]}, "ids.json:a:@1.*ids.json:b:@1"),
        ("ids.tsv", "0\t1\n1\t2\n2\t0\n", "ids.tsv:@1:@2.*ids.tsv:@2:@1"),
        ("ids.tsv", "c\t3\na\t1\nb\t2\n", "more than one way"),
        ("ids.csv:id", "index,id\n2,c\n0,a\n1,b\n", "ids.csv:id:-.*ids.csv:id:index"),
        ("ids.csv", "id\n1.23E+18\n7\n8\n", "rounded"),
        ("vocab.txt", "a\nb\n", "lists 2 ids"),
        ("ids.csv", "id\na\nb\n", "lists 2 ids"),
        ("ids.txt", "", "holds no ids"),
        ("ids.txt", b"a\n\xe9\nc", "line 2 is not valid utf-8"),
        ("ids.txt", "a\nb\nc".encode("utf-16-le"), "is not text"),
        ("ids.txt", "a\nb\n" + "c" * 300_000, "line 3: a key has at most"),
        ("ids.json", {"a": 0, "b": 3}, "the id 'b' the row 3, but 'user' has 3 rows"),
        ("ids.json", {"a": 0, "b": -1}, "the id 'b' the row -1"),
        ("ids.json", {"a": 0, "b": 1.5}, "1.5.*not a row"),
        ("ids.json", {"a": 0, "b": 2**70}, "not a row"),
        ("ids.json", {"0": "a"}, "has 1 ids, but 'user' has 3 rows"),
        ("ids.json", ["a", None, "b"], "record 2 has no key, but 'null'"),
        ("ids.json", ["a", True, "b"], "record 2 has no key, but 'true'"),
        ("ids.json", ["a", ["b", "c"], "d"], "record 2 has no key"),
        ("ids.json", '["a", "b", "c"', "not valid JSON"),
        ("ids.json", '["a", "b", "c"] []', "not valid JSON"),
        ("ids.json", '{"a": 0} {"b": 1}', "not valid JSON"),
        ("ids.json", "", "not valid JSON"),
        ("ids.json:id", "[]", "no 'id'"),
        ("ids.csv", "sku,user\na,x\nb,y\nc,z\n", "ids.csv:sku:-.*ids.csv:user:-"),
        ("ids.csv:id", "sku\na\nb\nc\n", "no 'id'"),
        ("ids.csv:id", "id,id\na,x\nb,y\nc,z\n", "several columns named 'id'"),
        ("ids.csv:id", "id,x\na,1\nb\nc,1\n", "line 3 has 1 cells"),
        ("ids.csv:id", "id,row\na,1\nb,2\nc,3\n", "the row 3"),
        ("ids.csv:id", "id,row\na,1\nb,x\nc,0\n", "line 3.*not a row number"),
        ("ids.csv:token", "token,id\nc,2\na,0\nb,1\n", "ids.csv:token:-.*ids.csv:token:id"),
        ("ids.csv:id", ",id\n2,c\n0,a\n1,b\n", "ids.csv:id:-.*ids.csv:id:@1"),
        ("ids.csv:id", "id,row,index\nc,0,1\na,1,0\nb,2,2\n", "ids.csv:id:index"),
        ("ids.json", {"c": 2, "a": 1, "b": 1}, "look like counts.*FILE:@keys;.*FILE:@keys:-"),
        ("ids.txt", "b'c'\nb'a'\nb'b'\n", "Python objects"),
        ("ids.txt", "tensor(7)\ntensor(5)\ntensor(1)\n", "Python objects"),
        ("ids.csv", "id,row\nnp.int64(7),0\nnp.int64(5),1\n", "Python objects"),
        ("ids.csv", "id,row\n[7],2\n[5],0\n[1],1\n", "Python objects"),
        ("ids.json", ["b'c'", "b'a'", "b'b'"], "Python objects"),
        ("ids.txt", "7\n5\ntotal\n", "line 3: the last key, 'total', marks a summary"),
        ("ids.csv", "sku,sold\nc,9\na,9\nGrand Total,18\n", "marks a summary"),
        ("ids.yaml", "a: 0\na: 1\nb: 2\n", "keys repeat"),
        ("ids.yaml", "[a, b", "not valid YAML"),
        ("ids.yaml", "- a\n- b\n-\n", "item 3 has no key"),
        ("ids.pkl", "a\nb\nc", "save them as lines"),
        ("ids.pkl", pickle.dumps(np.arange(3)), "save them as lines"),
        ("ids.p", pickle.dumps(np.arange(3)), "not read from such files"),
        ("ids.pkl", pickle.dumps([0.5]), "holds no list or dict"),
        ("ids.txt", "c:2\na:0\nb:1\n", "more than an id"),
        ("ids.tsv", "id\tlabel\n2\tc\n0\ta\n1\tb\n", "ids.tsv:id:-.*ids.tsv:label:id"),
        ("ids.csv:id:id", "id,x\n2,c\n0,a\n1,b\n", "one column twice"),
        ("tall", None, r"float64 of shape \[5, 2\]"),
        ("model.npz:nothing", None, "FILE:NAME"),
        ("nothing", None, "neither a tensor of the checkpoint nor a file"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_bad_source_is_refused(keyed, source, content, message):
    with pytest.raises(CheckpointError, match=message):
        keyed(source, content)


SKUS = [f"SKU-{number:04}" for number in range(8)]
WORDS = ["of", "and", "to", "in", "a", "is", "for", "on"]


@pytest.mark.parametrize("form", ["{}\n", "{},hat\n"])
@pytest.mark.parametrize(
    ("first", "ids", "is_header"),
    [
        ("sku_code", SKUS, True),
        ("field1", SKUS, True),
        ("ticker", [word.upper() for word in WORDS], True),
        ("url", [f"http://example.org/{word}" for word in WORDS], True),
        ("fruit_kind", WORDS, True),
        ("md5", [f"a{number:031x}" for number in range(8)], True),
        *((special, SKUS, False) for special in ("<pad>", "[UNK]", "@@PADDING@@", "PAD")),
        *((word, WORDS, False) for word in ("the", "BOS", "I", "</s>")),
        ("Madonna", ["Pink Floyd", "U2", "Queen", "ABBA", "The Who", "Cher", "Blur", "Daft Punk"], False),
    ],
)
def test_a_header_is_told_by_its_shape_even_if_a_row_is_spare(here, form, first, ids, is_header):
    np.savez("nine.npz", spare=np.zeros((9, 2)), exact=np.zeros((8, 2)))
    (here / "ids.csv").write_text("".join(map(form.format, [first, *ids])))
    if is_header:
        assert [*rows(opened("nine.npz", keys="exact=ids.csv"))] == [key.encode() for key in ids]
        with pytest.raises(CheckpointError, match="lists 8 ids"):
            opened("nine.npz", keys="spare=ids.csv")
    assert rows(opened("nine.npz", keys="spare=ids.csv" + ":@1" * is_header))[first.encode()] == 0


@pytest.mark.parametrize(
    ("numbers", "are_counts"),
    [
        ([300 // (1 + n * 7 % 500) for n in range(500)], True),
        ([400, 220, 9, 7, 3, 1], True),
        ([n * 7919 % 500 for n in range(5000)], False),  # Hashed ids.
        ([*range(2, 500), *[1] * 5000], False),  # Rare ones share a row.
        ([17, 400, 3, 250], False),
        (range(499, 0, -1), False),
    ],
)
def test_counts_are_not_taken_for_rows(here, numbers, are_counts):
    np.save("words.npy", np.zeros((500, 2)))
    (here / "ids.json").write_text(json.dumps(ids := {f"w{at}": number for at, number in enumerate(numbers)}))
    with pytest.raises(CheckpointError, match="look like counts") if are_counts else nullcontext():
        assert [*rows(opened("words.npy", keys="words=ids.json")).values()] == [*numbers]
    assert len(rows(opened("words.npy", keys={"words": ids}))) == len(numbers)


@pytest.mark.parametrize("size", [1, 2, 3])
def test_blank_lines_and_headers_may_span_blocks(keyed, monkeypatch, size):
    monkeypatch.setattr("kvexport.checkpoints.vocabularies.lines.BLOCK_LINES", size)
    assert rows(keyed("ids.txt", "Our users\n\nid\nc\n\nb\n\n\n")) == {b"c": 0, b"": 1, b"b": 2}
    assert rows(keyed("ids.txt", "c\n\n\na\nb\n\n")) == IN_ORDER


def test_a_list_may_start_after_reserved_rows(keyed):
    assert rows(keyed("ids.txt", "c\na\nb\n", "tall", first_row="tall=2")) == {b"c": 2, b"a": 3, b"b": 4}
    assert rows(keyed("ids.csv", ",sku\n0,a\n1,b\n", first_row=1)) == {b"a": 1, b"b": 2}
    for source, content, message in [
        ("ids.txt", None, "3 ids from row 1"),
        ("ids.json", {"a": 2}, "leave --first-row"),
    ]:
        with pytest.raises(CheckpointError, match=message):
            keyed(source, content, "tall", first_row=1)


def test_the_type_of_the_ids_can_be_stated(keyed):
    assert list(rows(keyed("ids.json", ["7", "5", "1"], key_dtype="int64"))) == [7, 5, 1]
    assert list(rows(keyed("ids.txt", "7\n5\n1\n", key_dtype="user=string"))) == [b"7", b"5", b"1"]


def test_fairseq_puts_four_tokens_first(keyed):
    checkpoint = keyed("dict.en.txt", "pear 90\n", "tall")
    assert rows(checkpoint) == {b"<s>": 0, b"<pad>": 1, b"</s>": 2, b"<unk>": 3, b"pear": 4}
    assert checkpoint.key_maps[0].fallback == FixedRow(3)


def test_added_tokens_join_the_vocabulary_beside_them(keyed, here):
    (here / "added_tokens.json").write_text('{"b": 2}')
    assert rows(keyed("vocab.json", {"c": 0, "a": 1})) == rows(keyed("vocab.txt", "c\na\n")) == IN_ORDER


def test_what_spark_and_nvtabular_save(keyed):
    pq.write_table(pa.table({"labelsArray": [[["c", "a", "b"]]]}), "indexer.parquet")
    assert rows(keyed("indexer.parquet")) == IN_ORDER
    index = json.dumps({"index_columns": [{"kind": "range", "name": None, "start": 3, "stop": 5, "step": 1}]})
    pq.write_table(pa.table({"item": [907, 42], "item_size": [9, 4]}, metadata={"pandas": index}), "unique.parquet")
    assert rows(keyed("unique.parquet", matrix="tall")) == {907: 3, 42: 4}


@pytest.mark.parametrize(
    ("ids", "expected"),
    [
        (["c", "a", "b"], IN_ORDER),
        (np.array(["c", "a", "b"]), IN_ORDER),
        (np.array(["7", "5", "1"], object), {b"7": 0, b"5": 1, b"1": 2}),
        (np.array([907, 42, 3]), {907: 0, 42: 1, 3: 2}),
        ({np.int64(0): 1, np.int64(1): 2, np.int64(2): 0}, {0: 1, 1: 2, 2: 0}),
        ({"c": 2, "a": 0, "b": 1}, SHUFFLED),
        ({0: "c", 1: "a", 2: "b"}, IN_ORDER),
    ],
)
def test_python_gives_ids_without_a_file(ids, expected):
    assert rows(opened("model.npz", keys={"user": ids})) == expected


def test_ids_from_python_need_an_order_and_are_not_sent_to_workers():
    with pytest.raises(OptionError, match="not set"):
        ReadOptions(keys={"user": {"a", "b"}})
    one, other = (ReadOptions(keys={"user": [f"secret-{n}"]}) for n in range(2))
    assert one != other
    assert b"secret" not in pickle.dumps(one) + repr(one).encode()


def test_a_repeated_id_is_passed_on_for_the_writer_to_refuse(keyed):
    assert keyed("ids.json", '{"a": 0, "a": 1}').key_maps[0].vocabulary.rows == 2


def test_another_encoding_can_be_stated(keyed):
    assert b"\xc3\xa9" in rows(keyed("ids.txt", "a\né\nc".encode("utf-16"), encoding="utf-16"))


@pytest.mark.parametrize(
    ("ids", "expected"),
    [
        (np.array([5, -1, 9], ">i4"), {5: 0, -1: 1, 9: 2}),
        (np.array([[5], [2**63], [9]], np.uint64), {5: 0, 2**63: 1, 9: 2}),
        (np.array(["5", "1", "9"]), {b"5": 0, b"1": 1, b"9": 2}),
        (np.array([5.0, 1.0, 9.0]), {5: 0, 1: 1, 9: 2}),
        (np.array([b"c", b"a", b"b"]), IN_ORDER),
        (np.array([[907, 2], [42, 0], [15, 1]]), {907: 2, 42: 0, 15: 1}),
        (np.array([["2", "c"], ["0", "a"], ["1", "b"]]), SHUFFLED),
        ({"c": 2, "a": 0, "b": 1}, SHUFFLED),
        ({"dim": 2, "skus": np.array(["c", "a", "b"])}, IN_ORDER),
    ],
)
def test_npy(keyed, ids, expected):
    np.save("ids.npy", ids)
    assert rows(keyed("ids.npy")) == expected


def test_parquet(keyed):
    ids = pa.array(["c", "a", "b"])
    columns = {"sku": ids, "category": ids.dictionary_encode(), "number": [9, 30, -1], "gap": [1, None, 2]}
    pq.write_table(pa.table({**columns, "price": [1.5, 2, 3], "tags": [[1], [2], []]}), "ids.parquet", row_group_size=2)
    assert rows(keyed("ids.parquet:sku")) == rows(keyed("ids.parquet:category")) == IN_ORDER
    assert rows(keyed("ids.parquet:number")) == {9: 0, 30: 1, -1: 2}
    for column, fault in (("gap", "null"), ("price", "1.5 is a float64")):
        with pytest.raises(CheckpointError, match=fault):
            keyed(f"ids.parquet:{column}")


def test_parquet_parts_need_a_column_of_rows(keyed, here):
    (here / "job").mkdir()
    (here / "job/_SUCCESS").touch()
    pq.write_table(pa.table({"sku": ["c", "a"], "sku_index": [2.0, 0.0]}), "job/part-0.parquet")
    pq.write_table(pa.table({"sku": ["b"], "sku_index": [1.0]}), "job/part-1.parquet")
    assert rows(keyed("job:sku")) == SHUFFLED
    for number, skus in enumerate((["c", "a"], ["b"])):
        pq.write_table(pa.table({"sku": skus}), f"job/part-{number}.parquet")
    with pytest.raises(CheckpointError, match="order is unsure"):
        keyed("job:sku")


@pytest.mark.heavy
@pytest.mark.parametrize("name", ["ids.txt", "ids.json", "rows.json", "ids.csv", "ids.parquet", "ids.npy", "line.txt"])
def test_many_ids_come_in_blocks_and_the_last_decides_the_type(here, name):
    ids = [*map(str, range(10**6, 10**6 + 140_000)), "last"]
    np.save("big.npy", np.zeros((len(ids), 1), np.float16))
    writers = {
        "ids.txt": lambda file: file.write_text("\r\n".join(ids)),
        "line.txt": lambda file: file.write_text(", ".join(ids)),
        "ids.json": lambda file: file.write_text(json.dumps(ids)),
        "rows.json": lambda file: file.write_text(json.dumps({key: row for row, key in enumerate(ids)})),
        "ids.csv": lambda file: file.write_text("id,row\n" + "".join(f"{key},{n}\n" for n, key in enumerate(ids))),
        "ids.parquet": lambda file: pq.write_table(pa.table({"id": ids, "row": range(len(ids))}), file),
        "ids.npy": lambda file: np.save(file, ids),
    }
    writers[name](here / name)
    checkpoint = opened("big.npy", keys={"big": here / name})
    assert rows(checkpoint) == {key.encode(): row for row, key in enumerate(ids)}
    assert len(list(checkpoint.key_maps[0].vocabulary.streams[0].read())) > 1


@pytest.mark.parametrize(
    ("model", "fallback"),
    [
        ({"type": "BPE", "vocab": {"c": 0, "a": 1}, "merges": [["c", "a"]], "unk_token": None}, None),
        ({"type": "WordPiece", "vocab": {"c": 0, "a": 1}, "unk_token": "a"}, FixedRow(1)),
        ({"type": "Unigram", "vocab": [["c", 0], ["a", -2.5]], "unk_id": 0}, FixedRow(0)),
    ],
)
def test_a_tokenizer_may_have_fewer_tokens_than_the_matrix_has_rows(keyed, model, fallback):
    added = [{"id": 0, "content": "c"}, {"id": 2, "content": "b"}]
    checkpoint = keyed("tokenizer.json", {"version": "1.0", "added_tokens": added, "model": model}, "tall")
    assert (rows(checkpoint), checkpoint.key_maps[0].fallback) == (IN_ORDER, fallback)
    assert "3 of the 5 rows" in said(checkpoint)


def test_so_may_the_vocab_txt_of_bert(keyed):
    checkpoint = keyed("vocab.txt", "[PAD]\n[UNK]\n[CLS]\n[SEP]\n", "tall")
    assert (len(rows(checkpoint)), checkpoint.key_maps[0].fallback) == (4, FixedRow(1))
    with pytest.raises(CheckpointError, match="the row 3"):
        keyed("vocab.txt")


def test_one_source_is_one_vocabulary_and_a_file_of_the_checkpoint(keyed, here):
    (here / "ids.txt").write_text("c\na\nb")
    checkpoint = opened("model.npz", keys={"user": "ids.txt", "*extra": here / "ids.txt"}, unknown_row={"user": 2})
    assert len({key_map.vocabulary.name for key_map in checkpoint.key_maps}) == 1
    assert answers(checkpoint, "user", ["a", "z"]) == ([True, False], [[2, 3], [4, 5]])
    assert answers(checkpoint, "user_extra", ["a", "z"]) == ([True, False], [[12, 13], None])
    assert [file.name for file in [*checkpoint.files, *checkpoint.id_files]] == ["model.npz", "ids.txt"]
    apart = opened("model.npz", keys=["user*=ids.txt", "user_extra=names"])
    assert key_map_named(apart, "user").vocabulary.name != key_map_named(apart, "user_extra").vocabulary.name


def test_paths_and_urls_may_hold_equals_signs_and_colons(keyed, here):
    (here / "day=1").mkdir()
    (here / "day=1/12:00.csv").write_text("sku,x\nc,x\na,x\nb,x")
    (here / "day=1/12:00.txt").write_text("c\na\nb")
    assert rows(keyed("day=1/12:00.csv:sku")) == rows(keyed("day=1/12:00.txt")) == IN_ORDER
    for name, column in (("12:00.csv", ":sku"), ("12:00.txt", "")):
        with fsspec.open(f"memory://ids/day=1/{name}", "wb") as file:
            file.write((here / "day=1" / name).read_bytes())
        assert rows(keyed(f"memory://ids/day=1/{name}{column}")) == IN_ORDER


def test_a_relative_path_is_tried_here_and_then_beside_the_checkpoint(here):
    (here / "run").mkdir()
    np.save("run/user.npy", MATRIX)
    (here / "run/ids.txt").write_text("c\na\nb")
    for source in ("run", "run/user.npy"):
        assert rows(opened(source, keys="user=ids.txt")) == IN_ORDER
    (here / "ids.txt").write_text("c\na\nb")
    assert opened("run", keys="user=ids.txt").findings == []
    (here / "ids.txt").write_text("a\nb\nc")
    with pytest.raises(CheckpointError, match=r"run/ids\.txt, which differ"):
        opened("run", keys="user=ids.txt")
    assert rows(opened("run", keys={"user": here / "ids.txt"})) == SHUFFLED


@pytest.mark.parametrize("name", ["ids.npy", "ids.parquet"])
def test_the_file_of_ids_is_not_taken_for_the_checkpoint_of_its_directory(here, name):
    (here / "run").mkdir()
    np.save("run/user.npy", MATRIX)
    if name == "ids.npy":
        np.save("run/ids.npy", ["c", "a", "b"])
    else:
        pq.write_table(pa.table({"id": ["c", "a", "b"]}), "run/ids.parquet")
    assert rows(opened("run", keys=f"user={name}")) == IN_ORDER


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"keys": "item*=names"}, CheckpointError, r"'item\*' matches no matrix.*'user'"),
        ({"keys": "names=names"}, CheckpointError, "matches no matrix"),
        ({"keys": "names"}, OptionError, "GLOB=SOURCE"),
        ({"keys": "user=names", "unknown_row": "user=3"}, CheckpointError, "rows 0 to 2"),
        ({"keys": "user=names", "unknown_row": "user=-1"}, OptionError, "a row number"),
        ({"keys": "user=names", "unknown_row": "tall=0"}, CheckpointError, "no matrix that has a vocabulary"),
    ],
)
def test_bad_options_are_refused(options, error, message):
    with pytest.raises(error, match=message):
        opened("model.npz", **options)
