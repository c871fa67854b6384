"""Notices ids that lie beside a matrix which would be served by row number. They are known by content and count."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import islice
from typing import TYPE_CHECKING, NamedTuple

from kvexport.checkpoints.checkpoint import Checkpoint, Tensor
from kvexport.checkpoints.columns.syntax import is_whole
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
MAX_FILES = 64  # That are opened.
MAX_BYTES_PER_ID = 2048
# Integers that happen not to repeat, but that their name says are something else.
NOT_IDS = re.compile(
    r"pos|positions?|segments?|counts?|cnt|freqs?|frequency|frequencies|popularity|clicks|views|degrees?|steps?|epochs?"
    r"|iter(ation)?s?|times?|timestamps?|sizes?|shape|dims?|lengths?|lens?|offsets?|indptr|seeds?|rng|random|perm"
    r"|permutation|milestones|ranks?|config|args|hparams|special|added|sorted|remapped|input|optimizer|scheduler"
)
_PLAIN_WORDS = {"weight", "weights", "emb", "embedding", "embeddings", "model", "module", "state", "dict", "id", "ids"}
_NOT_TEXT = (".safetensors", ".pt", ".pth", ".ckpt", ".bin", ".h5", ".keras", ".pb", ".mdb", ".sst", ".py", ".md")


class Candidate(NamedTuple):
    source: str  # As --keys takes it.
    name: str
    size: int
    are_numbers: bool  # A caller's id could then be taken for a row number.
    is_tokenizer: bool

    def fits(self, height: int) -> bool:
        """A few rows may be reserved, and a tokenizer's matrix may be rounded up."""
        return 0 <= height - self.size <= max(1, min(4, height // 4), self.is_tokenizer * height // 20)


def hints(checkpoint: Checkpoint, source: Location, options: ReadOptions) -> Iterator[Finding]:
    matrices = [
        matrix
        for matrix in matrices_of(checkpoint).values()
        if (is_float(matrix.dtype) or matrix.quantised or matrix.embedding) and matrix.shape[0] > 2
        if not (matrix.optimizer or matrix.refusal or matrix.embedding is False)
    ]
    keyed = {key_map.matrix for key_map in checkpoint.key_maps}
    # A mapping that cannot be followed has its own finding, and its buffers would make a wrong key map.
    settled = keyed | {finding.entry for finding in checkpoint.findings if finding.unless_keyed}
    settled |= {m.name for m in matrices for glob in as_list(options.by_row) if matches(glob, m.name, m.short_name)}
    settled |= {matrix.same_as for matrix in matrices if matrix.name in settled}
    bare = [matrix for matrix in matrices if matrix.name not in settled and not matrix.same_as]
    candidates = list(_candidates(checkpoint, source, options, {matrix.shape[0] for matrix in bare})) if bare else []

    def is_for(candidate: Candidate, matrix: Tensor) -> bool:
        """Ids are for the matrices that share a word with them or with a matrix that has them; else for any."""
        owners = [key_map.matrix for key_map in checkpoint.key_maps if candidate.name in key_map.origin.split(":")]
        words = _words(" ".join([candidate.name, *owners])) - _PLAIN_WORDS
        kin = [m for m in matrices if candidate.fits(m.shape[0]) and words & _words(f"{m.name} {m.short_name}")]
        return candidate.fits(matrix.shape[0]) and (matrix in kin or not (kin or owners))

    for matrix in bare:
        words, name = _words(f"{matrix.name} {matrix.short_name}"), matrix.short_name or matrix.name
        fitting = sorted((c for c in candidates if is_for(c, matrix)), key=lambda c: -len(words & _words(c.name)))
        if shown := ([candidate for candidate in fitting if candidate.are_numbers] or fitting)[:3]:
            keys = " or ".join(to_paste("--keys", f"{name}={candidate.source}") for candidate in shown)
            yield (refusal if shown[0].are_numbers else note)(
                f"{' or '.join(repr(candidate.name) for candidate in shown)} may hold the ids of {name!r}, which "
                f"otherwise takes row numbers. To serve it by those ids, pass {keys}; if callers send row numbers, "
                f"pass {to_paste('--by-row', name)}",
                matrix.name,
                unless_keyed=True,
            )


def _words(name: str) -> set[str]:
    return {word.lower().removesuffix("s") for word in re.findall(r"[A-Z]?[a-z]+|[A-Z]+", name)} - {"none"}


def _is_named_otherwise(name: str) -> bool:
    return any(NOT_IDS.fullmatch(word.lower()) for word in re.findall(r"[A-Z]?[a-z]+|[A-Z]+", name))


def _candidates(
    checkpoint: Checkpoint, source: Location, options: ReadOptions, heights: set[int]
) -> Iterator[Candidate]:
    def fits(count: int) -> bool:
        return any(map(Candidate("", "", count, False, False).fits, heights))

    tallest, own = max(heights), set(checkpoint.files)
    tensors = [one for one in checkpoint.entries if isinstance(one, Tensor) and one.dtype.kind in "iuO"]
    saved = [one.name for one in tensors if one.shape[1:] in ((), (1,)) and one.shape and fits(one.shape[0])]
    saved = [name for name in saved if not any(one.optimizer for one in tensors if one.name == name)]
    saved += [name for name, values in checkpoint.containers.items() if fits(len(values()))]
    sizes = range(min(heights) // 2, MAX_BYTES_PER_ID * tallest + (1 << 20))
    others = (file for file in _files_below(directory_of(source)) if file not in own and file.size in sizes)
    files = list(islice((file for file in others if not file.name.endswith(_NOT_TEXT)), MAX_FILES))
    if not saved and not files:
        return
    from kvexport.checkpoints.vocabularies.opening import readings_of_file, readings_of_saved  # They need pyarrow.

    for name in saved:
        yield from _judged(name, name, partial(readings_of_saved, checkpoint, Saved(name), tallest), tallest)
    for file in files:
        yield from _judged(
            str(file), file.name, partial(readings_of_file, IdFile(file), options.encoding, tallest), tallest
        )


def _judged(source: str, name: str, read: Callable[[], Sequence[Reading]], tallest: int) -> Iterator[Candidate]:
    """Ids do not repeat, and are not just the row numbers."""
    try:
        readings = [] if _is_named_otherwise(name) else read()
        maps = [one for one in readings if one.rows and one.trust != "possible" and one.rows.is_whole]
        for reading in (replace(one, limit=tallest) for one in maps or readings):
            ids, columns = reading.ids, reading.sheet.columns
            has_vectors = sum(c.kind == "float" and (c.lettered or c.name[-1:].isdigit()) for c in columns) > 1
            has_vectors = has_vectors or any(column.kind == "list" for column in columns)
            has_fractions = ids.kind == "float" and not ids.is_whole
            if ids.repeats or has_vectors or has_fractions or _is_named_otherwise(reading.selector.partition(":")[0]):
                continue
            found, first = reading.extent, next(reading.blocks())[0]
            if not (
                found.fault or found.is_identity or found.length > 2 * found.count or len(first.unique()) < len(first)
            ):
                are_numbers = sum(is_whole(cell.strip()) for cell in ids.cells) * 2 > len(ids.cells)
                yield Candidate(source, name, max(found.count, reading.length), are_numbers, reading.is_padded)
                return
    except UnreachableError:
        raise
    except Exception:  # Any file may lie beside a checkpoint, and one that cannot be read holds something else.
        return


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
