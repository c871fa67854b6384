"""Damaging a checkpoint's files at seeded places."""

import os
import re

ROUNDS = int(os.environ.get("KVEXPORT_DAMAGE_ROUNDS", 24))
TENSOR_BUNDLE = re.compile(r".*\.(index|data-\d+-of-\d+)")


def has_checksums(path):
    return bool(TENSOR_BUNDLE.fullmatch(path.name)) or path.read_bytes().startswith(b"PK\3\4")


def damaged(data, choose):
    """Half of the damage is near either end, where the formats describe themselves."""
    edge = choose.randrange(min(len(data), 400))
    at = choose.choice([edge, len(data) - 1 - edge, *choose.choices(range(len(data)), k=2)])
    kind = choose.choice(["cut", "bit", "byte", "huge", "zeros"])
    if kind == "cut":
        return f"cut at {at}", data[:at]
    patch = {
        "bit": bytes([data[at] ^ 1 << choose.randrange(8)]),
        "byte": choose.randbytes(1),
        "huge": b"\xff\xff\xff\x7f",
        "zeros": bytes(8),
    }[kind][: len(data) - at]
    return f"{patch.hex()} at {at}", data[:at] + patch + data[at + len(patch) :]
