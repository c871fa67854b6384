"""tf.lookup's MutableHashTable and DenseHashTable, and any other table saved as `-keys` beside `-values`."""

import re
from collections import defaultdict
from collections.abc import Collection
from itertools import islice

import numpy as np

from kvexport.checkpoints.arrays import SavedArray, as_keys, table_stream
from kvexport.checkpoints.checkpoint import KeyedRows, Stream, Table
from kvexport.checkpoints.tensorflow.contents import Contents, Pair, common_layout
from kvexport.checkpoints.tensorflow.names import ATTRIBUTES, split_part
from kvexport.dtypes import STRING, Array
from kvexport.errors import CheckpointError
from kvexport.findings import note
from kvexport.rules import parse_rules, rule_for

Key = int | bytes

SEARCH_BYTES = 32 << 20  # Of keys held at once while looking for repeats.


def tables(contents: Contents, tf2_state: Collection[str]) -> list[Table]:
    groups: dict[str, list[Pair]] = defaultdict(list)
    for stem in contents.stems("-keys"):
        name = split_part(stem.removesuffix(f"{ATTRIBUTES}table"))[0]
        if reason := contents.why_no_table(stem):
            contents.findings.append(note(f"table {name!r} is kept as the tensors that it was saved as, as {reason}"))
        else:
            groups[name].append(contents.take_pair(stem))
    found = []
    for name, pairs in groups.items():
        optimizer = pairs[0][0].name in tf2_state
        with contents.setting_aside(name, optimizer=optimizer):
            layout = common_layout(name, pairs)
            found.append(Table(name, *layout, [_stream(contents, name, *pair) for pair in pairs], optimizer))
    return found


def _stream(contents: Contents, name: str, keys: SavedArray, values: SavedArray) -> Stream[KeyedRows]:
    if len(keys.shape) == 1:
        return table_stream(keys, values)
    markers = _markers(contents, name, keys)
    return table_stream(keys, values, lambda block: ~_among(block, markers))


def _markers(contents: Contents, name: str, keys: SavedArray) -> set[Key]:
    """The keys of a DenseHashTable's empty and deleted buckets. No other key can occur twice."""
    options = contents.options
    flags = {"--empty-key": options.empty_key, "--deleted-key": options.deleted_key}
    stated: set[Key] = set()
    for flag, spec in flags.items():
        rule = rule_for(parse_rules(spec, flag), name)
        if rule and keys.dtype == STRING:
            stated.add(rule.value.encode())
        elif rule and re.fullmatch(r"[+-]?\d{1,20}", rule.value):
            stated.add(int(rule.value))
        elif rule and rule.glob:  # A bare value may be meant for another table.
            raise CheckpointError(f"{keys.file}: table {name!r} has integer keys, so {flag} cannot be {rule.value!r}")
    early = {key for block in islice(keys.all_blocks(), 1) for key in _twice(as_keys(block))}
    if len(stated) == len(flags) and early and early <= stated:
        return stated  # They fit this table, which spares a search through all of it.

    repeats = _repeats(keys, most=len(flags))
    if len(repeats) > len(flags) or not (repeats or stated):
        raise CheckpointError(
            f"{keys.file}: cannot tell the empty and deleted keys of DenseHashTable {name!r}, because "
            f"{'more than two keys repeat' if repeats else 'no key repeats'}. Pass --empty-key and --deleted-key"
        )
    if len(repeats | stated) < len(flags):  # The table's own lookup refuses that key, so it is no id of the model's.
        text = f"table {name!r}: if just one key was removed, its row is exported under the deleted key"
        contents.findings.append(note(f"{text}. --deleted-key leaves it out", name))
    return repeats | stated


def _among(keys: Array, markers: Collection[Key]) -> Array:
    mask = np.zeros(len(keys), bool)
    for marker in markers:
        # NumPy would strip trailing zero bytes from a bare `bytes`.
        mask |= keys == (np.array([marker], STRING) if isinstance(marker, bytes) else marker)
    return mask


def _repeats(keys: SavedArray, most: int) -> set[Key]:
    """Keys that occur twice, until more than `most` are found. Large tables take a pass for each share of keys."""
    repeats: set[Key] = set()
    passes = keys.rows * keys.row_bytes // SEARCH_BYTES + 1
    for share in range(passes):
        held = []
        for block in map(as_keys, keys.all_blocks()):
            mine = block[(_hashes(block) % np.uint64(passes) == share) & ~_among(block, repeats)]
            held.append(mine)
            repeats.update(_twice(mine)[: most + 1])  # Found early, the empty key is not held block after block.
            if len(repeats) > most:
                return repeats
        repeats.update(_twice(np.concatenate(held))[: most + 1] if held else ())
    return repeats


def _twice(keys: Array) -> list[Key]:
    ordered = np.sort(keys)
    found: list[Key] = np.unique(ordered[1:][ordered[1:] == ordered[:-1]]).tolist()
    return found


def _hashes(keys: Array) -> Array:
    numbers = np.fromiter(map(hash, keys), np.int64, len(keys)) if keys.dtype == STRING else keys
    return numbers.view(np.uint64) * np.uint64(0x9E3779B97F4A7C15) >> np.uint64(32)
