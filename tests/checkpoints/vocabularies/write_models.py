"""Saves Keras models that map ids to rows, each as `.keras` and as a SavedModel, with Keras' own answers.

python write_models.py keras|tf_keras DIRECTORY
"""

import json
import sys
from importlib import import_module
from inspect import signature
from pathlib import Path

import numpy as np
import tensorflow as tf

keras = import_module(sys.argv[1])
layers, OUT, IS_3 = keras.layers, Path(sys.argv[2]), getattr(keras, "__version__", "").startswith("3")
as_array = np.array if IS_3 else list  # Keras 2 cannot save a vocabulary that is an array.

WORDS = ["us", "de", "中国", "42", "a b", "line\u2028break", "x" * 70]
NUMBERS = [7, -3, 1 << 40, 12, 5]
ASKED = {
    "string": [*WORDS, "", "[UNK]", "[PAD]", "0", *("unknown é"[: n % 9] * n for n in range(1, 30))],
    "int64": [*NUMBERS, 0, -1, -(1 << 63), (1 << 63) - 1, *range(-40, 40, 7)],
}


def embedding(name, rows=16):
    return layers.Embedding(rows, 3, name=name)


def adapted(layer, ids):
    layer.adapt(np.array(ids))
    return layer


def answer(dtype, mapper, matrix):
    """What the layers give. Only ids in a vocabulary are found, but a hashing layer finds all."""
    keys, known = ASKED[dtype], None
    if hasattr(mapper, "get_vocabulary"):
        known = list(mapper.get_vocabulary(include_special_tokens=False))
        known += [] if mapper.mask_token is None else [mapper.mask_token]
        keys = keys if mapper.num_oov_indices else [key for key in keys if key in known]
    vectors = np.array(matrix(mapper(tf.constant(keys, dtype)))).tolist()
    return {"keys": keys, "found": [known is None or key in known for key in keys], "vectors": vectors}


def save(name, model, answers, asked=(), **options):
    folder = OUT / name
    folder.mkdir(parents=True)
    model.save(folder / "model.keras")
    if IS_3:
        model.export(str(folder / "saved"))
    else:
        model.save(str(folder / "saved"), save_format="tf")
    lookups = [{"table": table, **answer(*parts)} for table, parts in answers.items()]
    (folder / "case.json").write_text(json.dumps({"lookups": lookups, "asked": list(asked), "options": options}))


def every_option():
    file = OUT / "words.txt"
    file.write_text("\n".join(WORDS[:5]), "utf-8")
    strings = [
        adapted(layers.StringLookup(name="adapted"), WORDS),
        adapted(layers.StringLookup(name="adapted_masked", mask_token="", num_oov_indices=3), WORDS),
        layers.StringLookup(name="no_oov", vocabulary=WORDS, num_oov_indices=0, mask_token="[PAD]"),
        layers.StringLookup(name="with_specials", vocabulary=["", "[UNK]", *WORDS], mask_token=""),
        layers.StringLookup(name="from_array", vocabulary=as_array(WORDS), num_oov_indices=2),
        layers.StringLookup(name="from_file", vocabulary=str(file)),
        layers.Hashing(13, name="hashed"),
        layers.Hashing(13, name="hashed_masked", mask_value="", salt=[133, 137]),
        layers.Hashing(1, name="one_bin", mask_value=""),
    ]
    integers = [
        adapted(layers.IntegerLookup(name="numbers"), NUMBERS),
        layers.IntegerLookup(name="numbers_masked", vocabulary=NUMBERS, mask_token=0, num_oov_indices=3),
        layers.IntegerLookup(name="numbers_array", vocabulary=as_array(NUMBERS), num_oov_indices=4),
        layers.IntegerLookup(name="one_number", vocabulary=[7]),
        layers.Hashing(16, name="hashed_numbers", mask_value=-1),
        layers.Hashing(16, name="salted_numbers", salt=7),
    ]
    if "salt" in signature(layers.IntegerLookup).parameters:
        hashed = {"num_oov_indices": 5, "oov_method": "farmhash"}
        strings.append(layers.StringLookup(name="salted_oov", vocabulary=WORDS, salt=[1, 2], num_oov_indices=5))
        integers.append(layers.IntegerLookup(name="farmhash_oov", vocabulary=NUMBERS, mask_token=0, **hashed))
        integers.append(layers.IntegerLookup(name="siphash_oov", vocabulary=NUMBERS, salt=9, **hashed))
    inputs, outputs, answers = [], [], {}
    for dtype, mappers in (("string", strings), ("int64", integers)):
        inputs.append(keras.Input((1,), dtype=dtype))
        for mapper in mappers:
            matrix = embedding(f"{mapper.name}_rows")
            outputs.append(matrix(mapper(inputs[-1])))
            answers[mapper.name] = (dtype, mapper, matrix)
    save("every_option", keras.Model(inputs, outputs), answers)


def sequential():
    user, rows = adapted(layers.StringLookup(name="user"), WORDS), embedding("rows")
    model = keras.Sequential([keras.Input((1,), dtype="string"), user, layers.Flatten(), rows, layers.Dense(2)])
    save("sequential", model, {"user": ("string", user, rows)})


def nested():
    """Towers, a preprocessing model apart from its embeddings, and layers that are used twice."""
    user, user_rows = adapted(layers.StringLookup(name="user"), WORDS), embedding("user_rows")
    tower = keras.Sequential([user, user_rows], name="tower")
    item, bucket = adapted(layers.IntegerLookup(name="item"), NUMBERS), layers.Hashing(9, name="bucket")
    raw = [keras.Input((1,), dtype="int64"), keras.Input((1,), dtype="string")]
    prepare = keras.Model(raw, {"z": item(raw[0]), "a": bucket(raw[1])}, name="prepare")
    wide, deep, bucket_rows = embedding("wide"), embedding("deep"), embedding("bucket_rows")
    rows = {name: keras.Input((1,), dtype="int64", name=name) for name in "za"}
    embed = keras.Model(rows, [wide(rows["z"]), bucket_rows(rows["a"])], name="embed")
    text, seen, number = (keras.Input((1,), dtype=dtype) for dtype in ("string", "string", "int64"))
    prepared = prepare([number, text])
    outputs = [tower(text), tower(seen), *embed(prepared), deep(layers.Reshape((1, 1))(prepared["z"]))]
    answers = {
        "user": ("string", user, user_rows),
        "item/wide": ("int64", item, wide),
        "item/deep": ("int64", item, deep),
        "bucket": ("string", bucket, bucket_rows),
    }
    save("nested", keras.Model([text, seen, number], outputs), answers)


def shared():
    """Two towers that share their layers, a third with layers of its own, and a model with no declared input."""
    word, rows = adapted(layers.StringLookup(name="word"), WORDS), embedding("rows")
    other, other_rows = adapted(layers.StringLookup(name="other"), WORDS[2:]), embedding("other_rows")
    bucket, bucket_rows = layers.Hashing(9, name="bucket"), embedding("bucket_rows")

    def tower(*pairs):
        text = keras.Input((1,), dtype="string")
        return keras.Model(text, layers.Concatenate()([matrix(mapper(text)) for mapper, matrix in pairs * 2]))

    text, number = keras.Input((1,), dtype="string"), keras.Input((1,), dtype="int64")
    outputs = [tower((word, rows))(text), tower((word, rows), (other, other_rows))(text)]
    outputs.append(keras.Sequential([bucket, bucket_rows])(number))
    answers = {
        "word": ("string", word, rows),
        "other": ("string", other, other_rows),
        "bucket": ("int64", bucket, bucket_rows),
    }
    save("shared", keras.Model([text, number], outputs), answers)


class Pooled(layers.Layer):
    def __init__(self, **options):
        super().__init__(**options)
        self.embedding = embedding("inner")

    def call(self, rows):
        return self.embedding(rows * 2)


def not_followed():
    text, number = keras.Input((1,), dtype="string"), keras.Input((1,), dtype="int64")
    good, good_rows = layers.StringLookup(name="good", vocabulary=WORDS), embedding("good_rows")
    rows = [
        layers.TextVectorization(name="sentence", vocabulary=["a", "b"], output_sequence_length=2)(text),
        layers.HashedCrossing(8, name="crossed")((text, number)),
        layers.StringLookup(name="shifted", vocabulary=WORDS)(text) + 1,
        layers.IntegerLookup(name="second", vocabulary=[1, 2])(layers.Hashing(4, name="first")(text)),
    ]
    outputs = [embedding(f"rows_{number}")(ids) for number, ids in enumerate(rows)]
    outputs.append(Pooled()(layers.Hashing(4, name="into_custom")(text)))
    model = keras.Model([text, number], [good_rows(good(text)), *outputs])
    asked = ["sentence", "crossed", "shifted", "first", "into_custom"]
    save("not_followed", model, {"good": ("string", good, good_rows)}, asked, by_row=["*rows_[012]*", "*pooled*"])


keras.utils.set_random_seed(0)
OUT.mkdir(parents=True, exist_ok=True)
for write in (sequential, nested, shared, not_followed, every_option):
    write()
