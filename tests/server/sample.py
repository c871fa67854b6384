"""The model that the server's tests ask about, and ways to ask."""

import ml_dtypes
import numpy as np
from prometheus_client.parser import text_string_to_metric_families

import kvexport

LOOKUP = "/v1/models/ranker/lookup"
MSGPACK = "application/msgpack"

USER_KEYS = [7, 0, -1, 2**53 + 1, 2**63 - 1, -(2**63)]
USERS = np.arange(24, dtype=np.float32).reshape(6, 4) / 2 + 1
TAGS = np.arange(16, dtype=np.float32).reshape(8, 2)
WORD_KEYS = [b"", "naïve/日本".encode(), b"x" * 2000, b"\xff\x00", b"7"]
WORDS = np.arange(10, dtype=np.float32).reshape(5, 2) + 1
KERNEL = np.arange(60, dtype=np.float32).reshape(12, 5)
TEXTS = np.array([[b"a", "é".encode()], [b"", b"\xff"]], object)

NUMBERS = np.array([[0, 1], [2, 3]])
TYPED = {
    "bfloat16": (NUMBERS / 3).astype(ml_dtypes.bfloat16),
    "float8_e4m3fn": (NUMBERS / 3).astype(ml_dtypes.float8_e4m3fn),
    "float8_e5m2": (NUMBERS / 3).astype(ml_dtypes.float8_e5m2),
    "float16": (NUMBERS / 3).astype(np.float16),
    "float64": NUMBERS / 3,
    "int8": NUMBERS.astype(np.int8) - 2,
    "int64": NUMBERS + 2**62,
    "uint64": NUMBERS.astype(np.uint64) + np.uint64(2**63),
    "bool": NUMBERS > 1,
    "complex64": (NUMBERS + 0.5j).astype(np.complex64),
}

# Every kind of finite float32, with the one whose shortest decimal is misread through a double.
_bits = np.random.default_rng(0).integers(0, 2**32, (1500, 64), np.uint32)
_bits[0, :4] = [0x15AE43FD, 0x95AE43FD, 0x80000000, 1]
FLOATS = np.where(np.isfinite(_bits.view(np.float32)), _bits, 0).view(np.float32)


def write_sample(url):
    """Version 1 is live, and version 2 is `canary`, with the users doubled."""
    with kvexport.open_store(url) as store:
        with store.writer("ranker", allow_nan=True, default_vector="user=9") as writer:
            writer.add_rows("user", USER_KEYS, USERS)
            writer.add_rows("wide/ids", np.array([2**64 - 1], np.uint64), USERS[:1])
            writer.add_rows("words", WORD_KEYS, WORDS)
            writer.add_rows("odd", [1], np.array([[np.nan, np.inf, -np.inf, 1]], np.float32))
            writer.add("tags", TAGS, table=True)
            writer.add("floats", FLOATS, table=True)
            writer.add("dense/kernel", KERNEL, table=False)
            writer.add("step", np.int64(5))
            writer.add("empty", np.zeros((0, 3), np.float32), table=False)
            writer.add("texts", TEXTS)
            for name, values in TYPED.items():
                writer.add(name, values)
        with store.writer("ranker", base="live", stage=True, label="canary", allow_nan=True) as writer:
            writer.add_rows("user", USER_KEYS, USERS * 2)


def lookup(server, table, keys, **options):
    return server.http.post(LOOKUP, json={"tables": {table: {"keys": keys, **options}}})


def rows(response):
    assert response.status_code == 200, response.text
    (table,) = response.json()["tables"].values()
    return table


def failure(response):
    assert set(response.json()) == {"error", "code"}, response.text
    return response.status_code, response.json()["code"]


def scrape(server):
    """Each sample's value, under its name and then its label values in the order of the labels' names."""
    families = text_string_to_metric_families(server.http.get("/metrics").text)
    return {(s.name, *(s.labels[name] for name in sorted(s.labels))): s.value for f in families for s in f.samples}
