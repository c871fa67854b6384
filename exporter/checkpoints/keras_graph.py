"""The graph in a `.keras` archive's config.json: which layers get the row numbers that a mapping layer gives."""

import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

FOLLOWED = ("StringLookup", "IntegerLookup", "Hashing")
MAPPERS = (*FOLLOWED, "TextVectorization", "HashedCrossing", "Discretization", "FeatureSpace")
EMBEDDINGS = ("Embedding", "ReversibleEmbedding")
# Layers, operations and Keras 2's wrapped functions that move numbers about without changing them.
KEEPS_VALUES = re.compile(
    r"Flatten|Reshape|Identity|Squeeze|ExpandDims|Permute|Transpose|RepeatVector|Concatenate|Stack|GetItem|"
    r"SlicingOpLambda|(compat\.v1\.)?(reshape|squeeze|expand_dims|identity|transpose|concat|stack)"
)

Path = tuple[str, ...]  # The groups that lead to weights and assets, such as ("sequential", "embedding_1").


@dataclass(frozen=True, eq=False)
class Layer:
    kind: str  # Its class.
    name: str
    config: dict[str, Any]
    path: Path

    def __str__(self) -> str:
        return f"Keras {self.kind} {self.name!r}"


class Flow(NamedTuple):
    """Numbers on their way from an input or a mapping layer."""

    source: Layer
    takes_integers: bool  # Whether the source does.
    changed_by: Layer | None = None

    @property
    def gives_integers(self) -> bool:
        return not self.changed_by and (self.takes_integers or self.source.kind in MAPPERS)


Flows = tuple[Flow, ...]  # All that reach one tensor.
Reference = tuple[str, int, int]  # A layer's name, which call of it, and which of its outputs.


class Graph:
    def __init__(self, model: dict[str, Any], weighted: Collection[Path], version: tuple[int, ...]) -> None:
        """`weighted` has the paths that hold weights. `version` is that of the Keras that saved them."""
        self._weighted, self._version = weighted, version
        self.layers: list[Layer] = []
        self.arrivals: list[tuple[Flow, Layer]] = []  # Each flow from a mapping layer, with each layer that gets it.
        self._members: dict[Layer, list[Layer]] = {}
        self._call(self._layer(model, ()), None)

    def _layer(self, saved: dict[str, Any], path: Path) -> Layer:
        config = saved["config"]
        layer = Layer(saved["class_name"], saved.get("name") or config.get("name", ""), config, path)
        self.layers.append(layer)
        members = config.get("layers")
        if isinstance(members, list) and ("output_layers" in config or layer.kind == "Sequential"):
            self._members[layer] = list(self._members_of(members, path))
        return layer

    def _members_of(self, members: list[dict[str, Any]], path: Path) -> Iterator[Layer]:
        """Groups are numbered by class. Keras 2.13 counts weighted layers twice, and later Keras 2 skips repeats."""
        uses = Counter[str]()
        for member in members:
            kind, name = member["class_name"], member["config"].get("name")
            is_repeat = "shared_object_id" in member and any((x.kind, x.name) == (kind, name) for x in self.layers)
            if is_repeat and (2, 14) <= self._version < (3,):
                yield self._layer(member, (*path, "no group"))
                continue
            yield (layer := self._layer(member, (*path, f"{_snake_case(kind)}_{uses[kind]}".removesuffix("_0"))))
            uses[kind] += 2 if self._version < (2, 14) and self._has_weights(layer) else 1

    def _has_weights(self, layer: Layer) -> bool:
        """Those of a shared layer may be saved under another path. An adapted vocabulary counts as weights."""
        return (
            layer.kind in EMBEDDINGS
            or layer.config.get("vocabulary", ()) is None
            or any(path[: len(layer.path)] == layer.path for path in self._weighted)
            or any(map(self._has_weights, self._members.get(layer, ())))
        )

    def _call(self, layer: Layer, given: Sequence[Flows] | None) -> list[Flows]:
        """The outputs of a layer. The whole model is given nothing."""
        if layer in self._members:
            return self._functional(layer, given) if "output_layers" in layer.config else self._chain(layer, given)
        flows = tuple(dict.fromkeys(flow for flows in given or () for flow in flows))
        if layer.kind == "InputLayer":
            return [flows or (Flow(layer, layer.config.get("dtype") != "string"),)]
        self.arrivals += [(flow, layer) for flow in flows if flow.source.kind in MAPPERS]
        if layer.kind in EMBEDDINGS or layer.config.get("output_mode", "int") != "int":
            return [()]
        integers = bool(flows) and all(flow.gives_integers for flow in flows)
        if not _keeps_values(layer):
            flows = tuple(flow._replace(changed_by=flow.changed_by or layer) for flow in flows)
        if layer.kind in MAPPERS:
            return [(Flow(layer, integers), *(flow for flow in flows if flow.source.kind in MAPPERS))]
        return [flows]

    def _chain(self, model: Layer, given: Sequence[Flows] | None) -> list[Flows]:
        outputs = list(given or [()])
        for member in self._members[model]:
            outputs = outputs if member.kind == "InputLayer" and given else self._call(member, outputs)
        return outputs

    def _functional(self, model: Layer, given: Sequence[Flows] | None) -> list[Flows]:
        config, members = model.config, {member.name: member for member in self._members[model]}
        inputs = [name for name, _, _ in _references(config["input_layers"])]
        known = {(name, 0): self._call(members[name], None) for name in inputs}
        for name, flows in zip(inputs, given, strict=True) if given else ():
            known[name, 0] = [flows]
        nodes = {saved["name"]: saved["inbound_nodes"] for saved in config["layers"]}
        # Versions of Keras number a nested model's calls from 0 or from 1, so go by the order of the numbers.
        numbers = defaultdict[str, set[int]](set)
        for name, number, _ in _references([list(nodes.values()), config["output_layers"]]):
            numbers[name].add(number)

        def arguments(name: str, number: int) -> list[Reference]:
            node = dict(zip(sorted(numbers[name]), nodes[name], strict=True))[number]
            return [reference for reference in _arguments(node, members[name]) if reference[0] in members]

        def flows_of(reference: Reference) -> Flows:
            name, number, output = reference
            if (name, number) not in known:
                known[name, number] = self._call(members[name], list(map(flows_of, arguments(name, number))))
            return known[name, number][output if members[name] in self._members else 0]

        for name in members:  # They are listed inputs first, which keeps the recursion shallow.
            for number in sorted(numbers[name]):
                flows_of((name, number, 0))
        return list(map(flows_of, _references(config["output_layers"])))


def _keeps_values(layer: Layer) -> bool:
    if layer.kind == "Cast":
        return layer.config.get("dtype") in ("int32", "int64")
    return bool(KEEPS_VALUES.fullmatch(layer.config["function"] if layer.kind == "TFOpLambda" else layer.kind))


def _arguments(node: Any, layer: Layer) -> Iterator[Reference]:
    """In the order of the layer's inputs. A nested model whose inputs are a list takes a dictionary by their names."""
    first = node["args"][0] if isinstance(node, dict) and node.get("args") else node
    inputs = layer.config.get("input_layers")
    if isinstance(first, dict) and isinstance(inputs, list | dict):
        names = sorted(inputs) if isinstance(inputs, dict) else [name for name, _, _ in _references(inputs)]
        if first.keys() >= set(names):
            return _references([first[name] for name in names])
    return _references(first if inputs and isinstance(node, dict) else node)


def _references(value: Any) -> Iterator[Reference]:
    """In the order in which Keras flattens a structure."""
    if isinstance(value, dict):
        yield from _references([value[key] for key in sorted(value)])
    elif isinstance(value, list):
        if [type(item) for item in value[:3]] == [str, int, int]:
            yield value[0], value[1], value[2]
        for item in value:
            yield from _references(item)


def _snake_case(name: str) -> str:
    return re.sub(r"(?<=.)(?=[A-Z][a-z])|(?<=[a-z])(?=[A-Z])", "_", re.sub(r"\W", "", name)).lower()
