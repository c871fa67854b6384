"""What users can tell the readers. Each field is a keyword of `export` and a flag of the command line."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from kvexport.errors import OptionError
from kvexport.rules import Rule, RuleSpec, as_list, stated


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

    def key_rules(self) -> list[Rule]:
        """Unlike other options, this one is cut at its first `=`, since paths and URLs hold more."""
        if isinstance(self.keys, Mapping):
            pairs = [(glob, str(source)) for glob, source in self.keys.items()]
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
