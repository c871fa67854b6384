"""Which checkpoint a path means. Recognising every source runs this, so it imports nothing heavy."""

import re

from kvexport.checkpoints.files import Location
from kvexport.errors import CheckpointError
from kvexport.findings import Finding, note

TABLE_MAGIC = bytes.fromhex("57fb808b247547db")
FOOTER_BYTES = 48
STATE_FILE = "checkpoint"
STATE_BYTES = 4096  # Enough for its first line, which names the newest checkpoint.
SAVED_MODEL = "saved_model.pb"

_DATA_FILE = re.compile(r"(.+)\.data-\d{5,}-of-\d{5,}")
_MEMBER = re.compile(r"(.+)\.(?:index|meta|data-\d{5,}-of-\d{5,})")
_STEP = re.compile(r"(.*)-(\d{1,18})")
_V1_NAME = re.compile(r".*(?:-\d{5}-of-\d{5}|\.ckpt(?:-\d+)?)")


def suffixed(prefix: Location, suffix: str) -> Location:
    return prefix.parent / (prefix.name + suffix)


def step_of(prefix: Location) -> int | None:
    match = _STEP.fullmatch(prefix.name)
    return int(match[2]) if match else None


def prefixes_in(directory: Location) -> list[Location]:
    """The checkpoints of which the directory holds an index or a data file, by step."""
    files = directory.children() if directory.is_dir() else []
    names = {match[1] for file in files if (match := _DATA_FILE.fullmatch(file.name))}
    indexes = {file.name.removesuffix(".index"): file for file in files if file.name.endswith(".index")}
    names |= {name for name, file in indexes.items() if name not in names and _is_table(file)}
    # DeepRec's lists of rows on SSD are bundles too.
    prefixes = (directory / name for name in names if name.strip(".") and not name.endswith("-ssd_record"))
    return sorted(prefixes, key=lambda prefix: (step_of(prefix) or 0, prefix.name))


def run_directory(source: Location) -> Location | None:
    """The directory to choose a checkpoint from, unless the source names one checkpoint."""
    if source.name in (STATE_FILE, SAVED_MODEL) and source.is_file():
        source = source.parent
    if not source.is_dir():
        return None
    return next((place for place in (source, source / "variables") if prefixes_in(place)), None)


def named_prefix(source: Location) -> Location | None:
    """The checkpoint that the source is the prefix of, or a file of."""
    member = _MEMBER.fullmatch(source.name)
    if member or not _exists(source) or (source.name and suffixed(source, ".index").is_file()):
        found = {prefix.name: prefix for prefix in prefixes_in(source.parent)}
        return found.get(source.name) or (found.get(member[1]) if member else None)
    return None


def why_unreadable(source: Location) -> str | None:
    """For something of TensorFlow's that holds no bundle."""
    if source.is_dir():
        files = [file for file in source.children() if _V1_NAME.fullmatch(file.name)]
    elif source.is_file() or not source.parent.is_dir():
        files = [source]
    else:
        files = [file for file in source.parent.children() if file.name.startswith(f"{source.name}-00000-of-")]
    if old := next(filter(_is_table, files), None):
        return (
            f"{old} is a checkpoint in the V1 format of TensorFlow 0.11 and older, which is not supported. To "
            "convert it, restore it with tf.compat.v1.train.Saver and save it again with write_version=2"
        )
    if (source if source.name == SAVED_MODEL else source / SAVED_MODEL).is_file():
        return f"{source}: nothing to export, as this SavedModel has no variables/variables.index. Copy all of it"
    return None


def newest_in(directory: Location, findings: list[Finding]) -> Location:
    """The checkpoint that the state file names, as TensorFlow would choose; else the one of the highest step."""
    prefixes = prefixes_in(directory)
    indexed = [prefix for prefix in prefixes if suffixed(prefix, ".index").is_file()] or prefixes
    state, stated = directory / STATE_FILE, stated_prefix(directory)
    if stated is not None and stated in prefixes:
        if later := later_than(stated):
            findings.append(note(f"{state} names {stated.name}, so the later {later[-1].name} is not read"))
        return stated
    if len({_series(prefix) for prefix in indexed}) > 1:
        names = ", ".join(prefix.name for prefix in indexed[-10:])
        raise CheckpointError(f"{directory} holds several checkpoints ({names}); pass the prefix of one")
    if state.is_file():
        findings.append(note(f"{state} names no checkpoint that is there; reading {indexed[-1].name}"))
    return indexed[-1]


def later_than(prefix: Location) -> list[Location]:
    """The checkpoints that the same run saved after this one."""
    series = [other for other in prefixes_in(prefix.parent) if _series(other) == _series(prefix)]
    return series[series.index(prefix) + 1 :]


def stated_prefix(directory: Location) -> Location | None:
    """What the state file names, looked for in its own directory: its paths go stale when that is copied."""
    from google.protobuf import text_format

    from kvexport.checkpoints.tensorflow import protos

    lines = (directory / STATE_FILE).head(STATE_BYTES).decode("utf-8-sig", "replace").splitlines()
    line = next((line for line in lines if line.lstrip().startswith("model_checkpoint_path")), "")
    try:
        path = text_format.Parse(line, protos.new("State")).model_checkpoint_path
        return directory / re.split(r"[/\\]", protos.text(path))[-1] if path else None
    except (text_format.ParseError, ValueError):
        return None


def _exists(source: Location) -> bool:
    return source.is_file() or source.is_dir()


def _series(prefix: Location) -> str:
    match = _STEP.fullmatch(prefix.name)
    return match[1] if match else prefix.name


def _is_table(file: Location) -> bool:
    size = len(TABLE_MAGIC)
    return file.is_file() and file.size >= FOOTER_BYTES and file.read(file.size - size, size) == TABLE_MAGIC
