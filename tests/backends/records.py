"""Records with known answers, for tests of backends."""

import uuid
from contextlib import closing

import numpy as np


def new_name():
    return f"{uuid.uuid4().hex}.rows"


def make_records(count, value_bytes=64, *, key_bytes=8, seed=0):
    """Random keys in ascending order, and their values."""
    random = np.random.default_rng(seed)
    keys = np.sort(np.frombuffer(random.bytes(count * key_bytes), f"S{key_bytes}"))
    values = np.frombuffer(random.bytes(count * value_bytes), np.uint8)
    return keys.view(np.uint8).reshape(count, key_bytes), values.reshape(count, value_bytes)


def strings(rows):
    return [bytes(row) for row in rows]


def write_segment(shelf, contents, buckets=None):
    """Write {bucket: (keys, values)} as a new segment, and return its name."""
    name = new_name()
    with closing(shelf.create_segment(name, buckets or range(min(contents), max(contents) + 1))) as writer:
        for bucket, (keys, values) in contents.items():
            for start in range(0, len(keys), 8192):
                writer.write(bucket, keys[start : start + 8192], values[start : start + 8192])
        writer.seal()
    return name


def scan_all(segment, bucket, start=b""):
    batches = list(segment.scan(bucket, start))
    return [key for keys, _ in batches for key in keys], [value for _, values in batches for value in values]


class Table:
    """A written segment that can check itself against what it was given."""

    def __init__(self, shelf, buckets=1, rows=100, value_bytes=64):
        self.shelf = shelf
        self.contents = {bucket: make_records(rows, value_bytes, seed=bucket) for bucket in range(buckets)}
        self.keys = np.concatenate([keys for keys, _ in self.contents.values()])
        self.values = [value for _, values in self.contents.values() for value in strings(values)]
        self.name = write_segment(shelf, self.contents)

    def fetch(self, shelf=None):
        shelf = shelf or self.shelf
        segment = shelf.open_segment(self.name)
        return list(shelf.fetch([(segment, bucket, strings(keys)) for bucket, (keys, _) in self.contents.items()]))

    def check(self, shelf=None):
        assert self.fetch(shelf) == self.values
