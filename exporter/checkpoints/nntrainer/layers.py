"""For each type of layer: the weights that it saves, in order, and the shapes that it puts out."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Literal, NamedTuple

from kvexport.checkpoints.columns.text import quoted
from kvexport.checkpoints.nntrainer.ini import Section, Shape

MAX_OUTPUTS = 1 << 16


class Weight(NamedTuple):
    name: str
    shape: tuple[int, ...]
    # Which type it is saved in. Some layers never pass the model's on to their weights, which stay "fp32".
    precision: Literal["weight", "activation", "fp32"] = "weight"
    trained: bool = True


class Built(NamedTuple):
    outputs: Sequence[Shape]
    weights: Sequence[Weight] = ()


def build(layer: Section, inputs: Sequence[Shape]) -> Built:
    kind = layer.text("type")
    if kind not in _BUILDERS:
        raise layer.fault(
            f"has the type {quoted(kind)}, whose weights are not known here, so nothing after it can be located. "
            "Save the model as safetensors instead"
        )
    if not inputs and kind != "weight":
        raise layer.fault("has neither input_shape nor a layer before it")
    if layer.flag("distribute"):
        (row, *_), weights = _BUILDERS[kind](layer, [inputs[0]._replace(height=1)] if inputs else [])
        built = Built([row._replace(height=inputs[0].height) if inputs else row], _as_fp32(weights))
    else:
        built = _BUILDERS[kind](layer, inputs)
    if not all(0 < size < 1 << 48 for shape in built.outputs[:1] for size in shape):
        raise layer.fault(f"would put out the impossible shape {list(built.outputs[0])}")
    if layer.flag("flatten") and not layer.flag("distribute"):
        return built._replace(outputs=[Shape(1, 1, math.prod(built.outputs[0]))])
    return built


def _as_fp32(weights: Sequence[Weight]) -> list[Weight]:
    return [weight._replace(precision="fp32") for weight in weights]


def _biases(layer: Section, *biases: Weight) -> list[Weight]:
    return [] if layer.flag("disable_bias") else list(biases)


def _fully_connected(layer: Section, inputs: Sequence[Shape]) -> Built:
    width, unit = inputs[0].width, layer.number("unit")
    weights = [Weight("weight", (width, unit)), *_biases(layer, Weight("bias", (unit,), "activation"))]
    if "lora_rank" in layer.values:
        rank = layer.number("lora_rank")
        weights += [Weight("loraA", (width, rank)), Weight("loraB", (rank, unit))]
    return Built([inputs[0]._replace(width=unit)], weights)


def _embedding(layer: Section, inputs: Sequence[Shape]) -> Built:
    dim = layer.number("out_dim")
    return Built([Shape(1, inputs[0].width, dim)], [Weight("Embedding", (layer.number("in_dim"), dim))])


def _batch_normalization(layer: Section, inputs: Sequence[Shape]) -> Built:
    shape = (inputs[0].along(layer.axes("axis", 1 if inputs[0].channels > 1 else 3)[0]),)
    statistics = [Weight(name, shape, trained=False) for name in ("moving_mean", "moving_variance")]
    return Built(inputs[:1], [*statistics, Weight("gamma", shape), Weight("beta", shape)])


def _layer_normalization(layer: Section, inputs: Sequence[Shape]) -> Built:
    shape = tuple(inputs[0].along(axis) for axis in sorted(set(layer.axes("axis"))))
    return Built(inputs[:1], [Weight("gamma", shape), Weight("beta", shape)])


def _padding(layer: Section, sizes: Sequence[int], spans: Sequence[int], strides: Sequence[int]) -> list[int]:
    """The total along each axis."""
    mode = layer.text("padding", "valid")
    if mode == "valid":
        return [0] * len(sizes)
    if mode in ("same", "causal"):
        axes = zip(sizes, spans, strides, strict=True)
        return [max(0, (size - 1) // stride * stride + span - size) for size, span, stride in axes]
    given, sides = layer.numbers("padding", least=0), 2 * len(sizes)
    if sides % len(given):
        raise layer.fault(f"has {len(given)} numbers for its padding")
    each = [amount for amount in given for _ in range(sides // len(given))]
    return [before + after for before, after in zip(each[::2], each[1::2], strict=True)]


def _slide(layer: Section, sizes: Sequence[int], spans: Sequence[int], strides: Sequence[int]) -> list[int]:
    """How many places a window takes along each axis."""
    axes = zip(sizes, _padding(layer, sizes, spans, strides), spans, strides, strict=True)
    return [(size + padding - span) // stride + 1 for size, padding, span, stride in axes]


def _filters(layer: Section, source: Shape, kernel: Sequence[int]) -> list[Weight]:
    count = layer.number("filters")
    return [Weight("filter", (count, source.channels, *kernel)), *_biases(layer, Weight("bias", (count,)))]


def _spans(layer: Section) -> list[int]:
    pairs = zip(layer.pair("kernel_size"), layer.pair("dilation", "1,1"), strict=True)
    return [(size - 1) * dilation + 1 for size, dilation in pairs]


def _conv2d(layer: Section, inputs: Sequence[Shape]) -> Built:
    area = _slide(layer, inputs[0][1:], _spans(layer), layer.pair("stride", "1,1"))
    return Built([Shape(layer.number("filters"), *area)], _filters(layer, inputs[0], layer.pair("kernel_size")))


def _conv1d(layer: Section, inputs: Sequence[Shape]) -> Built:
    kernel = layer.number("kernel_size")
    span = (kernel - 1) * layer.number("dilation", 1) + 1
    [width] = _slide(layer, [inputs[0].width], [span], [layer.number("stride", 1)])
    return Built([Shape(layer.number("filters"), 1, width)], _filters(layer, inputs[0], (1, kernel)))


def _conv2d_transpose(layer: Section, inputs: Sequence[Shape]) -> Built:
    sizes, kernel, strides = inputs[0][1:], layer.pair("kernel_size"), layer.pair("stride", "1,1")
    spans = _spans(layer)
    axes = zip(sizes, strides, _padding(layer, sizes, spans, strides), strict=True)
    area = [(size - 1) * stride + spans[0] - padding for size, stride, padding in axes]  # Its height, on both axes.
    return Built([Shape(layer.number("filters"), *area)], _as_fp32(_filters(layer, inputs[0], kernel)))


def _pooling2d(layer: Section, inputs: Sequence[Shape]) -> Built:
    if layer.text("pooling", "").startswith("global"):
        return Built([Shape(inputs[0].channels, 1, 1)])
    area = _slide(layer, inputs[0][1:], layer.pair("pool_size"), layer.pair("stride", "1,1"))
    return Built([Shape(inputs[0].channels, *area)])


def _recurrent(layer: Section, inputs: Sequence[Shape], *, gates: int, typed: bool = False, outputs: int = 1) -> Built:
    unit = layer.number("unit")
    biases = ("bias_h",) if layer.flag("integrate_bias") else ("bias_ih", "bias_hh")
    weights = [Weight("weight_ih", (inputs[0].width, gates * unit)), Weight("weight_hh", (unit, gates * unit))]
    weights += _biases(layer, *(Weight(name, (gates * unit,)) for name in biases))
    if layer.flag("bidirectional"):
        weights += [weight._replace(name=f"reverse_{weight.name}") for weight in weights]
        unit *= 2
    output = Shape(1, inputs[0].height if layer.flag("return_sequences") else 1, unit)
    return Built([output] * outputs, weights if typed else _as_fp32(weights))


def _multi_head_attention(layer: Section, inputs: Sequence[Shape]) -> Built:
    if len(inputs) < 3:
        raise layer.fault("needs three inputs: query, key and value")
    query, key, value = inputs[:3]
    heads = layer.number("num_heads", 1)
    key_dim = layer.number("projected_key_dim", query.width // heads)
    value_dim = layer.number("projected_value_dim", key_dim)
    width = layer.number("output_shape", query.width)
    projections = {
        "query_fc": (query.width, heads * key_dim),
        "key_fc": (key.width, heads * key_dim),
        "value_fc": (value.width, heads * value_dim),
        "fc": (heads * value_dim, width),
    }
    weights = []
    for name, shape in projections.items():
        weights += [Weight(f"{name}_weight", shape), *_biases(layer, Weight(f"{name}_bias", shape[1:]))]
    return Built([query._replace(width=width)], weights)


def _centroid_knn(layer: Section, inputs: Sequence[Shape]) -> Built:
    classes = layer.number("num_class")
    shapes = {"map": (classes, math.prod(inputs[0])), "num_samples": (classes,)}
    return Built([Shape(1, 1, classes)], [Weight(name, shape, "fp32", False) for name, shape in shapes.items()])


def _weight(layer: Section, inputs: Sequence[Shape]) -> Built:
    shape = layer.numbers("dim")
    while len(shape) > 1 and shape[0] == 1:
        del shape[0]
    return Built(layer.shapes("dim"), [Weight(layer.values.get("weight_name", "weight"), tuple(shape))])


def _flatten(layer: Section, inputs: Sequence[Shape]) -> Built:
    first, last = layer.axes("start_dimension", 1)[0], layer.axes("end_dimension", 3)[0]
    kept = Shape(*(1 if first <= axis <= last else size for axis, size in enumerate(inputs[0], 1)))
    return Built([kept.resized(last, math.prod(inputs[0][first - 1 : last]))])


def _reshape(layer: Section, inputs: Sequence[Shape]) -> Built:
    if "-1" in layer.text("target_shape"):
        return Built([Shape(1, 1, math.prod(inputs[0]))])
    return Built(layer.shapes("target_shape"))


def _permute(layer: Section, inputs: Sequence[Shape]) -> Built:
    if sorted(axes := layer.axes("direction")) != [1, 2, 3]:
        raise layer.fault("needs a direction that names each of the axes 1, 2 and 3")
    return Built([Shape(*map(inputs[0].along, axes))])


def _concat(layer: Section, inputs: Sequence[Shape]) -> Built:
    axis = layer.axes("axis", 3 if inputs[0].channels > 1 else 1)[0]
    return Built([inputs[0].resized(axis, sum(shape.along(axis) for shape in inputs))])


def _split(layer: Section, inputs: Sequence[Shape]) -> Built:
    axis = layer.axes("axis")[0]
    parts = layer.number("split_number", inputs[0].along(axis))
    return Built([inputs[0].resized(axis, inputs[0].along(axis) // parts)] * min(parts, MAX_OUTPUTS))


def _reduce(layer: Section, inputs: Sequence[Shape]) -> Built:
    return Built([inputs[0].resized(layer.axes("axis")[0], 1)])


def _upsample2d(layer: Section, inputs: Sequence[Shape]) -> Built:
    taller, wider = layer.pair("kernel_size")
    return Built([Shape(inputs[0].channels, inputs[0].height * taller, inputs[0].width * wider)])


_SHAPE_KEEPING = (
    "activation add addition attention cast channel_shuffle constant_derivative cos cross cross_sigmoid "
    "cross_softmax divide dropout kld mse multiply negative positional_encoding pow preprocess_flip "
    "preprocess_l2norm preprocess_translate sin sqrt subtract tan"
)
_BUILDERS: dict[str, Callable[[Section, Sequence[Shape]], Built]] = {
    **dict.fromkeys(_SHAPE_KEEPING.split(), lambda layer, inputs: Built(inputs[:1])),
    **dict.fromkeys(("input", "identity"), lambda layer, inputs: Built(inputs)),
    "multiout": lambda layer, inputs: Built([inputs[0]] * MAX_OUTPUTS),
    "matmul": lambda layer, inputs: Built([inputs[0]._replace(width=inputs[-1].width)]),
    "batch_normalization": _batch_normalization,
    "centroid_knn": _centroid_knn,
    "concat": _concat,
    "conv1d": _conv1d,
    "conv2d": _conv2d,
    "conv2dtranspose": _conv2d_transpose,
    "embedding": _embedding,
    "flatten": _flatten,
    "fully_connected": _fully_connected,
    "gru": partial(_recurrent, gates=3),
    "grucell": partial(_recurrent, gates=3),
    "layer_normalization": _layer_normalization,
    "lstm": partial(_recurrent, gates=4, typed=True),
    "lstmcell": partial(_recurrent, gates=4, typed=True, outputs=2),
    "multi_head_attention": _multi_head_attention,
    "permute": _permute,
    "pooling2d": _pooling2d,
    "reduce_mean": _reduce,
    "reduce_sum": _reduce,
    "reshape": _reshape,
    "rnn": partial(_recurrent, gates=1),
    "rnncell": partial(_recurrent, gates=1),
    "split": _split,
    "upsample2d": _upsample2d,
    "weight": _weight,
}
