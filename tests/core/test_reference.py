"""The core against the reader that follows the manual, on random tables under random deltas and commits."""

import msgspec
import numpy as np
import pytest
from numpy.testing import assert_array_equal
from xxhash import xxh3_128_digest

from kvexport.tables.slabs import writer as slabs
from kvexport.writer import shares
from tests.support.reference import MASK, integer_code, read_record

ROWS = 150
KINDS = ["integers", "strings", "matrix", "mapped"]


def write_history(store, random, kind, keys):
    width = int(random.integers(1, 40))

    def change(target, **step):
        chosen = random.choice(keys[:ROWS] if kind in ("matrix", "mapped") else keys, 12, replace=False)
        if kind in ("integers", "strings"):
            target.delete_rows("t", chosen[:4], **step)
        target.add_rows("t", chosen[4:], random.standard_normal((8, width), np.float32), **step)

    with store.writer("m", dtype=str(random.choice(["keep", "float16", "bfloat16", "int8", "int4"]))) as writer:
        rows = random.standard_normal((ROWS, width), np.float32)
        writer.add_rows("t", keys[:ROWS], rows) if kind in ("integers", "strings") else writer.add(
            "t", rows, table=True
        )
        if kind == "mapped":
            writer.add_keys("t", keys[:ROWS])
    for _ in range(random.integers(4)):
        with store.writer("m", base="live") as writer:
            change(writer)
    with store.stream("m", interval=600) as stream:
        for step in range(random.choice([0, 3, 18])):
            change(stream, step=step)
            stream.flush()


def stored_value(shelf, manifest, key, size):
    def read(name, code, size):
        return read_record(shelf, manifest["entries"][name], code, size, manifest["log"])

    code = xxh3_128_digest(key) if isinstance(key, bytes) else integer_code(key)
    if manifest["entries"]["t"]["form"]["key_type"]:
        return read("t", code, size)
    if key_map := manifest["key_maps"].get("t"):
        key = int.from_bytes(read(key_map["vocabulary"], code, 8) or b"\xff" * 8, "little")
    return read("t", (key * (MASK // ROWS)).to_bytes(8, "big"), size) if key < ROWS else None


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("seed", range(2))
def test_every_key_gives_what_the_reference_reads(store, monkeypatch, kind, seed):
    monkeypatch.setattr(slabs, "SLAB_BYTES", 1500)
    monkeypatch.setattr(shares, "SHARE_BYTES", 4000)
    random = np.random.default_rng([seed, KINDS.index(kind), len(store.location.partition(":")[0])])
    keys = np.arange(ROWS + 50) if kind == "matrix" else random.integers(-(2**63), 2**63, ROWS + 50)
    keys = np.array([b"%d" % key for key in keys], object) if kind == "strings" else keys
    write_history(store, random, kind, keys)

    model, snapshot = store._model("m"), store.snapshot("m")
    manifest = model.manifest(model.catalog().find("live"))
    form, plain = manifest.entries["t"].form, msgspec.to_builtins(manifest, builtin_types=[bytes])
    values = [stored_value(model.shelf, plain, key, form.value_bytes) for key in keys.tolist()]
    joined = b"".join(value or bytes(form.value_bytes) for value in values)
    expected = form.decode(np.frombuffer(joined, np.uint8).reshape(len(keys), -1))
    for places in (
        np.arange(len(keys)),
        random.integers(len(keys), size=700),
        *random.integers(len(keys), size=(20, 1)),
    ):
        vectors, found = snapshot.lookup("t", keys[places])
        assert found.tolist() == [values[place] is not None for place in places]
        assert_array_equal(vectors, expected[places], strict=True)
