"""Exports straight from `model.fit`: a new version goes live after each epoch.

KVEXPORT_STORE=redis://127.0.0.1 python examples/keras_callback.py
"""

import keras
import numpy as np

import kvexport

USERS, ITEMS, DIM = 500, 200, 8


class Export(keras.callbacks.Callback):
    """Embedding layers become tables under the layer's name. The options are those of `store.writer`."""

    def __init__(self, store, name, **options):
        super().__init__()
        self.store, self.name, self.options = store, name, options

    def on_epoch_end(self, epoch, logs=None):
        tables = {
            layer.embeddings.path: layer.name
            for layer in self.model.layers
            if isinstance(layer, keras.layers.Embedding)
        }
        with self.store.writer(self.name, step=int(self.model.optimizer.iterations.numpy()), **self.options) as writer:
            for weight in self.model.weights:
                writer.add(tables.get(weight.path, weight.path), weight.numpy(), table=weight.path in tables)
        print(f"Epoch {epoch + 1}: version {writer.report.version}; live: {writer.report.live}")


def train(store):
    user, item = keras.Input((), dtype="int64"), keras.Input((), dtype="int64")
    user_rows = keras.layers.Embedding(USERS, DIM, name="user")(user)
    item_rows = keras.layers.Embedding(ITEMS, DIM, name="item")(item)
    model = keras.Model([user, item], keras.layers.Dense(1, "sigmoid", name="head")(user_rows * item_rows))
    model.compile(keras.optimizers.Adam(0.05), "binary_crossentropy")

    random = np.random.default_rng(0)
    users, items = random.integers(USERS, size=12_800), random.integers(ITEMS, size=12_800)
    clicked = (users % 4 == items % 4).astype("float32")
    model.fit([users, items], clicked, batch_size=256, epochs=3, verbose=0, callbacks=[Export(store, "ranker", keep=2)])
    return model


if __name__ == "__main__":
    with kvexport.open_store() as store:
        train(store)
