"""Notices ids that lie beside a matrix which would be served by row number. They are known by content and count."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import groupby, islice, pairwise
from typing import TYPE_CHECKING, NamedTuple

from kvexport.checkpoints.checkpoint import Checkpoint, Tensor
from kvexport.checkpoints.columns.sheet import KEY_NAMES, KEYS, Column
from kvexport.checkpoints.columns.syntax import PRINTED, is_whole
from kvexport.checkpoints.files import Location
from kvexport.checkpoints.options import ReadOptions
from kvexport.checkpoints.vocabularies.sources import IdFile, Saved, directory_of
from kvexport.checkpoints.vocabularies.stated import matrices_of
from kvexport.dtypes import is_float
from kvexport.errors import CheckpointError, UnreachableError
from kvexport.findings import Finding, note, refusal, to_paste
from kvexport.rules import as_list, matches

if TYPE_CHECKING:
    from kvexport.checkpoints.vocabularies.reading import Reading

MAX_DEPTH = 3
MAX_LISTED = 2000  # Files and folders.
MAX_SOURCES = 256  # That are opened.
MAX_BYTES_PER_ID = 2048
MAX_PICKLED_BYTES_PER_ID = 128  # A larger pickle is slow to read, and is likely another checkpoint or training data.
# Integers that happen not to repeat, but that their name says are something else. A last s is left out.
NOT_IDS = {
    *("po", "position", "segment", "count", "cnt", "freq", "frequency", "popularity", "click", "view", "degree"),
    *("step", "epoch", "iter", "iteration", "time", "timestamp", "size", "shape", "dim", "length", "len", "offset"),
    *("indptr", "seed", "rng", "random", "perm", "permutation", "milestone", "rank"),
    *("special", "added", "optimizer", "scheduler"),
}
# Settings have many short lists of integers. One of those may be ids only if it is named so, and not as a part.
_SETTINGS = {"config", "arg", "hparam", "yaml", "yml"}
_IDS = {"id", "idx", "index", "key", "map", "mapping", "vocab", "user", "item"}
_PARTS = {"token", "label", "layer", "block", "gpu", "device", "weight"}
_LONGEST_SETTING = 32
_BUFFERS = {"sorted", "remapped", "input"}  # Likewise, but only as the names of a model's own tensors.
_PLAIN_WORDS = {"weight", "emb", "embedding", "model", "module", "state", "dict", "id"}
_OTHER_FILE = re.compile(r"checkpoint|.*\.(safetensors|ckpt|bin|h5|keras|pb|mdb|sst|py|sh|md|ini|log)")
_PICKLES = (".pt", ".pth", ".pkl", ".pickle", ".p")


class Candidate(NamedTuple):
    source: str  # As --keys takes it.
    name: str
    member: str  # Of a file that has several, after a colon.
    size: int
    are_numbers: bool  # A caller's id could then be taken for a row number.
    is_tokenizer: bool


def hints(checkpoint: Checkpoint, source: Location, options: ReadOptions) -> Iterator[Finding]:
    matrices = [
        matrix
        for matrix in matrices_of(checkpoint).values()
        if (is_float(matrix.dtype) or matrix.quantised or matrix.embedding) and matrix.shape[0] > 2
        if not (matrix.optimizer or matrix.refusal or matrix.embedding is False)
    ]
    # A mapping that cannot be followed has its own finding, and its buffers would make a wrong key map.
    settled = {finding.entry for finding in checkpoint.findings if finding.unless_keyed}
    settled |= {key_map.matrix for key_map in checkpoint.key_maps}
    settled |= {m.name for m in matrices for glob in as_list(options.by_row) if matches(glob, m.name, m.short_name)}
    settled |= {matrix.same_as for matrix in matrices if matrix.name in settled}
    bare = [matrix for matrix in matrices if matrix.name not in settled and not matrix.same_as]
    fitting = defaultdict[str, list[Candidate]](list)
    for candidate in _candidates(checkpoint, source, options, {matrix.shape[0] for matrix in bare}) if bare else ():
        # Ids are for the matrices that share a word with them or with a matrix that has them; else for any.
        fit = [matrix for matrix in matrices if _fits(candidate.size, matrix.shape[0], candidate.is_tokenizer)]
        owners = [key_map.matrix for key_map in checkpoint.key_maps if candidate.name in key_map.origin.split(":")]
        owners = [name for name in owners if not candidate.member or any(matrix.name == name for matrix in fit)]
        words = _words(" ".join([candidate.name, candidate.member, *owners])) - _PLAIN_WORDS
        for matrix in [m for m in fit if words & _words(f"{m.name} {m.short_name or ''}")] or fit * (not owners):
            fitting[matrix.name].append(candidate)
    for matrix in (matrix for matrix in bare if matrix.name in fitting):
        name, found = matrix.short_name or matrix.name, fitting[matrix.name]
        found.sort(key=lambda candidate: -len(_words(name) & _words(candidate.name + candidate.member)))
        shown = ([candidate for candidate in found if candidate.are_numbers] or found)[:3]
        keys = " or ".join(to_paste("--keys", f"{name}={candidate.source}") for candidate in shown)
        names = " or ".join(repr(one.name + one.member) for one in shown)
        text = (
            f"{names} may hold the ids of {name!r}, which otherwise takes row numbers. "
            f"To serve it by those, pass {keys}; if callers send rows, pass {to_paste('--by-row', name)}"
        )
        yield (refusal if shown[0].are_numbers else note)(text, matrix.name, unless_keyed=True)


def _fits(ids: int, height: int, is_tokenizer: bool = False) -> bool:
    """A few rows may be reserved, and a tokenizer's matrix may be rounded up."""
    return 0 <= height - ids <= max(1, min(4, height // 4), is_tokenizer * height // 20)


def _words(name: str) -> set[str]:
    return {word.lower().removesuffix("s") for word in re.findall(r"[A-Z]?[a-z]+|[A-Z]+", name)}


def _candidates(checkpoint: Checkpoint, path: Location, options: ReadOptions, heights: set[int]) -> Iterator[Candidate]:
    tensors = [t for t in checkpoint.entries if isinstance(t, Tensor) and t.dtype.kind in "iuO" and not t.optimizer]
    sizes = {t.name: t.shape[0] for t in tensors if t.shape and t.shape[1:] in ((), (1,), (2,))}
    sizes |= {name: len(values()) for name, values in checkpoint.containers.items()}
    saved = [Saved(name) for name, size in sizes.items() if any(_fits(size, height) for height in heights)]
    saved = [one for one in saved if not _BUFFERS & _words(one.name)]
    # JSON may have a map beside its matrix, and a judge may have read the config.
    own = {file for file in checkpoint.files if checkpoint.format != "JSON" and file.name != "config.json"}
    files = (f for f in _files_below(directory_of(path)) if f not in own and not _OTHER_FILE.fullmatch(f.name))
    named = {one: one.name for one in saved} | {IdFile(file): file.name for file in files if _has_room(file, heights)}
    for source in islice((source for source, name in named.items() if not NOT_IDS & _words(name)), MAX_SOURCES):
        from kvexport.checkpoints.vocabularies.opening import readings_of  # Late, as it needs pyarrow.

        try:
            readings = readings_of(source, checkpoint, options.encoding, max(heights))
            sheets = [list(same) for _, same in groupby(readings, lambda reading: reading.sheet.origin)]
            for same in sheets:
                inside = same[0].sheet.origin.removeprefix(str(source[0]))
                member, words = inside * (len(sheets) > 1), _words(f"{named[source]} {inside}")
                for reading, size in islice(() if NOT_IDS & _words(member) else _fitting(same, heights), 1):
                    if not _is_setting(words, size):
                        found = f"{source[0]}{member}", named[source], member
                        yield Candidate(*found, size, _are_numbers(reading.ids.cells), reading.is_padded)
        except Exception as error:  # Any file may lie beside a checkpoint, and one that cannot be read holds no ids.
            if isinstance(error, UnreachableError):
                raise


def _are_numbers(cells: Sequence[str]) -> bool:
    return sum(is_whole(cell.strip()) or bool(PRINTED.fullmatch(cell)) for cell in cells) * 2 > len(cells)


def _is_setting(words: set[str], size: int) -> bool:
    is_like_ids = not words & (_PARTS | NOT_IDS) and (size > _LONGEST_SETTING or words & _IDS)
    return bool(words & _SETTINGS) and not is_like_ids


def _has_room(file: Location, heights: set[int]) -> bool:
    per_id = MAX_PICKLED_BYTES_PER_ID if file.name.endswith(_PICKLES) else MAX_BYTES_PER_ID
    return min(heights) // 2 <= file.size < per_id * (max(heights) + 512)


def _fitting(readings: list["Reading"], heights: set[int]) -> Iterator[tuple["Reading", int]]:
    """Those of one sheet that give about as many ids as a matrix has rows, and how many."""
    maps = [one for one in readings if one.rows and one.trust != "possible" and one.rows.is_whole]
    for reading in filter(_holds_ids, (replace(one, limit=max(heights)) for one in maps or readings)):
        size = max(reading.extent.count, reading.length)
        if any(_fits(size, height, reading.is_padded) for height in heights):
            yield reading, size


def _holds_ids(reading: "Reading") -> bool:
    """Ids do not repeat, are not just the row numbers, and have no vectors of their own beside them."""
    ids, columns = reading.ids, reading.sheet.columns
    values = [c for c in columns if c.kind == "float" and (c.lettered or c.name[-1:].isdigit())]
    has_vectors = len(values) > 1 or any(column.kind == "list" and _has_fractions(column) for column in columns)
    is_named = ids.is_called(*KEY_NAMES) and ids.name != KEYS
    is_log = not is_named and _counts_evenly(ids) and any(map(_has_fractions, columns))  # Steps, and a loss at each.
    is_other = is_log or (ids.kind == "float" and not ids.is_whole)
    is_other = is_other or bool(NOT_IDS & _words(f"{reading.selector.partition(':')[0]} {ids.name}"))
    if ids.repeats or has_vectors or is_other or (found := reading.extent).fault or found.is_identity:
        return False
    first = next(reading.blocks())[0]
    return found.length <= 2 * found.count and len(first.unique()) == len(first)


def _has_fractions(column: Column) -> bool:
    if column.kind == "list":
        return is_float(column.dtype) if column.dtype is not None else any("." in cell for cell in column.cells)
    return column.kind == "float" and not column.is_whole


def _counts_evenly(column: Column) -> bool:
    return column.is_whole and len({float(b) - float(a) for a, b in pairwise(column.cells)}) == 1


def _files_below(directory: Location) -> Iterator[Location]:
    """The nearest first."""
    folders, listed = [(directory, 0)], 0
    for folder, depth in folders:
        with suppress(CheckpointError):  # Not every server lists a directory.
            for child in (child for child in folder.children() if not child.name.startswith(".")):
                if (listed := listed + 1) > MAX_LISTED:
                    return
                if child.is_file():
                    yield child
                elif depth < MAX_DEPTH and child.is_dir():
                    folders.append((child, depth + 1))
