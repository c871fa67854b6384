"""Trains a ranker of 26 features, scores by raw id in a process that holds no table, streams updates, and rolls back.

python examples/keras_ranker.py
"""

from concurrent.futures import ProcessPoolExecutor
from functools import cache, lru_cache
from multiprocessing import get_context
from pathlib import Path
from tempfile import TemporaryDirectory

import keras
import numpy as np

import kvexport

FEATURES = [f"f{number}" for number in range(26)]
ROWS, DIM = 1000, 8


def raw_id(row):
    """Stands for your own vocabulary. Row 0 is kept for the ids that it lacks."""
    return 10**15 + 7919 * row


def build_top():
    """All of the ranker but its tables. Its inputs are vectors."""
    vectors = {name: keras.Input((DIM,), name=name) for name in FEATURES}
    hidden = keras.layers.Dense(64, "relu", name="hidden")(keras.layers.Concatenate()(list(vectors.values())))
    return keras.Model(vectors, keras.layers.Dense(1, name="score")(hidden), name="top")


def build_ranker():
    ids, vectors = {name: keras.Input((), dtype="int64", name=name) for name in FEATURES}, {}
    for name in FEATURES:
        rows = keras.layers.IntegerLookup(vocabulary=raw_id(np.arange(1, ROWS)), name=f"{name}_id")(ids[name])
        vectors[name] = keras.layers.Embedding(ROWS, DIM, name=f"{name}_table")(rows)
    return keras.Model(ids, build_top()(vectors))


def dense_weights(top):
    """An export names each after its layer and its place there."""
    return {f"{layer.name}/{place}": weight for layer in top.layers for place, weight in enumerate(layer.weights)}


def train(model, random):
    """One step, on made-up clicks."""
    batch = {name: raw_id(random.integers(ROWS, size=128)) for name in FEATURES}
    model.train_on_batch(batch, (batch["f0"] % 2).astype("float32"))


def export(model, store, step):
    with TemporaryDirectory() as directory:
        model.save(Path(directory, "ranker.keras"))
        store.export(Path(directory, "ranker.keras"), "ranker", run="run7", step=step)


def tables_of(model):
    return {f"{name}_table": model.get_layer(f"{name}_table").embeddings.numpy() for name in FEATURES}


def publish(model, sent, stream, step):
    """`sent` holds the tables as the store has them."""
    tables = tables_of(model)
    with stream.together():
        for name, table in tables.items():
            rows = np.flatnonzero((table != sent[name]).any(1))
            stream.add_rows(name, rows, table[rows], step=step, by_row=True)
        for name, weight in dense_weights(model.get_layer("top")).items():
            stream.add(name, weight.numpy(), step=step)
    sent.update(tables)


@cache
def opened_store():
    return kvexport.open_store()


@lru_cache(maxsize=2)
def top_of(snapshot):
    top = build_top()
    for name, weight in dense_weights(top).items():
        weight.assign(snapshot.tensor(name))
    return top


def score(candidates):
    """This runs in the scoring process."""
    snapshot = opened_store().snapshot("ranker")
    entries = {name: {"table": f"{name}_id", "keys": ids} for name, ids in candidates.items()}
    vectors = {name: rows.vectors for name, rows in snapshot.lookup_many(entries, missing="default").items()}
    return snapshot.version, keras.ops.convert_to_numpy(top_of(snapshot)(vectors))


def main():
    keras.utils.set_random_seed(0)
    model, random = build_ranker(), np.random.default_rng(0)
    model.compile(keras.optimizers.Adam(0.01), keras.losses.BinaryCrossentropy(from_logits=True))
    candidates = {name: raw_id(random.integers(ROWS, size=200)) for name in FEATURES}

    with kvexport.open_store() as store, ProcessPoolExecutor(1, get_context("spawn")) as scorer:

        def compare(when, expected):
            version, scores = scorer.submit(score, candidates).result()
            gap = np.abs(scores - keras.ops.convert_to_numpy(expected)).max()
            print(f"{when}: version {version} scores {scores[0, 0]:.4f} first, and is within {gap:.6f} of the trainer")

        for _ in range(20):
            train(model, random)
        export(model, store, step=20)
        compare("Exported", model(candidates))

        scores_at, sent = {}, tables_of(model)
        with store.stream("ranker", run="run7") as stream:
            for step in range(21, 41):
                train(model, random)
                publish(model, sent, stream, step)
                if step % 10 == 0:
                    stream.flush()
                    scores_at[step] = model(candidates)
                    compare(f"Streamed to step {step}", scores_at[step])

        store.rollback("ranker", to_step=30)
        compare("Rolled back to step 30", scores_at[30])


if __name__ == "__main__":
    main()
