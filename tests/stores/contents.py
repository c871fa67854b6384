"""What the kept stores hold. `python -m tests.stores.contents` writes them for the current format.

The stores of a released format are never written again: every later release must open them as they are.
Write them with Redis 7.0 on the PATH, since an older Redis cannot load a newer one's dump.
"""

import shutil
import tarfile
import tempfile
from pathlib import Path

import fsspec
import ml_dtypes
import numpy as np

import kvexport
from kvexport.format.envelope import FORMAT
from tests.checkpoints.by_id import CASES
from tests.support.redis import RedisServer

KEYS = [0, -1, 2**53 + 1, 2**63 - 1, -(2**63), *range(1, 16)]
WORDS = ["", "né", "x" * 600]
ROWS = np.arange(80, dtype=np.float32).reshape(20, 4)
WHOLE_STEPS = np.float32([[127, -3, 0, 64]])  # Exact in int8.
TENSORS = {
    "emb": ROWS.astype(ml_dtypes.bfloat16),
    "dense/kernel": ROWS.T,
    "long": (np.arange(70_001) % 251).astype(np.uint8),
    "step": np.array(7),
    "vocabulary": np.array([b"a", b"\xff"], object),
}
# From format 2 on there are these models too, for their key maps, fallbacks and quantised rows.
BY_ID = {
    "torchrec_mch_sharded": ("model", {"include": "*.weight"}),
    "torchrec_mpzch": ("model", {"include": "*.weight"}),
    "torchrec_quantised": ("model", {"quantised": {"t_user": "int8:16", "t_item": "int4:32"}}),
    "keras-3-every-option": ("model.keras", {}),
}
STREAMED = "streamed"  # So is this one, whose last three versions a stream made.
LEARNING = "learning"  # Format 2 has it in a store of its own, which release 0.2.0 wrote with `learn`.
USERS = ["ann", "bob", "cy", "di"]


def export_users(store, ids, step):
    """The last of its six rows has no id."""
    with store.writer(LEARNING, run="run7", step=step) as writer:
        writer.add("user", ROWS[:6] + step, table=True)
        writer.add_keys("user", ids, range(len(ids)))


def learn(store):
    export_users(store, USERS, 0)
    with store.stream(LEARNING, "run7", interval=3600) as stream:
        stream.add_rows("user", ["ann"], -ROWS[1:2], step=1)
        stream.flush()
        stream.delete_rows("user", ["bob"], step=2)
        stream.add_keys("user", ["eve"], [1])
        stream.add_rows("user", [1, 2], -ROWS[2:4], by_row=True)
    store.erase(LEARNING, "user", ["di"])


def fill(url):
    with kvexport.open_store(url) as store:
        options = {"dtype": {"small": "int8", "half": "float16"}, "default_vector": {"user": 0.5}}
        with store.writer("Ranker", source="run7", step=7, label="first", **options) as writer:
            writer.add_rows("user", KEYS, ROWS)
            writer.add_rows("words", WORDS, ROWS[:3])
            writer.add_rows("small", [2**64 - 1], WHOLE_STEPS)
            writer.add_rows("half", KEYS, ROWS)
            for name, values in TENSORS.items():
                writer.add(name, values)
        with store.writer("Ranker", base="live") as writer:
            writer.add_rows("user", [0, 99], -ROWS[:2])
            writer.delete_rows("user", [-1])
        with store.writer(STREAMED) as writer:
            writer.add_rows("user", KEYS, ROWS)
            writer.add_rows("words", WORDS[:1], -ROWS[:1])
            writer.add("long", TENSORS["long"][::-1])
        with store.stream(STREAMED, "run7", interval=3600) as stream:
            stream.add_rows("user", [0, 99], -ROWS[:2], step=1)
            stream.add_rows("words", WORDS, ROWS[:3])
            stream.flush()
            stream.delete_rows("user", [-1], step=2)
            stream.flush()
            with stream.together({"updates": 3}):
                stream.add("long", TENSORS["long"], step=3)
        learn(store)
        with store.stream(LEARNING, "run7") as stream:
            stream.add_rows("user", ["flo"], -ROWS[4:5], step=3)
        for name, (source, options) in BY_ID.items():
            # The history records the source, which should not be a path of whoever runs this.
            fsspec.filesystem("memory").put(str(CASES / name), f"/{url[:4]}/{name}", recursive=True)
            store.export(f"memory://{url[:4]}/{name}/{source}", name, **options)


def main():
    target = Path(__file__).parent / f"format-{FORMAT}"
    target.mkdir()
    for scheme in ("lmdb", "rocksdb"):
        with tempfile.TemporaryDirectory() as directory, tarfile.open(target / f"{scheme}.tar.gz", "w:gz") as archive:
            fill(f"{scheme}://{directory}")
            archive.add(directory, ".")
    with RedisServer() as server:
        fill(server.url)
        server.client().save()
        shutil.copy(server.directory / "dump.rdb", target)


if __name__ == "__main__":
    main()
