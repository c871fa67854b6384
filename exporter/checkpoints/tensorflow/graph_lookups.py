"""The key maps of a SavedModel: Keras' lookup and hashing layers whose results pick rows of a variable."""

import re
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from kvexport.checkpoints.checkpoint import BLOCK_BYTES, Checkpoint, Tensor
from kvexport.checkpoints.columns.text import TextFile
from kvexport.checkpoints.entries import not_followed
from kvexport.checkpoints.files import Location
from kvexport.checkpoints.lookup_layers import Feed, Mapper, NotFollowed, add_key_maps, lines_of, numbered
from kvexport.checkpoints.tensorflow import protos
from kvexport.checkpoints.tensorflow.embeddings import lora_update
from kvexport.checkpoints.tensorflow.graph import GATHERS, Body, Op, graph_file, meta_graphs_in
from kvexport.checkpoints.tensorflow.graph_mappers import FIND, HASHES, Recognised, origins
from kvexport.checkpoints.tensorflow.locate import SAVED_MODEL
from kvexport.checkpoints.vocabularies.ids import IdRows, Ids
from kvexport.errors import CheckpointError

MAPPING_OPS = (FIND, *HASHES, "StringToHashBucket", "SparseCross", "SparseCrossHashed", "RaggedCross", "Bucketize")
TEXT_OPS = ("StringLower", "StaticRegexReplace", "StringSplitV2", "UnicodeDecode", "StringNGrams")
WHOLE_LINE, LINE_NUMBER = -2, -1


def add_lookups(checkpoint: Checkpoint, prefix: Location) -> None:
    """Adds the key maps, and asks about mappings that cannot be followed."""
    file = graph_file(prefix)
    if not file.is_file() or not _mentions_a_mapping(file):
        return
    checkpoint.files = list(dict.fromkeys([*checkpoint.files, file]))
    meta_graphs = meta_graphs_in(file)
    try:
        feeds = [feed for graph in meta_graphs[:1] for feed in SavedModel(graph, file.parent, checkpoint).feeds()]
    except CheckpointError:
        raise
    except (LookupError, ValueError, NotFollowed, RecursionError) as error:
        reason = f"the graph is laid out in a way that kvexport does not know ({error!r:.100})"
        not_followed(checkpoint, f"A lookup or a hash in {file}", reason)
    else:
        add_key_maps(checkpoint, feeds)


def _mentions_a_mapping(file: Location) -> bool:
    """Most graphs do not, and one with large constants should not be held in memory to learn that."""
    size = BLOCK_BYTES + max(map(len, MAPPING_OPS))
    blocks = (file.read(start, min(size, file.size - start)) for start in range(0, file.size, BLOCK_BYTES))
    return any(kind.encode() in block for block in blocks for kind in MAPPING_OPS)


class SavedModel:
    def __init__(self, meta_graph: Any, directory: Location, checkpoint: Checkpoint) -> None:
        self._directory, self._checkpoint, self._body = directory, checkpoint, Body.of(meta_graph.graph)
        self._assets = {asset.tensor.name.partition(b":")[0]: asset.filename for asset in meta_graph.assets}
        self._ops = defaultdict[str, list[Op]](list)
        for op in self._body.ops():
            self._ops[op.kind].append(op)
        self._matrices = dict(self._restored())
        self._mappers: dict[object, Mapper] = {}

    def feeds(self) -> Iterator[Feed]:
        gathers = [(op, variable) for kind in GATHERS for op in self._ops[kind] if (variable := self._variable(op))]
        # Keras 3 numbers a layer's scope each time that it is opened, and some versions do so from the first.
        scopes = [(op.scope[-1], _owner(variable)) for op, variable in gathers if op.scope]
        numbered_from_1 = any(s == f"{owner}_1" for s, owner in scopes) and not any(s == owner for s, owner in scopes)
        found = []
        for gather, variable in gathers:
            embedding = _owner(variable) or "/".join(gather.scope[-1:]) or self._matrices[variable].name
            for origin in origins(gather.input(1)):
                if mapping := next((op for op in self._ancestors(origin) if op.kind in MAPPING_OPS), None):
                    found.append((origin, mapping, embedding, self._matrices[variable]))
        # Of the scopes in which a table is used, the first to be opened has the layer's name.
        for origin, mapping, embedding, matrix in sorted(found, key=lambda item: _opening_order(item[1])):
            try:
                yield Feed(self._mapper(origin, matrix, "_1" if numbered_from_1 else ""), embedding, matrix)
            except NotFollowed as reason:
                self._ask(mapping, reason, matrix)
        self._ask_about_computed()
        self._ask_about_uncalled()

    def _ask_about_computed(self) -> None:
        """Mapped ids that pick rows of something that is computed from matrices alone."""
        for gather in (op for op in self._ops["GatherV2"] if not self._variable(op)):
            mapping = next((op for op in self._ancestors(gather.input(1)) if op.kind in MAPPING_OPS), None)
            sources = list(self._ancestors(gather.input(0))) if mapping else []
            if mapping and not any(op.kind in ("Placeholder", *GATHERS) for op in sources):
                for variable in (op for op in sources if op in self._matrices):
                    self._ask(mapping, "the model computes its table from this matrix", self._matrices[variable])

    def _ask_about_uncalled(self) -> None:
        kinds = {protos.text(node.op) for function in self._body.functions.values() for node in function.nodes}
        uncalled = {kind for kind in kinds if not self._ops[kind]}
        if uncalled.intersection(GATHERS) and (mappings := uncalled.intersection(MAPPING_OPS)):
            reason = "no signature of the model uses it; save the model with one that does"
            not_followed(self._checkpoint, f"An op {min(mappings)}", reason)

    def _ask(self, mapping: Op, reason: object, matrix: Tensor) -> None:
        not_followed(self._checkpoint, f"The op {'/'.join((*mapping.scope, mapping.kind))}", reason, matrix)

    def _mapper(self, origin: Op, matrix: Tensor, suffix: str) -> Mapper:
        found = Recognised(origin)
        scope, before = found.scope, list(self._ancestors(found.ids))
        if not scope:
            raise NotFollowed("it belongs to no Keras layer")
        around = scope[:-1] if len(scope) > 2 else scope
        if any(op.kind in TEXT_OPS and op.scope[: len(around)] == around for op in before):
            raise NotFollowed("it splits or rewrites text first, as TextVectorization does")
        layer = scope[-1].removesuffix(suffix)
        if earlier := next((op for op in before if op.kind in MAPPING_OPS), None):
            self._ask(earlier, f"{layer!r} changes the numbers between them", matrix)
        mapper = found.mapper(layer, self._ids)
        table = found.heart.input(0) if mapper.ids else layer
        return self._mappers.setdefault((table, found.mask, mapper.key_type, mapper.fallback), mapper)

    def _restored(self) -> Iterator[tuple[Op, Tensor]]:
        """Variables' names repeat, so only the ops that restore them tell which tensor each one is."""
        tensors = {entry.name: entry for entry in self._checkpoint.entries if isinstance(entry, Tensor)}
        for assign in self._ops["AssignVariableOp"]:
            variable, (value, *_) = assign.input(0), origins(assign.input(1))
            if value.kind == "RestoreV2":
                tensor = tensors.get(protos.text(value.input(1).constant()[value.output]))
                if tensor and len(tensor.shape) == 2 and tensor.shape == protos.shape_of(variable.attribute("shape")):
                    yield variable, tensor

    def _variable(self, gather: Op) -> Op | None:
        """The matrix whose rows a gather picks."""
        source = gather.input(0).source()
        source = source.input(0).source() if lora_update(source) else source
        by_rows = gather.kind == "ResourceGather" or (source in self._matrices and not gather.input(2).constant().any())
        return source if source in self._matrices and by_rows else None

    def _ancestors(self, op: Op) -> Iterator[Op]:
        """It and what it is computed from, nearest first, back to any earlier embedding."""
        queue, seen = [op], {op}
        for current in queue:
            yield current
            if current.kind != "Shape" and not (current.kind in GATHERS and self._variable(current)):
                queue += (new for new in dict.fromkeys(current.inputs()) if new not in seen)
                seen.update(current.inputs())

    def _ids(self, table: Op) -> Ids:
        origin = f"{self._directory / SAVED_MODEL}: {protos.text(table.name)}"
        if table.kind == "HashTableV2":
            for op in (*self._ops["LookupTableImportV2"], *self._ops["InitializeTableV2"]):
                if op.input(0) == table:
                    return _constant_ids(op, origin)
            for op in self._ops["InitializeTableFromTextFileV2"]:
                columns = op.attribute("key_index").integer, op.attribute("value_index").integer
                if op.input(0) == table and columns == (WHOLE_LINE, LINE_NUMBER):
                    return self._asset_ids(op)
        raise NotFollowed("its table is filled neither from constants nor from the lines of a file")

    def _asset_ids(self, initialise: Op) -> Ids:
        path = initialise.input(1)
        if path.kind == "ReadVariableOp":
            path = next((op.input(1) for op in self._ops["AssignVariableOp"] if op.input(0) == path.input(0)), path)
        file = self._directory / f"assets/{protos.text(self._assets.get(path.name, b''))}"
        if not file.is_file() or initialise.attribute("vocab_size").integer > 0:
            raise NotFollowed("its vocabulary is not one whole file in assets/; copy all of the model")
        self._checkpoint.files = list(dict.fromkeys([*self._checkpoint.files, file]))

        def read() -> Iterator[IdRows]:
            with TextFile(file).open(newline="") as text:  # TensorFlow drops carriage returns wherever they are.
                lines = (line.replace(b"\r", b"") for line in lines_of(text, file))
                yield from numbered(lines, initialise.attribute("offset").integer)

        return Ids(str(file), read)


def _constant_ids(fill: Op, origin: str) -> Ids:
    block = IdRows(fill.input(1).constant(), fill.input(2).constant())
    if len(block.ids) != len(block.rows) or block.rows.dtype.hasobject or not len(block.ids):
        raise NotFollowed("its table does not hold a row number for each id")
    return Ids(origin, lambda: iter([block]))


def _opening_order(op: Op) -> tuple[int, str]:
    name = "/".join(op.scope[-2:])
    return len(name), name


def _owner(variable: Op) -> str | None:
    """The layer's name, from that of its variable."""
    match = re.fullmatch(r"(?:.*/)?([^/]+)/embeddings(_\d+)?", protos.text(variable.attribute("shared_name").text))
    return match[1] if match else None
