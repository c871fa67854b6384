"""Tables that take the model's own ids, over both protocols."""

import numpy as np
import pytest

import kvexport
from tests.server.sample import TAGS, failure, lookup, rows, scrape
from tests.support.server import Server

SKUS = [f"sku-{letter}" for letter in "abcdefgh"]


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("maps")
    np.savez(folder / "model.npz", item=TAGS, user=-TAGS)
    np.save(folder / "users.npy", np.arange(8)[::-1] * 10)
    (folder / "skus.txt").write_text("\n".join(SKUS))
    with kvexport.open_store(folder / "store") as store:
        keys = {"item": folder / "skus.txt", "user": folder / "users.npy"}
        store.export(folder / "model.npz", model="ranker", keys=keys, unknown_row={"item": 2})
    with Server(store.location) as server:
        yield server


def test_lookups_and_their_metrics(server):
    reply = rows(lookup(server, "item", ["sku-b", "1"]))
    assert (reply["vectors"], reply["found"]) == ([[2, 3], [0, 0]], [True, False])
    reply = rows(server.http.get("/v1/models/ranker/tables/item?key=new&missing=default"))
    assert (reply["vectors"], reply["found"]) == ([TAGS[2].tolist()], [False])
    assert rows(lookup(server, "user", [[60, 1, 50]], combiner="sum"))["vectors"] == [[-6, -8]]
    assert failure(lookup(server, "user", [1], missing="error")) == (404, "key_not_found")
    assert "--unknown-row" in lookup(server, "user", [1], missing="default").json()["error"]
    assert failure(lookup(server, "item", [1])) == (422, "invalid_request")
    samples = scrape(server)
    assert {key[2]: n for key, n in samples.items() if key[0] == "kvexport_keys_total"} == {"item": 3, "user": 4}
    assert {key[2]: n for key, n in samples.items() if key[0] == "kvexport_missing_keys_total"} == {
        "item": 2,
        "user": 2,
    }


def test_the_description_and_the_matrix(server):
    with kvexport.Client(server.url) as client:
        tables = client.describe("ranker").tables
        np.testing.assert_array_equal(client.tensor("ranker", "item"), TAGS)
    item = tables["item"]
    assert set(tables) == {"item", "user"}
    assert (item.keyed_by, item.key_type, item.matrix, item.has_default) == ("key map", "string", "item", True)
    assert "skus.txt" in item.ids_from


def test_the_inference_protocol(server):
    metadata = server.http.get("/v2/models/ranker").json()
    assert {given["name"]: given["datatype"] for given in metadata["inputs"]} == {"item": "BYTES", "user": "INT64"}
    item = {"name": "item", "shape": [2], "datatype": "BYTES", "data": ["sku-h", "new"]}
    body = {"inputs": [item], "parameters": {"missing": "default"}}
    outputs = server.http.post("/v2/models/ranker/infer", json=body).json()["outputs"]
    assert [output["data"] for output in outputs] == [[14, 15, 4, 5], [True, False]]


def test_by_row_asks_for_row_numbers_under_any_spelling_of_the_name(server):
    name, expected = "module._orig_mod.user", (-TAGS[1]).tolist()
    assert rows(lookup(server, name, [1], by_row=True))["vectors"] == [expected]
    assert rows(lookup(server, name, [60], by_row=False))["vectors"] == [expected]
    assert rows(server.http.get("/v1/models/ranker/tables/user?key=1&by_row=true"))["vectors"] == [expected]
    assert failure(lookup(server, "user", [1], by_row="no")) == (422, "invalid_request")
    with kvexport.Client(server.url) as client:
        assert client.lookup("ranker", "item", [1], by_row=True).vectors.tolist() == [TAGS[1].tolist()]
    given = {"name": name, "shape": [1], "datatype": "INT64", "data": [1], "parameters": {"by_row": True}}
    outputs = server.http.post("/v2/models/ranker/infer", json={"inputs": [given]}).json()["outputs"]
    assert {output["name"]: output["data"] for output in outputs} == {name: expected, f"{name}.found": [True]}
    assert "module" not in str(scrape(server))
