"""Seeded tables in every layout of text that scripts write. Each is read exactly or refused, never misread.

KVEXPORT_LAYOUTS=5000 searches for longer.
"""

import os
import random
from typing import NamedTuple

import numpy as np

from kvexport.checkpoints.checkpoint import Table
from kvexport.errors import CheckpointError
from tests.checkpoints.loading import opened
from tests.checkpoints.vectors.tables import saved

LAYOUTS = int(os.environ.get("KVEXPORT_LAYOUTS", 200))
WORDS = ["pear", "plum", "fig", "kiwi", "lime", "date", "tea", "rye", "salt", "oat", "yam", "jam", "id", "word", "nan"]
KEYS = {
    "none": None,
    "integers": lambda choose, row: str(choose.randrange(10**6)),
    "small integers": lambda choose, row: str(choose.randrange(40)),
    "row numbers": lambda choose, row: str(row),
    "padded": lambda choose, row: f"{choose.randrange(999):05}",
    "words": lambda choose, row: choose.choice(WORDS[: 12 + 3 * bool(row)]),
    "two words": lambda choose, row: " ".join(choose.sample(WORDS[:12], 2)),
    "some two words": lambda choose, row: " ".join(choose.sample(WORDS[:12], 1 + row % 2)),
    "word and number": lambda choose, row: f"{choose.choice(WORDS[:12])} {choose.randrange(99)}",
    "codes": lambda choose, row: f"{choose.randrange(100, 999)}.{choose.randrange(1, 10)}",
    "prefixed": lambda choose, row: f"user:{choose.randrange(999)}",
    "skus": lambda choose, row: f"SKU-{choose.randrange(999)}",
    "urls": lambda choose, row: f"http://example.org/{choose.choice(WORDS)}",
    "versions": lambda choose, row: f"v{choose.randrange(9)}.{choose.randrange(9)}",
}
VALUES = {
    "float32": lambda choose: str(np.float32(choose.gauss(0, 1))),
    "rounded": lambda choose: str(round(choose.gauss(0, 1), 2)),
    "fixed": lambda choose: f"{choose.gauss(0, 1):.6f}",
    "exponents": lambda choose: f"{choose.gauss(0, 1):.8e}",
    "sparse": lambda choose: f"{max(0, choose.gauss(0, 1)):g}",
    "int8": lambda choose: str(choose.randrange(-128, 128)),
}
EXTRAS = {
    "count": lambda choose: str(choose.randrange(2, 5000)),
    "label": lambda choose: str(choose.randrange(1, 4)),
    "genre": lambda choose: choose.choice(["drama", "comedy"]),
}


class Written(NamedTuple):
    text: str
    keys: list[str] | None
    vectors: list[list[str]]


def written(seed):
    choose = random.Random(seed)
    rows, dim = choose.choice([3, 4, 6, 11]), choose.choice([2, 3, 4, 8])
    key_kind, value_kind = choose.choice(list(KEYS)), choose.choice(list(VALUES))
    delimiter = choose.choice([",", ",", ", ", "\t", " ", " ", ";", "|", "\x01", ":", " -> "])
    between = choose.choice([None, None, " ", ",", ", ", "\x02" if delimiter == "\x01" else ";"])
    wrap = choose.choice(["{}", "[{}]", '"{}"', '"[{}]"'])
    between = None if between and between.strip() == delimiter.strip() and wrap == "{}" else between
    is_mark = delimiter in (":", " -> ")
    has_header = not is_mark and choose.random() < 0.5
    extra = choose.choice([None, None, *EXTRAS]) if not is_mark else None
    # Without a header, nothing in the text could tell these from another table.
    if not has_header and value_kind == "int8":
        extra, key_kind = None, "words" if key_kind in ("word and number", "none") else key_kind
    if not has_header and delimiter == " " and extra == "genre":
        extra = None
    if key_kind == "none" or (value_kind == "sparse" and not has_header and rows < 6):
        extra = None

    keys = []
    while KEYS[key_kind] and len(keys) < rows:
        keys += {KEYS[key_kind](choose, len(keys))} - set(keys)
    vectors = [[VALUES[value_kind](choose) for _ in range(dim)] for _ in range(rows)]
    comma = delimiter in ";\t" and not between and choose.random() < 0.2
    quote, at = choose.choice(["{}", "{}", "{}", '"{}"']), choose.choice([1, dim + 1])

    def line(key, values, other):
        cells = [quote.format(key)] * bool(keys) + values
        return delimiter.join(cells[:at] + [other] * bool(extra) + cells[at:])

    def cells(vector):
        return [wrap.format(between.join(vector))] if between else [v.replace(".", ",") if comma else v for v in vector]

    lines = [line(keys[n] if keys else "", cells(vectors[n]), extra and EXTRAS[extra](choose)) for n in range(rows)]
    if has_header:
        name = choose.choice(["v{}", "dim_{}", "{}"])
        names = ["embedding"] if between else [name.format(n) for n in range(dim)]
        lines.insert(0, line(choose.choice(["id", "item_id", "word", "code", "film"]), names, extra))
    elif not extra and choose.random() < 0.3:
        lines.insert(0, f"{rows} {dim}")
    if choose.random() < 0.2:
        lines[:0] = choose.choice([["Item vectors"], ["Vectors of the March run", ""], ["# exported by train.py"]])
    end = choose.choice(["\n", "\n", "\r\n", " \n"])
    return Written(end.join(lines) + end, keys or None, vectors)


def read(path):
    [entry] = opened(path).entries
    blocks = [block for stream in entry.streams for block in stream.read()]
    keys = [key for block in blocks for key in block[0].tolist()] if isinstance(entry, Table) else None
    texts = keys and [key.decode() if isinstance(key, bytes) else str(key) for key in keys]
    return texts, np.concatenate([block[1] for block in blocks]).tolist()


def test_no_layout_is_misread_and_most_are_read(tmp_path):
    misread, refused = [], 0
    for text, keys, vectors in map(written, range(LAYOUTS)):
        try:
            found = read(saved(tmp_path, text))
        except CheckpointError as error:
            assert isinstance(error.__cause__, CheckpointError | None), text
            refused += 1
            continue
        if found[0] and len(set(found[0])) < len(found[0]):  # The writer refuses a key with two rows.
            refused += 1
        elif found != (keys, np.array(vectors, np.float64).astype(np.float32).tolist()):
            misread.append(text)
    assert misread == []
    assert refused < LAYOUTS / 4
