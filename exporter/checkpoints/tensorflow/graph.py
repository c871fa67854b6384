"""A saved graph, seen as if every function were written out where it is called."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from kvexport.checkpoints.files import Location
from kvexport.checkpoints.lookup_layers import NotFollowed
from kvexport.checkpoints.tensorflow import protos
from kvexport.checkpoints.tensorflow.locate import SAVED_MODEL, suffixed
from kvexport.dtypes import Array

CALLS = ("StatefulPartitionedCall", "PartitionedCall")
GATHERS = ("ResourceGather", "GatherV2")
INT32, STRING, INT64 = 3, 7, 9
MAX_GRAPH_BYTES = 2 << 30  # Protobuf's own limit.


def graph_file(prefix: Location) -> Location:
    """Where a checkpoint's graph is, if it was saved with one."""
    return prefix.parent.parent / SAVED_MODEL if prefix.name == "variables" else suffixed(prefix, ".meta")


def meta_graphs_in(file: Location) -> Sequence[Any]:
    kind = "SavedModel" if file.name == SAVED_MODEL else "MetaGraph"
    message = protos.parse(kind, file.read_all(MAX_GRAPH_BYTES), f"{file}: the graph")
    return list(message.meta_graphs) if kind == "SavedModel" else [message]


class Body:
    """The graph itself, or one call of a function."""

    def __init__(self, nodes: Sequence[Any], functions: dict[bytes, Any], call: Op | None = None) -> None:
        self.nodes = {node.name: node for node in nodes}
        self.functions, self.call = functions, call
        self._called: dict[bytes, Body] = {}

    @classmethod
    def of(cls, graph: Any) -> Body:
        return cls(graph.nodes, {function.signature.name: function for function in graph.library.functions})

    def ops(self) -> Iterator[Op]:
        for name, node in self.nodes.items():
            op = Op(self, name)
            yield from self._body_of(op).ops() if node.op.decode() in CALLS else [op]

    def producer(self, reference: bytes) -> Op:
        """The op that computes NAME, NAME:N, or in a function NAME:OUTPUT:N or an argument."""
        name, *output = reference.split(b":")
        if self.call and not output:
            arguments = [argument.name for argument in self.call.function.signature.arguments]
            return self.call.input(arguments.index(name))
        op = Op(self, name, int(output[-1]) if output else 0)
        if op.kind not in CALLS:
            return op
        result = op.function.signature.results[op.output].name
        return self._body_of(op).producer(next(pair.value for pair in op.function.returns if pair.name == result))

    def _body_of(self, call: Op) -> Body:
        if call.name not in self._called:
            self._called[call.name] = Body(call.function.nodes, self.functions, call)
        return self._called[call.name]


@dataclass(frozen=True)
class Op:
    """One output of a node."""

    body: Body
    name: bytes
    output: int = 0

    @cached_property
    def kind(self) -> str:
        return protos.text(self.body.nodes[self.name].op)

    @property
    def scope(self) -> tuple[str, ...]:
        """The names around it, outermost first. Keras opens one for each model and layer."""
        outer = self.body.call.scope if self.body.call else ()
        return (*outer, *protos.text(self.name).split("/")[:-1])

    @property
    def function(self) -> Any:
        return self.body.functions[self.attribute("f").function.name]

    @cached_property
    def _references(self) -> list[bytes]:
        return [name for name in self.body.nodes[self.name].inputs if not name.startswith(b"^")]

    def input(self, number: int) -> Op:
        return self.body.producer(self._references[number])

    def inputs(self) -> list[Op]:
        return [self.body.producer(reference) for reference in self._references]

    def source(self) -> Op:
        """The op whose values this one only reads, casts or passes on."""
        return self.input(0).source() if self.kind in ("Identity", "ReadVariableOp", "Cast", "Enter") else self

    def attribute(self, name: str) -> Any:
        """One that was left out has the defaults of protobuf."""
        values = (pair.value for pair in self.body.nodes[self.name].attributes if pair.name == name.encode())
        return next(values, protos.new("AttributeValue"))

    def constant(self) -> Array:
        """The integers or strings of a Const, flat."""
        if self.kind == "Identity":
            return self.input(0).constant()
        tensor = self.attribute("value").tensor
        if self.kind != "Const" or tensor.dtype not in (INT32, INT64, STRING):
            raise NotFollowed(f"it depends on a {self.kind} where Keras has a constant")
        if tensor.dtype == STRING:
            values = np.fromiter(tensor.strings or [b""], object)
        elif tensor.content:
            values = np.frombuffer(tensor.content, "<i4" if tensor.dtype == INT32 else "<i8").astype(np.int64)
        else:
            values = np.array(tensor.int32s or tensor.int64s or [0], np.int64)
        # The last value stands for all that follow it, which the view repeats without taking memory.
        size = math.prod(protos.shape_of(tensor))
        if len(values) == 1:
            return np.broadcast_to(values, size)
        return np.pad(values, (0, size - len(values)), "edge")
