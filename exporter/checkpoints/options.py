"""What users can tell the readers. Each field is a keyword of `export` and a flag of the command line."""

import os
import pickle
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from xxhash import xxh3_128_hexdigest

from kvexport.errors import OptionError
from kvexport.rules import Rule, RuleSpec, as_list, stated

GIVEN = "ids from Python"


class GivenIds(str):
    """Ids that a program holds. As text, and in a worker, which does not read ids, this is only their digest."""

    ids: Any  # A NumPy array of numbers, a list or a dict.

    @classmethod
    def of(cls, ids: Any, number: int) -> "GivenIds":
        """Tables share their ids only if they were given one object, which the `number` stands for."""
        import numpy as np  # --help does without it.

        def plain(value: Any) -> Any:
            return value.item() if isinstance(value, np.generic) else value

        if isinstance(ids, Mapping):
            ids = {plain(key): plain(row) for key, row in ids.items()}
        elif hasattr(ids, "iloc") and ids.ndim == 1:  # A pandas Series, whose index may hold the ids or the rows.
            ids = [{"": plain(label), str(ids.name or 0): plain(value)} for label, value in ids.items()]
        elif hasattr(ids, "__array__") and (array := np.asarray(ids)).dtype.kind in "iuf":
            ids = array.astype(array.dtype.newbyteorder("="))
        elif isinstance(ids, Iterable) and not isinstance(ids, set | frozenset | bytes):
            ids = list(map(plain, np.asarray(ids).tolist() if hasattr(ids, "__array__") else ids))
        else:
            raise OptionError(f"keys takes a path, or ids as an array, a list or a dict, not {type(ids).__name__}")
        given = cls(f"{GIVEN} ({xxh3_128_hexdigest(pickle.dumps((number, ids)))})")
        given.ids = ids
        return given

    def __reduce__(self) -> tuple[type, tuple[str]]:
        return str, (str(self),)


def option(help: str, metavar: str, parse: type = str, *, repeat: bool = False) -> Any:
    return field(default=None, metadata={"help": help, "metavar": metavar, "type": parse, "multiple": repeat})


def per_table(help: str, value: str) -> Any:
    return option(help, f"[GLOB=]{value}", repeat=True)


@dataclass(frozen=True)
class ReadOptions:
    format: str | None = option("The format, when the content does not tell.", "NAME")
    keys: RuleSpec = option("A matrix's ids: a tensor, a file, or FILE:COLUMN.", "GLOB=SOURCE", repeat=True)
    by_row: RuleSpec = option("This matrix is looked up by row number, whatever lies beside it.", "GLOB", repeat=True)
    as_saved: RuleSpec = option("Serve this tensor as it was saved, whatever lies beside it.", "GLOB", repeat=True)
    first_row: RuleSpec = per_table("The row that the first of a list of ids names. [default: 0]", "N")
    unknown_row: RuleSpec = per_table("The row that an id outside the vocabulary gives on request.", "N")
    partition_strategy: RuleSpec = per_table("How TF1 spread ids over a table's partitions.", "div|mod")
    empty_key: RuleSpec = per_table("A DenseHashTable's empty key.", "KEY")
    deleted_key: RuleSpec = per_table("A DenseHashTable's deleted key.", "KEY")
    min_freq: int | None = option("DeepRec: drop rows seen fewer times than this.", "N", int)
    steps_to_live: int | None = option("DeepRec: drop rows not updated for more than N steps.", "N", int)
    l2_threshold: float | None = option("DeepRec: drop rows whose half sum of squares is below X.", "X", float)
    ssd_layout: str | None = option("DeepRec: the record layout of SSD side files.", "header-first|vectors-first")
    key_dtype: RuleSpec = per_table("The type of the keys, where the files do not record it.", "TYPE")
    value_dtype: RuleSpec = per_table("The type of the values, where the files do not record it.", "TYPE")
    dim: RuleSpec = per_table("The width of the rows, where the files do not record it.", "N")
    quantised: RuleSpec = per_table("The type and width of a row-wise quantised table.", "int8|int4|int2:DIM")
    input_hash_size: RuleSpec = per_table("TorchRec: a managed-collision module's, if not the default.", "N")
    key_column: str | None = option("Tables of vectors: the column of keys, or none.", "NAME")
    vector_column: str | Sequence[str] | None = option("Tables of vectors: the vector's columns.", "GLOB", repeat=True)
    delimiter: str | None = option("Text: what follows the key, where that is unclear.", "TEXT|tab|space")
    header: str | None = option("CSV: whether the first row names the columns, where that is unclear.", "yes|no")
    encoding: str | None = option("Text files: the encoding, if not UTF-8 or told by a byte-order mark.", "NAME")
    ini: str | None = option("NNTrainer: the description of the .bin file that is exported.", "FILE")
    shared_weights: str | None = option("NNTrainer: the sharing layer at which weights were saved.", "first|last")

    def __post_init__(self) -> None:
        if isinstance(self.keys, Mapping):
            objects = list(map(id, self.keys.values()))
            vars(self)["keys"] = {
                glob: os.fspath(ids) if isinstance(ids, str | os.PathLike) else GivenIds.of(ids, objects.index(id(ids)))
                for glob, ids in self.keys.items()
            }

    def key_rules(self) -> list[Rule]:
        """Unlike other options, this one is cut at its first `=`, since paths and URLs hold more."""
        if isinstance(self.keys, Mapping):
            pairs = list(self.keys.items())
        else:
            pairs = [text.partition("=")[::2] for text in as_list(self.keys)]
        if not all(glob and source and "://" not in glob for glob, source in pairs):
            raise OptionError("--keys takes GLOB=SOURCE: a matrix, and the tensor or file that has its ids")
        return [Rule(glob, source) for glob, source in pairs]

    def dim_of(self, *names: str) -> int | None:
        dim = stated(self.dim, "--dim", *names)
        if dim is not None and not (dim.isdecimal() and int(dim)):
            raise OptionError(f"--dim takes [GLOB=]N, a positive number, not {dim!r}")
        return int(dim) if dim else None
