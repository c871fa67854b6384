"""A small model whose versions fill in every optional field of the results."""

import numpy as np

ROWS = np.arange(12, dtype=np.float32).reshape(3, 4)
SEARCH = {"table": "user", "top": 1, "dot": "user", "exclude": [7]}


def checkpoint(directory):
    path = directory / "run.npz"
    np.savez(path, user_embedding=ROWS / 7, kernel=ROWS.T)
    return str(path)


def fill(store, model):
    with store.writer(model, source="run7", step=7, label="first", dtype={"user": "float16"}) as writer:
        writer.add_rows("user", [7, 8, 9], ROWS / 7)
        writer.add("kernel", ROWS.T)
    with store.writer(model, base="live", step=8) as delta:
        delta.add_rows("user", [7], -ROWS[:1])
    return writer
