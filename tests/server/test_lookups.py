import gzip
import io
import json
import zlib

import msgpack
import numpy as np
import pytest

from tests.server import sample
from tests.server.load import all_at_once
from tests.server.sample import LOOKUP, MSGPACK, TAGS, USER_KEYS, USERS, WORDS, failure, lookup, rows

MODEL = "/v1/models/ranker"
USER_7 = {"tables": {"user": {"keys": [7]}}}


@pytest.fixture
def server(sample_server):
    return sample_server


def packed(server, body):
    headers = {"Content-Type": MSGPACK, "Accept": MSGPACK}
    return server.http.post(LOOKUP, content=msgpack.packb(body), headers=headers)


def test_several_tables_come_from_one_version(server):
    tables = {"user": {"keys": [7, 8]}, "tags": {"keys": [[3, 4], [5], []], "combiner": "mean"}}
    assert server.http.post(LOOKUP, json={"version": "canary", "tables": tables}).json() == {
        "model": "ranker",
        "version": 2,
        "tables": {
            "user": {"dtype": "float32", "shape": [2, 4], "vectors": [[2, 3, 4, 5], [0] * 4], "found": [True, False]},
            "tags": {"dtype": "float32", "shape": [3, 2], "vectors": [[7, 8], [10, 11], [0, 0]], "found": [True] * 3},
        },
    }


@pytest.mark.parametrize(("version", "number"), [(None, 1), ("live", 1), (2, 2), ("2", 2), ("canary", 2)])
def test_a_version_is_a_number_or_a_label(server, version, number):
    assert rows(server.http.post(LOOKUP, json=USER_7 | {"version": version}))["vectors"][0][0] == number


def test_keys_are_exact(server):
    assert rows(lookup(server, "user", USER_KEYS))["vectors"] == USERS.tolist()
    assert rows(lookup(server, "user", list(map(str, USER_KEYS))))["vectors"] == USERS.tolist()
    assert rows(lookup(server, "user", [2**53]))["found"] == [False]
    assert rows(lookup(server, "wide/ids", [2**64 - 1, 2**64 - 2]))["found"] == [True, False]
    assert rows(lookup(server, "words", ["", "naïve/日本", "x" * 2000]))["vectors"] == WORDS[:3].tolist()
    assert rows(lookup(server, "user", []))["shape"] == [0, 4]


@pytest.mark.parametrize("key", [1.5, 7.0, True, None, 2**63, -(2**63) - 1, 2**64, 10**30, "seven", [7], {}])
def test_a_key_that_does_not_fit_is_named(server, key):
    response = lookup(server, "user", [7, key])
    assert failure(response) == (422, "invalid_request")
    assert str(key) in response.json()["error"]


def test_msgpack_carries_raw_bytes_both_ways(server):
    tables = {
        "user": {"keys": np.array([*USER_KEYS, 8]).tobytes()},
        "wide/ids": {"keys": b"\xff" * 8},
        "words": {"keys": sample.WORD_KEYS},
        "tags": {"keys": [np.array([1, 2]).tobytes(), [3]], "combiner": "sum"},
    }
    reply = msgpack.unpackb(packed(server, {"tables": tables}).content)["tables"]
    assert reply["user"]["vectors"] == USERS.tobytes() + bytes(16)
    assert reply["user"]["found"] == b"\1" * 6 + b"\0"
    assert reply["wide/ids"]["found"] == b"\1"
    assert reply["words"]["vectors"] == WORDS.tobytes()
    assert reply["tags"]["vectors"] == np.array([TAGS[1] + TAGS[2], TAGS[3]]).tobytes()
    for table, keys in (("user", b"1234567"), ("words", b"12345678")):
        assert failure(packed(server, {"tables": {table: {"keys": keys}}})) == (422, "invalid_request")


@pytest.mark.parametrize(
    "sent", [None, "application/x-www-form-urlencoded", "application/json; charset=utf-8", MSGPACK]
)
@pytest.mark.parametrize(
    ("accept", "given"),
    [("*/*", "application/json"), (MSGPACK, MSGPACK), (f"{MSGPACK};q=0.2, application/json", "application/json")],
)
def test_each_direction_has_its_own_format(server, sent, accept, given):
    body = msgpack.packb(USER_7) if sent == MSGPACK else json.dumps(USER_7)
    response = server.http.post(
        LOOKUP, content=body, headers={"Accept": accept} | ({"Content-Type": sent} if sent else {})
    )
    assert response.headers["Content-Type"] == given
    assert (msgpack.unpackb if given == MSGPACK else json.loads)(response.content)["version"] == 1


@pytest.mark.parametrize(("name", "compress"), [("gzip", gzip.compress), ("deflate", zlib.compress)])
def test_a_body_may_be_compressed(server, name, compress):
    body, headers = compress(json.dumps(USER_7).encode()), {"Content-Encoding": name}
    assert rows(server.http.post(LOOKUP, content=body, headers=headers))["found"] == [True]
    for damaged in (body[:-3], body[3:], body + b"more"):
        assert failure(server.http.post(LOOKUP, content=damaged, headers=headers)) == (400, "malformed_body")


def test_missing_keys_give_what_was_asked_for(server):
    assert rows(lookup(server, "user", [8], missing="default"))["vectors"] == [[9] * 4]
    assert failure(lookup(server, "user", [7, 8], missing="error")) == (404, "key_not_found")
    assert failure(lookup(server, "words", ["no"], missing="default")) == (422, "invalid_request")
    tables = {"user": {"keys": [8]}, "words": {"keys": ["no"], "missing": "zeros", "dtype": "float32"}}
    reply = server.http.post(LOOKUP, json={"tables": tables, "missing": "default", "dtype": "float16"}).json()["tables"]
    assert (reply["user"]["dtype"], reply["user"]["vectors"]) == ("float16", [[9] * 4])
    assert (reply["words"]["dtype"], reply["words"]["vectors"]) == ("float32", [[0] * 2])


def test_bags_take_weights(server):
    assert rows(lookup(server, "tags", [[1, 2]], combiner="sum", weights=[[2, 0.5]]))["vectors"] == [[6, 8.5]]


def test_json_floats_come_back_bit_for_bit(server):
    for count in (2, len(sample.FLOATS)):
        vectors = rows(lookup(server, "floats", list(range(count))))["vectors"]
        assert np.array(vectors, np.float32).tobytes() == sample.FLOATS[:count].tobytes()
    assert rows(lookup(server, "odd", [1]))["vectors"] == [[None, None, None, 1]]


@pytest.mark.parametrize(("name", "values"), sample.TYPED.items())
def test_every_dtype_in_every_format(server, name, values):
    path = f"{MODEL}/tensors/{name}"
    widened = values.astype(np.float32) if name.startswith(("bfloat", "float8")) else values
    as_json = server.http.get(path).json()
    assert (as_json["dtype"], as_json["shape"]) == (name, [2, 2])
    read = np.array(as_json["values"], np.float32 if name == "complex64" else widened.dtype)
    assert read.tobytes() == widened.tobytes()
    assert rows(lookup(server, name, [0, 1]))["vectors"] == as_json["values"]
    assert msgpack.unpackb(server.http.get(path, headers={"Accept": MSGPACK}).content)["values"] == values.tobytes()
    loaded = np.load(io.BytesIO(server.http.get(path, headers={"Accept": "application/x-npy"}).content))
    np.testing.assert_array_equal(loaded, widened, strict=True)


def test_strings_scalars_and_empty_tensors(server):
    def get(name, **params):
        return server.http.get(f"{MODEL}/tensors/{name}", params=params)

    assert get("texts").json()["values"] == [["a", "é"], ["", {"b64": "/w=="}]]
    assert get("texts", slice="0,1").json()["values"] == "é"
    assert msgpack.unpackb(get("texts", format="msgpack").content)["values"] == list(sample.TEXTS.flat)
    assert failure(get("texts", format="npy")) == (422, "invalid_request")
    assert (get("step").json()["shape"], get("step").json()["values"]) == ([], 5)
    assert (get("empty").json()["shape"], get("empty").json()["values"]) == ([0, 3], [])
    assert get("step", format="npy", version="canary").headers["Kvexport-Version"] == "2"


@pytest.mark.parametrize(
    ("text", "index"),
    [("0:10,:", np.s_[:10]), ("3", 3), ("-1, 2", np.s_[-1, 2]), ("::-5,1:", np.s_[::-5, 1:]), (":,4:2", np.s_[:, 4:2])],
)
def test_slices_are_those_of_numpy(server, text, index):
    reply = server.http.get(f"{MODEL}/tensors/dense/kernel", params={"slice": text}).json()
    assert (reply["shape"], reply["values"]) == (list(sample.KERNEL[index].shape), sample.KERNEL[index].tolist())


@pytest.mark.parametrize("text", ["12", "1,2,3", "a", "::0", "1,", "1:2:3:4", "9" * 30])
def test_a_bad_slice_is_refused(server, text):
    assert failure(server.http.get(f"{MODEL}/tensors/dense/kernel", params={"slice": text})) == (422, "invalid_request")


def test_rows_by_get(server):
    assert rows(server.http.get(f"{MODEL}/tables/user?key=7&key=9&version=2"))["vectors"] == [[2, 3, 4, 5], [0] * 4]
    assert rows(server.http.get(f"{MODEL}/tables/wide/ids?key={2**64 - 1}"))["found"] == [True]
    assert rows(server.http.get(f"{MODEL}/tables/words?key=&key=%FF%00&key=7"))["vectors"] == WORDS[[0, 3, 4]].tolist()


def test_models_are_described(server):
    (listed,) = server.http.get("/v1/models").json()["models"]
    assert (listed["name"], listed["live"], listed["labels"]) == ("ranker", 1, {"live": 1, "canary": 2})
    model = server.http.get(MODEL, params={"version": "canary"}).json()
    assert (model["version"], model["live"], [version["base"] for version in model["versions"]]) == (2, 1, [None, 1])
    assert sum(count for _, _, count in model["tables"]["user"]["norms"]) == model["tables"]["user"]["rows"] == 6
    assert model["tensors"]["dense/kernel"]["shape"] == [12, 5]


@pytest.mark.parametrize(
    ("path", "expected"),
    [
        ("/v1/models/other", (404, "model_not_found")),
        ("/v1/models/%00%ff/tables/user?key=1", (404, "model_not_found")),
        (f"{MODEL}?version=3", (404, "version_not_found")),
        (f"{MODEL}/tables/other?key=1", (404, "table_not_found")),
        (f"{MODEL}/tensors/user", (404, "tensor_not_found")),
        (f"{MODEL}/tables/user", (422, "invalid_request")),
        ("/v2/other", (404, "route_not_found")),
        (LOOKUP, (405, "method_not_allowed")),
    ],
)
def test_failures_have_one_shape(server, path, expected):
    assert failure(server.http.get(path)) == expected


@pytest.mark.parametrize(
    "body",
    [
        [],
        {},
        USER_7 | {"verison": 1},
        USER_7 | {"version": True},
        {"tables": {"user": {"keys": "77"}}},
        {"tables": {"user": {"keys": [7], "combine": "sum"}}},
        {"tables": {"user": {"keys": [7], "combiner": "sum"}}},
        {"tables": {"user": {"keys": [{"7": 1}], "combiner": "sum"}}},
        {"tables": {"user": {"keys": [7], "weights": [[1]]}}},
        {"tables": {"user": {"keys": [[7]], "combiner": "sum", "weights": [[10**400]]}}},
        {"tables": {"words": {"keys": [7]}}},
    ],
)
def test_a_body_of_the_wrong_shape_is_refused(server, body):
    assert failure(server.http.post(LOOKUP, json=body)) == (422, "invalid_request")


@pytest.mark.parametrize("media_type", ["application/json", MSGPACK])
@pytest.mark.parametrize("body", [b"", b'{"tables"', b'"\xff"', b"\x81\x80\x01", b"\xdd\xff\xff\xff\xff", b"\xa1\xff"])
def test_a_body_that_does_not_parse_is_refused(server, media_type, body):
    assert failure(server.http.post(LOOKUP, content=body, headers={"Content-Type": media_type}))[0] in (400, 422)


@pytest.mark.parametrize(
    ("name", "body"),
    [
        ("user", '{"tables": {"user": {"keys": [7]}, "user": {"keys": [8]}}}'),
        ("user", '{"tables": {"user": {"keys": [7]}, "\\u0075ser": {"keys": [8]}}}'),
        ("keys", '{"tables": {"words": {"keys": ["a:b"], "keys": []}}}'),
        ("tables", '{"tables": {"user": {"keys": [7]}}, "tables": {}}'),
        ("version", '{"version": 1, "version": 2, "tables": {}}'),
    ],
)
def test_a_name_given_twice_is_refused(server, name, body):
    def pack(value):
        if not isinstance(value, tuple):
            return msgpack.packb(value)
        return msgpack.Packer().pack_map_header(len(value)) + b"".join(pack(part) for pair in value for part in pair)

    for media_type, content in (("application/json", body), (MSGPACK, pack(json.loads(body, object_pairs_hook=tuple)))):
        response = server.http.post(LOOKUP, content=content, headers={"Content-Type": media_type})
        assert failure(response) == (422, "invalid_request")
        assert f"{name!r} twice" in response.json()["error"]


@pytest.mark.parametrize("path", ["?", "/tables/user?key=7&key=8&", "/tensors/step?"])
def test_a_parameter_with_two_values_is_refused(server, path):
    assert failure(server.http.get(f"{MODEL}{path}version=1&version=2")) == (422, "invalid_request")
    assert server.http.get(f"{MODEL}{path}version=2&version=2").json()["version"] == 2


def test_a_version_in_the_url_of_a_post_is_refused_and_not_ignored(server):
    assert failure(server.http.post(f"{LOOKUP}?version=2", json=USER_7)) == (422, "invalid_request")


def test_lookups_that_arrive_together_get_their_own_answers(server):
    asked = [[number % 9] * (number % 4) if number % 10 else [0.5] for number in range(200)]
    versions = [1 + number % 3 // 2 for number in range(200)]
    bodies = [
        {"version": version, "tables": {"tags": {"keys": keys}, "user": {"keys": [7]}}}
        for keys, version in zip(asked, versions, strict=True)
    ]
    for keys, version, (status, reply) in zip(asked, versions, all_at_once(server, bodies), strict=True):
        assert status == (422 if keys == [0.5] else 200)
        if status == 200:
            assert reply["tables"]["tags"]["vectors"] == [TAGS[key].tolist() if key < 8 else [0, 0] for key in keys]
            assert reply["tables"]["user"]["vectors"] == [(USERS[0] * version).tolist()]


def test_openapi_shows_the_real_bodies(server):
    document = server.http.get("/openapi.json").json()
    bodies = document["paths"]["/v1/models/{model}/lookup"]["post"]["requestBody"]["content"]
    schemas = document["components"]["schemas"]
    assert bodies[MSGPACK]["schema"] == {"$ref": "#/components/schemas/LookupRequest"}
    assert set(schemas["TableQuery"]["properties"]) == {
        "keys",
        "table",
        "offsets",
        "combiner",
        "weights",
        "missing",
        "dtype",
        "dot",
        "cosine",
        "by_row",
        "top",
        "exclude",
    }
    reply = rows(server.http.post(LOOKUP, json=bodies["application/json"]["example"]))
    assert set(reply) == set(schemas["TableRows"]["required"])
    assert "/openapi.json" in server.http.get("/docs").text
