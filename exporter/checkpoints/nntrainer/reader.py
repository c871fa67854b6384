"""Pairs a `.bin` with its `.ini`, given either one or their directory."""

from dataclasses import replace
from pathlib import PurePosixPath, PureWindowsPath

from kvexport.checkpoints.arrays import RawArray
from kvexport.checkpoints.checkpoint import Checkpoint, Tensor
from kvexport.checkpoints.files import Location
from kvexport.checkpoints.nntrainer.ini import Description, is_description, read_description
from kvexport.checkpoints.nntrainer.weight_file import Contents, locate
from kvexport.checkpoints.options import ReadOptions
from kvexport.checkpoints.vectors import word2vec_binary
from kvexport.errors import CheckpointError, OptionError, UnreachableError
from kvexport.findings import Finding, note


def recognise(source: Location) -> bool:
    if source.is_dir():
        return bool(_descriptions_in(source))
    if is_description(source):
        return True
    # The weights have no signature, so only their name and their neighbours tell.
    is_weights = source.is_file() and source.name.endswith(".bin") and not word2vec_binary.recognise(source)
    return is_weights and bool(_descriptions_in(source.parent))


def read(source: Location, options: ReadOptions) -> Checkpoint:
    if options.shared_weights not in (None, "first", "last"):
        raise OptionError(f"--shared-weights takes first or last, not {options.shared_weights!r}")
    findings: list[Finding] = []
    pairs = _pairs(source, options, findings)
    found: dict[tuple[Location, Contents], Description] = {}
    faults = []
    for description, file in pairs:
        try:
            found.setdefault((file, locate(description, file, options.shared_weights)), description)
        except UnreachableError:
            raise
        except CheckpointError as fault:
            faults.append(fault)
    if not found:
        raise faults[0]
    if len(found) > 1 or (faults and source.is_dir()):
        names = ", ".join(description.model.file.name for description, _ in pairs)
        raise CheckpointError(f"{source}: {names} describe different weights; pass one .bin, and its ini with --ini")
    [((file, contents), description)] = found.items()
    files = [*description.files, file]
    return Checkpoint("NNTrainer model", _tensors(file, contents), files, contents.iteration, findings=findings)


def _pairs(source: Location, options: ReadOptions, findings: list[Finding]) -> list[tuple[Description, Location]]:
    is_weights = source.is_file() and not is_description(source) and not source.name.endswith(".ini")
    if source.is_file() and not is_weights:
        files = [source]
    elif options.ini:
        files = [Location.parse(options.ini)]
    else:
        files = _descriptions_in(source.parent if is_weights else source)
    if not files:
        raise CheckpointError(f"{source}: no NNTrainer .ini describes it; name one with --ini")
    descriptions = [read_description(file, options.encoding) for file in files]
    if not is_weights:
        return [(description, _weights_of(description, findings)) for description in descriptions]
    naming = [description for description in descriptions if source in _named_weights(description)]
    return [(description, source) for description in naming or descriptions]


def _descriptions_in(folder: Location) -> list[Location]:
    return [file for file in folder.children() if file.name.lower().endswith(".ini") and is_description(file)]


def _named_weights(description: Description) -> list[Location]:
    """save_path is often a path on the training machine, so its last part is tried beside the ini too."""
    ini = description.model.file
    saved = PureWindowsPath(description.model.values.get("save_path", ""))  # This takes either kind of slash.
    inside = [] if saved.anchor or ".." in saved.parts else [saved.as_posix()]
    names = [*inside, saved.name, f"{PurePosixPath(ini.name).stem}.bin"]
    return [ini.parent / name for name in names if name not in ("", ".", "..")]


def _weights_of(description: Description, findings: list[Finding]) -> Location:
    ini = description.model.file
    if named := next((file for file in _named_weights(description) if file.is_file()), None):
        return named
    beside = [file for file in ini.parent.children() if file.name.endswith(".bin") and file.is_file()]
    if len(beside) != 1:
        raise CheckpointError(
            f"{ini}: its save_path names no file that is there, and {len(beside)} .bin files lie beside it. "
            "Pass the .bin as the source, and this file with --ini"
        )
    findings.append(note(f"{ini}: its save_path names no file that is there, so {beside[0].name} is read"))
    return beside[0]


def _tensors(file: Location, contents: Contents) -> list[Tensor]:
    tensors = []
    for offset, stored in contents.arrays:
        owner = stored.names[0]
        array = RawArray(owner, file, offset, stored.dtype, stored.shape)
        tensor = Tensor(owner, array.dtype, array.shape, [array.stream()], stored.optimizer, stored.embedding)
        tensors += [tensor, *(replace(tensor, name=name, same_as=owner) for name in stored.names[1:])]
    return tensors
