"""The dynamic embeddings of TensorFlow Recommenders Addons: shards in the bundle, or in files that it marks."""

import re
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal

from kvexport.checkpoints.arrays import table_stream
from kvexport.checkpoints.checkpoint import Checkpoint, Table
from kvexport.checkpoints.entries import Unreadable
from kvexport.checkpoints.file_times import mixed_saves
from kvexport.checkpoints.files import Location
from kvexport.checkpoints.options import ReadOptions
from kvexport.checkpoints.tensorflow import protos
from kvexport.checkpoints.tensorflow.bundle import DTYPES, Bundle
from kvexport.checkpoints.tensorflow.contents import Contents, Pair, common_layout
from kvexport.checkpoints.tensorflow.graph import graph_file, meta_graphs_in
from kvexport.checkpoints.tensorflow.locate import later_than, prefixes_in, step_of
from kvexport.checkpoints.tensorflow.names import OPTIMIZER, VALUE, tf2_optimizer_state
from kvexport.checkpoints.tensorflow.tfra_files import ShardFiles, find_tables
from kvexport.checkpoints.tensorflow.tfra_layout import Layout, open_shards
from kvexport.dtypes import name_of
from kvexport.errors import CheckpointError
from kvexport.findings import hold

DIRECTORY = "TFRADynamicEmbedding"
MARKER = "-shard_upsert_restore"  # In the bundle, in place of a shard that is in files.
SHARD_COUNT = "-prev_global_shard_num"
SLOTS = {"m", "v", "vhat", "accumulator", "accum", "accum_grad", "accum_var", "linear", "momentum", "rms", "mg"}
RESTRICTIONS = ("frequency", "timestamp")  # Tables that a restrict policy keeps beside a variable.

_TF1_SHARD = re.compile(r"(?:(?P<scope>.*)/)?(?P<table>[^/]+)_mht_(?P<shard>\d{1,9})of(?P<count>\d{1,9})(?:_\d+)?")
_TF2_SHARD = re.compile(r"(?P<path>(?:.*/)?tables_of_(?P<name>[^/]+))/(?P<shard>\d{1,9})/\.ATTRIBUTES/table")
_SLOT_SUFFIX = re.compile(rf"{OPTIMIZER}_.+|.*-shadow_.+")
_DIRECTORY = re.compile(rf"{DIRECTORY}(?:-(\d+))?")


@dataclass
class _Variable:
    """What the bundle tells of one of TFRA's variables."""

    leaf: str = ""  # The last component of its name, which the table's name joins to the others with `_`.
    path: str = ""  # In an object-based checkpoint.
    optimizer: bool = False
    count: int = 0
    stems: dict[int, str] = field(default_factory=dict)  # By shard, from 1.


def tables(contents: Contents, tf2_state: Collection[str]) -> list[Table]:
    stems = [stem for stem in contents.stems("-keys") if not contents.why_no_table(stem)]
    in_bundle = _variables(contents, stems, "-keys", tf2_state)
    marked = _variables(contents, contents.stems(MARKER), MARKER, tf2_state)
    directory = _directory_of(contents.prefix)
    in_files = find_tables(directory) if directory else {}
    _check_files(contents, directory, marked, in_files)

    pairs = {name: _take_shards(contents, name, variable) for name, variable in in_bundle.items()}
    # Under Horovod the bundle holds the first rank's rows only.
    in_files = {name: shards for name, shards in in_files.items() if len(shards) > len(pairs.get(name, ()))}
    pairs |= _open_files(contents, in_files, marked)
    if directory and directory.name == DIRECTORY:  # Each save replaces those files, and then writes its index.
        side_files = [file for shards in in_files.values() for shard in shards for file in shard]
        contents.findings += mixed_saves([contents.files[1], *side_files], contents.files[0])
    for name in [name for name in contents.variables if name.endswith((MARKER, SHARD_COUNT)) and marked]:
        del contents.variables[name]
    return _tables(contents, pairs, in_bundle | marked, in_files)


def read_files(directory: Location, only: str | None, options: ReadOptions) -> Checkpoint:
    """Tables from their files alone, though a checkpoint that they were saved with still tells their types."""
    in_files = find_tables(directory, only)
    if not in_files:
        raise CheckpointError(f"{directory} has no pair of TFRA's -keys and -values files")
    contents = Contents(directory, options, {}, [], [])
    beside = prefixes_in(directory.parent) if _DIRECTORY.fullmatch(directory.name) else []
    if owners := [prefix for prefix in beside if _directory_of(prefix) == directory]:
        bundle = Bundle(owners[-1])
        contents = Contents(bundle.prefix, options, bundle.variables, [bundle.index], [])
    marked = _variables(contents, contents.stems(MARKER), MARKER, tf2_optimizer_state(contents.variables))
    entries = _tables(contents, _open_files(contents, in_files, marked), marked, in_files)
    return contents.checkpoint("TFRA table files", entries, step_of(directory))


def _variables(contents: Contents, stems: list[str], suffix: str, tf2_state: Collection[str]) -> dict[str, _Variable]:
    """Groups the shards among `stems` by their table's name."""
    found: dict[str, dict[str, _Variable]] = defaultdict(dict)
    for stem in stems:
        if match := _TF2_SHARD.fullmatch(stem):
            path = re.sub(r"\.([.S])", lambda escape: "/" if escape[1] == "S" else ".", match["name"]).split("/")
            name, shard = "_".join(path), int(match["shard"]) + 1
            variable = _Variable(path[-1], match["path"], optimizer=stem + suffix in tf2_state)
        elif match := _TF1_SHARD.fullmatch(stem):
            name, shard = match["table"], int(match["shard"])
            leaf = re.sub(r"_\d+$", "", (match["scope"] or "").rpartition("/")[2])
            variable = _Variable(leaf, count=int(match["count"]))
        else:
            continue
        variable = found[name].setdefault(variable.path, variable)
        if variable.stems.setdefault(shard, stem) != stem:
            raise CheckpointError(f"{contents.prefix}: two TFRA variables are named {name!r}. Rename one in the model")
    # Layers that were given no name share one; only their paths tell them apart.
    return {
        name if len(same) == 1 else path or name: variable
        for name, same in found.items()
        for path, variable in same.items()
    }


def _take_shards(contents: Contents, name: str, variable: _Variable) -> list[Pair]:
    pairs = [contents.take_pair(stem) for stem in variable.stems.values()]
    if all(keys.rows == 1 for keys, _ in pairs):
        text = f"table {name!r} has one row in each shard, like the placeholders that TFRA's Redis backend saves"
        contents.findings.append(hold(f"{text}. If it lives there, save it with table_store_mode 0", name))
    return pairs


def _directory_of(prefix: Location) -> Location | None:
    matches = (_DIRECTORY.fullmatch(child.name) for child in prefix.parent.children())
    by_step = {int(match[1]) if match[1] else None: match[0] for match in matches if match}
    name = by_step.get(step_of(prefix)) or (by_step.get(None) if len(by_step) == 1 else None)
    return prefix.parent / name if name else None


def _check_files(
    contents: Contents, directory: Location | None, marked: Mapping[str, _Variable], in_files: Collection[str]
) -> None:
    prefix = contents.prefix
    step = step_of(prefix)
    expected = directory or prefix.parent / (DIRECTORY if step is None else f"{DIRECTORY}-{step}")
    for name in (name for name in marked if name not in in_files):
        reason = (
            f"was saved by TFRA's FileSystemSaver, but {expected} does not have its files. "
            "If the saver has a save_path, copy them from there"
        )
        contents.unreadable.append(Unreadable(name, reason, _is_slot(name, marked, marked)))
    if marked and directory and directory.name == DIRECTORY and (later := later_than(prefix)):
        raise CheckpointError(
            f"{directory} is overwritten by every save, so its tables are no longer those of {prefix.name}. "
            f"Export {later[-1].name}"
        )


def _open_files(
    contents: Contents, in_files: Mapping[str, Sequence[ShardFiles]], marked: Mapping[str, _Variable]
) -> dict[str, list[Pair]]:
    recorded = _layouts_in_graph(contents) if in_files else {}
    for name, variable in marked.items():
        # A Keras layer saves an empty [0, dim] placeholder of the values' type beside its variable.
        shadow = contents.variables.get(re.sub(r"params/[^/]+$", "shadow", variable.path) + VALUE)
        if shadow and len(shadow.shape) == 2:
            recorded.setdefault(name, Layout(None, name_of(shadow.dtype), shadow.shape[1]))
    pairs: dict[str, list[Pair]] = {}
    for name, shards in sorted(in_files.items()):  # So that a variable comes before its slots.
        layout = recorded.get(name, Layout())
        if owner := _owner(name, marked, recorded):
            layout = layout.otherwise(recorded[owner])
        elif name.rpartition("_")[2] in RESTRICTIONS and marked.get(name, _Variable()).leaf in RESTRICTIONS:
            layout = layout.otherwise(Layout(None, "int32", 1))
        with contents.setting_aside(name, optimizer=_is_slot(name, marked, in_files)):
            pairs[name] = open_shards(name, shards, layout, contents.options, contents.findings)
        contents.files += (file for shard in shards for file in shard)
    return pairs


def _layouts_in_graph(contents: Contents) -> dict[str, Layout]:
    file = graph_file(contents.prefix)
    if not file.is_file():
        return {}
    contents.files.append(file)
    layouts = {}
    for meta_graph in meta_graphs_in(file):
        for node in meta_graph.graph.nodes:
            if node.op.endswith(b"TableOfTensors") and (match := _TF1_SHARD.fullmatch(protos.text(node.name))):
                attributes = {attribute.name: attribute.value for attribute in node.attributes}
                if {b"key_dtype", b"value_dtype", b"value_shape"} <= attributes.keys():
                    key, value = (DTYPES.get(attributes[name].dtype) for name in (b"key_dtype", b"value_dtype"))
                    shape = protos.shape_of(attributes[b"value_shape"])
                    layouts[match["table"]] = Layout(key, value, shape[0] if len(shape) == 1 else None)
    return layouts


def _owner(name: str, variables: Mapping[str, _Variable], others: Collection[str]) -> str | None:
    """The table of which this one is an optimizer slot. `uid_2` and `uid_linear` are no slots of `uid`."""
    variable = variables.get(name, _Variable())
    for owner in sorted((other for other in others if name.startswith(f"{other}_")), key=len, reverse=True):
        if variable.optimizer or variable.leaf in SLOTS or _SLOT_SUFFIX.fullmatch(name.removeprefix(f"{owner}_")):
            return owner
    return None


def _is_slot(name: str, variables: Mapping[str, _Variable], others: Collection[str]) -> bool:
    return variables.get(name, _Variable()).optimizer or _owner(name, variables, others) is not None


def _tables(
    contents: Contents,
    pairs: Mapping[str, Sequence[Pair]],
    variables: Mapping[str, _Variable],
    in_files: Collection[str],
) -> list[Table]:
    found, faulty = [], {item.name for item in contents.unreadable}
    for name in sorted(pairs.keys() - faulty):
        optimizer = _is_slot(name, variables, pairs.keys() | faulty)
        with contents.setting_aside(name, optimizer=optimizer):
            if name not in in_files:
                contents.require_all(name, variables[name].stems, first=1, count=variables[name].count)
            layout = common_layout(name, pairs[name])
            # A file saved in append mode can repeat a key, and TFRA loads it from front to back.
            keep: Literal["last"] | None = "last" if name in in_files else None
            streams = [replace(table_stream(*shard), keep=keep) for shard in pairs[name]]
            found.append(Table(name, *layout, streams, optimizer))
    return found
