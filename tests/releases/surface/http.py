"""A real server's routes, replies and metrics, and what the Python client makes of them."""

import json

import msgpack
from prometheus_client.parser import text_string_to_metric_families

import kvexport
from tests.releases.surface import sample
from tests.releases.surface.facts import REQUIRES, shape_of
from tests.support.server import Server

JSON, MSGPACK = "application/json", "application/msgpack"
BAGS = {"keys": [[7, 8]], "combiner": "mean", "weights": [[1, 2]], "missing": "zeros", "dtype": "float32"}
INFER = {"id": "a", "inputs": [{"name": "user", "shape": [1], "datatype": "INT64", "data": [7]}]}
GETS = (
    *("/", "/docs", "/healthz", "/readyz", "/metrics", "/nowhere", "/v1/models", "/v1/models/m", "/v1/models/none"),
    *("/v1/models/m?version=9", "/v1/models/m/lookup", "/v1/models/m/tables/none?key=7", "/v1/models/m/tensors/none"),
    "/v1/models/m/tables/user?key=7&version=first&missing=zeros&dtype=float16",
    "/v1/models/m/tables/user?key=1&missing=error",
    "/v1/models/m/tensors/kernel?slice=0:2,:",
    "/v1/models/m/tensors/kernel?format=msgpack",
    "/v1/models/m/tensors/kernel?format=npy",
    *("/v2", "/v2/health/live", "/v2/health/ready", "/v2/models/m", "/v2/models/m/ready", "/v2/models/m/config"),
)
LOOKUPS = {
    "keys": {"version": "live", "missing": "zeros", "dtype": "float32", "tables": {"user": {"keys": [7, 1]}}},
    "bags": {"tables": {"user": BAGS}},
    "a search": {"tables": {"user": {"keys": [7]}, "best": sample.SEARCH}},
    "an unknown field": {"tables": {"user": {"keys": [7]}}, "unknown": 1},
    "too many keys": {"tables": {"user": {"keys": [7] * 11}}},
    "too deep a list": {"tables": {"user": {"keys": json.loads("[" * 20 + "]" * 20)}}},
    "too large a body": {"tables": {"x" * 20_000: {"keys": [7]}}},
}


def collect(directory):
    url = f"lmdb://{directory}/http"
    with kvexport.open_store(url) as store:
        sample.fill(store, "m")
    with Server(url, "--cache-mb", 1, "--max-keys", 10, "--max-body-mb", 0.01, "--api-keys", "k") as server:
        yield "GET /v1/models without a key", _reply(server.http.get("/v1/models"))
        server.http.headers["Authorization"] = "Bearer k"
        yield from _routes(server.http.get("/openapi.json").json())
        yield from _replies(server.http)
        with kvexport.Client(server.url, api_key="k") as client:
            yield from ((call, list(shape_of(result))) for call, result in _client_results(client))
        yield from _metrics(server.http.get("/metrics").text)


def _routes(document):
    for path, operations in document["paths"].items():
        for method, operation in operations.items():
            parameters = operation.get("parameters", [])
            facts = [f"takes {parameter['name']} in the {parameter['in']}" for parameter in parameters]
            facts += [REQUIRES + parameter["name"] for parameter in parameters if parameter.get("required")]
            yield f"route {method.upper()} {path}", facts


def _replies(http):
    for path in GETS:
        yield f"GET {path}", _reply(http.get(path))
    lookup = "/v1/models/m/lookup"
    for name, body in LOOKUPS.items():
        yield f"POST {lookup} with {name}", _reply(http.post(lookup, json=body))
    packed, headers = msgpack.packb(LOOKUPS["keys"]), {"Content-Type": MSGPACK, "Accept": MSGPACK}
    yield f"POST {lookup} with msgpack", _reply(http.post(lookup, content=packed, headers=headers))
    yield f"POST {lookup} with broken JSON", _reply(http.post(lookup, content="{"))
    yield "POST /v2/models/m/infer", _reply(http.post("/v2/models/m/infer", json=INFER))
    yield "POST /v2/repository/index", _reply(http.post("/v2/repository/index"))


def _reply(response):
    media_type = response.headers.get("Content-Type", "nothing").partition(";")[0]
    facts = [f"answers {response.status_code} with {media_type}"]
    facts += [f"sends the header {name}" for name in response.headers if name.startswith("kvexport-")]
    if decode := {JSON: json.loads, MSGPACK: msgpack.unpackb}.get(media_type):
        body = decode(response.content)
        facts += shape_of(body)
        if response.is_error:
            facts.append(f"gives the code {body.get('code')}")
    return facts


def _client_results(client):
    yield "Client.lookup()", client.lookup("m", "user", [7, 1])
    yield "Client.lookup_many()", client.lookup_many("m", {"user": BAGS, "kernel": [0]})
    yield "Client.tensor()", client.tensor("m", "kernel")
    yield "Client.models()", client.models()
    yield "Client.describe()", client.describe("m")


def _metrics(text):
    for family in text_string_to_metric_families(text):
        facts = [f"is a {family.type}"]
        for series in family.samples:
            facts += [f"has the series {series.name}", *(f"has the label {label}" for label in series.labels)]
            facts += [f"counts the route {route}" for label, route in series.labels.items() if label == "route"]
        yield f"metric {family.name}", facts
