"""The model's graph: the order in which NNTrainer saves the layers, and the shapes that flow between them."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from kvexport.checkpoints.columns.text import quoted
from kvexport.checkpoints.nntrainer.ini import Description, Section, Shape
from kvexport.checkpoints.nntrainer.layers import Weight, build


class Connection(NamedTuple):
    layer: str
    output: int = 0


def weights_in_order(description: Description) -> Iterator[tuple[Section, Weight]]:
    inputs = _inputs(description)
    outputs: dict[str, Sequence[Shape]] = {}
    for name in _sorted(inputs):
        layer = description.layers[name]
        for source in inputs[name]:
            if source.layer not in outputs:
                raise layer.fault(f"and {quoted(source.layer)} are in a cycle, so the layers have no order")
            if source.output >= len(outputs[source.layer]):
                raise layer.fault(f"takes output {source.output} of {quoted(source.layer)}, which has no such output")
        shapes = [outputs[source.layer][source.output] for source in inputs[name]]
        if not shapes and "input_shape" in layer.values:
            shapes = layer.shapes("input_shape")
        outputs[name], weights = build(layer, shapes)
        yield from ((layer, weight) for weight in weights)


def _inputs(description: Description) -> dict[str, list[Connection]]:
    inputs: dict[str, list[Connection]] = {}
    for name, layer in description.layers.items():
        sources = []
        for item in layer.items("input_layers"):
            parts = re.fullmatch(r"([^()]+?)\s*(?:\(([0-9]{1,9})\))?", item)
            if not parts or parts[1] not in description.layers:
                raise layer.fault(f"takes its input from {quoted(item)}, which is not a layer")
            sources.append(Connection(parts[1], int(parts[2] or 0)))
        if inputs and not sources and "input_shape" not in layer.values and layer.text("type") != "weight":
            sources = [Connection(next(reversed(inputs)))]
        inputs[name] = sources
    return inputs


def _sorted(inputs: dict[str, list[Connection]]) -> list[str]:
    """NNTrainer's own topological sort, which puts parallel branches last-declared first."""
    consumers = _consumers(inputs)
    finished, seen = [], set()
    path: list[tuple[str, Iterator[str]]] = [("", iter(inputs))]
    while path:
        following = next((name for name in path[-1][1] if name not in seen), None)
        if following is None:
            finished.append(path.pop()[0])
        else:
            seen.add(following)
            path.append((following, iter(consumers[following])))
    return finished[-2::-1]


def _consumers(inputs: dict[str, list[Connection]]) -> dict[str, list[str]]:
    """In the order of the walk. An output with several consumers reaches them through a node next to its layer."""
    places = {name: place for place, name in enumerate(inputs)}
    uses = Counter(source for sources in inputs.values() for source in sources)
    first_use = {source: rank for rank, source in enumerate(uses)}
    ranked: dict[str, list[tuple[int, int, int, str]]] = {name: [] for name in inputs}
    for name, sources in inputs.items():
        for source in sources:
            via = source.layer if uses[source] > 1 else name
            ranked[source.layer].append((places[via], first_use[source], places[name], name))
    return {name: [entry[-1] for entry in sorted(entries)] for name, entries in ranked.items()}
