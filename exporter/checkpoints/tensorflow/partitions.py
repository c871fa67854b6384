"""Variables that TF1 cut by rows. Only the graph, or else the user, can say how ids were spread over the parts."""

import math
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from itertools import zip_longest

import numpy as np

from kvexport.checkpoints.arrays import block_rows
from kvexport.checkpoints.checkpoint import Slice, Stream
from kvexport.checkpoints.tensorflow import protos
from kvexport.checkpoints.tensorflow.bundle import Variable
from kvexport.checkpoints.tensorflow.contents import Contents
from kvexport.checkpoints.tensorflow.graph import GATHERS, Body, Op, graph_file, meta_graphs_in
from kvexport.checkpoints.tensorflow.names import ATTRIBUTES, owner_of, split_part
from kvexport.errors import CheckpointError, UnreachableError
from kvexport.findings import refusal, to_paste
from kvexport.rules import parse_rules, rule_for

FLAG = "--partition-strategy"
DENSE_LAYER = re.compile(r"(?:^|/)(?:(?:\w+_)?kernel|bias|biases|fully_connected(?:_\d+)?/weights)(?:_\d+)?$")
STRATEGIES = {"FloorMod": "mod", "Maximum": "div"}  # By the op with which embedding_lookup chooses an id's part.


def partitioned_by_mod(contents: Contents, short: Mapping[str, str]) -> set[str]:
    """A rule with a name counts first, then the graph, and then a bare rule. Slots follow their variable."""
    rules = parse_rules(contents.options.partition_strategy, FLAG, ("div", "mod"))
    cut = {name: variable for name, variable in contents.variables.items() if _is_cut_by_rows(variable)}
    shown = _strategies_in_graph(contents) if any(ATTRIBUTES not in name for name in cut) else {}
    by_mod = set()
    for name, variable in cut.items():
        owner = owner_of(name, cut) or name
        rule = rule_for(rules, owner, short.get(owner))
        is_unused_vector = shown and owner not in shown and len(variable.shape) == 1
        if rule and rule.glob:
            strategy = rule.value
        elif len(shown.get(owner, ())) == 1:
            [strategy] = shown[owner]
        elif is_unused_vector or ATTRIBUTES in owner or DENSE_LAYER.search(owner):  # TF2 keeps rows in order.
            continue
        elif rule and (rule.value == "div" or len(variable.shape) > 1):  # A vector need not be looked up at all.
            strategy = rule.value
        else:
            if _mod_can_fill(variable) and variable.shape[0] > len(variable.parts):
                contents.findings.append(refusal(_question(contents, owner, len(variable.parts)), name))
            continue
        if strategy == "mod":
            by_mod.add(name)
    return by_mod


def _question(contents: Contents, name: str, count: int) -> str:
    return (
        f"{contents.prefix}: {name!r} is cut into {count} partitions, and no graph beside it shows how ids were "
        f"spread over them. Pass {to_paste(FLAG, f'{name}=mod')} if TF1's tf.nn.embedding_lookup read it with its "
        f"default, or {to_paste(FLAG, f'{name}=div')} for feature columns and all else. Without a name, it is for "
        "every table"
    )


def _is_cut_by_rows(variable: Variable) -> bool:
    full_width = all(part.array.shape[1:] == variable.shape[1:] for part in variable.parts)
    return len(variable.parts) > 1 and full_width and math.prod(variable.shape) > 0 and not variable.is_hash_table


def _mod_can_fill(variable: Variable) -> bool:
    count, rows = len(variable.parts), variable.shape[0]
    return all(part.array.rows == len(range(number, rows, count)) for number, part in enumerate(variable.parts))


def _strategies_in_graph(contents: Contents) -> dict[str, set[str]]:
    """The ways in which the graph reads each variable. A graph that cannot be read shows nothing."""
    file = graph_file(contents.prefix)
    if not file.is_file():
        return {}
    contents.files.append(file)
    uses = defaultdict(set)
    try:
        for op in (op for meta_graph in meta_graphs_in(file) for op in Body.of(meta_graph.graph).ops()):
            for part, strategy in _uses(op):
                uses[split_part(protos.text(part.name))[0]].add(strategy)
    except UnreachableError:
        raise
    except (LookupError, ValueError, RecursionError):
        return {}
    return dict(uses)


def _uses(op: Op) -> Iterator[tuple[Op, str]]:
    """The partitions that an op reads, and how. Those that are joined first are read in order."""
    if op.kind in (*GATHERS, "Gather", "MatMul", "BiasAdd"):
        first, second = op.input(0).source(), op.input(1).source()
        if second.kind == "DynamicPartition" and (strategy := STRATEGIES.get(second.input(1).source().kind)):
            yield first, strategy
        yield from ((joined.input(0).source(), "div") for joined in (first, second) if joined.kind == "ConcatV2")


def interleaved(variable: Variable) -> Stream[Slice]:
    """Under `mod`, id i is row i // P of partition i % P."""
    arrays = [part.array for part in variable.parts]
    count, (rows, *row_shape) = len(arrays), variable.shape
    if not _mod_can_fill(variable):
        sizes = [array.rows for array in arrays]
        raise CheckpointError(
            f"{variable.file}: {variable.name!r} has partitions of {sizes} rows, which mod cannot have filled. "
            f"Pass {to_paste(FLAG, f'{variable.name}=div')}"
        )

    def read_range(start: int, stop: int) -> Iterator[Slice]:
        low, high, step = start // count, -(-stop // count), block_rows(*arrays)
        first = low * count
        for blocks in zip_longest(*(array.blocks(low, min(high, array.rows), step) for array in arrays)):
            pieces = [block for block in blocks if block is not None]  # The last partitions can be a row short.
            merged = np.empty((sum(map(len, pieces)), *row_shape), variable.dtype)
            for number, piece in enumerate(pieces):
                merged[number::count] = piece
            skip = max(0, start - first)
            yield Slice((first + skip, *(0 for _ in row_shape)), merged[skip : stop - first])
            first += len(merged)

    return Stream(rows, lambda: read_range(0, rows), read_range, variable.check)
