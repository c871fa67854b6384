"""What a variable's name tells: whose state it is, which part of a table, and what people call it."""

import re
from collections import Counter
from collections.abc import Collection, Mapping

from kvexport.checkpoints.tensorflow import protos
from kvexport.checkpoints.tensorflow.bundle import Variable
from kvexport.dtypes import STRING
from kvexport.findings import Finding, note

OBJECT_GRAPH = "_CHECKPOINTABLE_OBJECT_GRAPH"
ATTRIBUTES = "/.ATTRIBUTES/"
VALUE = f"{ATTRIBUTES}VARIABLE_VALUE"
SLOT = "/.OPTIMIZER_SLOT/"

# The default names of the optimizers of TensorFlow, its add-ons and DeepRec.
OPTIMIZER = (
    r"(?:(?:Lazy|Proximal|Rectified)?(?:Ada(?:m|Max|grad|delta|factor|Belief)[A-Za-z0-9]*)|Nadam|Ftrl[A-Z0-9]*|"
    r"RMS[pP]rop|Momentum[A-Z]?|SGDW?|(?:Proximal)?GradientDescent|LAMB|Lion|Yogi|NovoGrad)(?:_\d+)*"
)
_TF1_STATE = re.compile(rf"(?:^|/){OPTIMIZER}/|/(?:{OPTIMIZER}|adam_[mv])$|(?:^|/)beta[12]_power(?:_\d+)?$")
_AVERAGE = re.compile(r"average|avg|ema(?![a-z])", re.IGNORECASE)  # Averaged weights are what people serve.
_KERAS_OPTIMIZER = re.compile(r"(.+)/(?:_iterations|_learning_rate|_current_learning_rate)" + re.escape(VALUE))
_PART = re.compile(r"(.*)/part_(\d{1,9})(/.*)?", re.DOTALL)


def split_part(name: str) -> tuple[str, int | None]:
    """`X/part_3/Adam` is part 3 of `X/Adam`."""
    match = _PART.fullmatch(name)
    return (match[1] + (match[3] or ""), int(match[2])) if match else (name, None)


def owner_of(name: str, names: Collection[str]) -> str | None:
    """The variable that a slot or a moving average shadows: the longest run of its path that names another."""
    if SLOT in name:
        return name.partition(SLOT)[0] + VALUE
    path = name.split("/")[:-1]
    # Optimizers may put their scope in front; other code does not.
    starts = range(len(path)) if _TF1_STATE.search(name) else [0]
    return next((owner for start in starts if (owner := "/".join(path[start:])) in names), None)


def tf1_optimizer_state(shapes: Mapping[str, tuple[int, ...]], findings: list[Finding]) -> set[str]:
    """Nothing marks it, so go by the optimizers' names, and by slots being named and shaped after their variable."""
    known = {name for name in shapes if _TF1_STATE.search(name)}
    guessed = [
        name
        for name, shape in shapes.items()
        if name not in known
        and shapes.get(name.rpartition("/")[0]) == shape
        and not _AVERAGE.search(name.rpartition("/")[2])
    ]
    if guessed:
        why = "being named and shaped after another variable. --with-optimizer exports it"
        findings.append(note(f"{listed(guessed)}: taken for optimizer state, {why}"))
    return known.union(guessed)


def tf2_optimizer_state(names: Collection[str]) -> set[str]:
    """Slots, and what lies below an optimizer, except the model's own weights, which Keras 3 may save there."""
    optimizers = {match[1] for name in names if (match := _KERAS_OPTIMIZER.fullmatch(name))}
    optimizers |= {name.partition(SLOT)[2].partition(ATTRIBUTES)[0].rpartition("/")[0] for name in names}

    def is_state(name: str) -> bool:
        path = name.partition(ATTRIBUTES)[0].split("/")
        if "_trainable_variables" in path:
            return False
        return "optimizer" in path[:-1] or any("/".join(path[:depth]) in optimizers for depth in range(1, len(path)))

    return {name for name in names if SLOT in name or (ATTRIBUTES in name and is_state(name))}


def own_names(graph: Variable | None) -> dict[str, str]:
    """The names that variables had in the program, by their keys in an object-based checkpoint. Many repeat."""
    if graph is None or (graph.dtype, graph.shape) != (STRING, ()):
        return {}
    objects = protos.parse("ObjectGraph", graph.load().item(), f"{graph.file}: the object graph").objects
    return {
        protos.text(value.checkpoint_key): protos.text(value.full_name) for node in objects for value in node.values
    }


def short_names(names: Collection[str], own: Mapping[str, str]) -> dict[str, str]:
    """For each object-based name, the variable's own if that is its alone, else its path."""
    paths = {name: name.removesuffix(VALUE) for name in names if name.endswith(VALUE)}
    uses = Counter([*names, *paths.values(), *(own.get(name) for name in paths)])
    telling = {name for name in paths if own.get(name, "") not in ("", "Variable") and uses[own[name]] == 1}
    return {name: own[name] if name in telling else path for name, path in paths.items() if path not in names}


def listed(names: Collection[str]) -> str:
    shown = sorted(names)[:5]
    return ", ".join(map(repr, shown)) + (f" and {len(names) - len(shown)} more" if len(names) > len(shown) else "")
