"""The key maps that the user states, with --keys and its companions, laid over those that a checkpoint records."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cache, partial

from kvexport.checkpoints.checkpoint import Checkpoint, SavedKeyMap, Table, Tensor
from kvexport.checkpoints.files import Location
from kvexport.checkpoints.options import GivenIds, ReadOptions
from kvexport.checkpoints.vocabularies.sources import IdFile, IdSource, differ, directory_of, files_named, saved_in
from kvexport.errors import CheckpointError, OptionError
from kvexport.findings import Finding, hold, note, to_paste
from kvexport.format.fallbacks import FixedRow
from kvexport.rules import Rule, RuleSpec, matches, parse_rules, rule_for

_MOST_PADDING = 1024  # Rows by which a model rounds its vocabulary up, or else a twentieth of them.


def stated_files(options: ReadOptions, source: Location) -> list[Location]:
    """The files of ids in a directory, which must not be mistaken for its checkpoint."""
    rules = options.key_rules() if source.is_dir() else []
    files = (file.location for rule in rules for file in files_named(rule.value, [source]))
    return [file for file in files if file.parent == source]


def apply_keys(checkpoint: Checkpoint, sources: Sequence[Location], options: ReadOptions) -> None:
    """A relative path that the working directory lacks is looked for beside each of `sources`."""
    rules = options.key_rules()
    if not rules:
        return
    from kvexport.checkpoints.columns.keys import stated_key_type  # Late, as these need pyarrow.
    from kvexport.checkpoints.vocabularies import opening, reading

    readings_of = cache(lambda source, height: opening.readings_of(source, checkpoint, options.encoding, height))
    homes = list(dict.fromkeys(map(directory_of, sources)))
    targets = _targets(checkpoint, rules)
    first_rows = _row_rules(options.first_row, "--first-row", [(n, m.name, m.short_name) for n, m, _ in targets])
    vocabularies: dict[object, Table] = {}
    stated = []
    for name, matrix, text in targets:
        source, names = _find(checkpoint, text, homes), (name, matrix.name, matrix.short_name)
        first_row = int(rule.value) if (rule := rule_for(first_rows, *names)) else None
        flag = partial(_flag, matrix.short_name or name, text, source)
        ids = reading.settled(readings_of(source, matrix.shape[0]), matrix, first_row, flag)
        key_type = stated_key_type(options, *names)
        if (identity := (source, ids.selector, ids.first_row, key_type)) not in vocabularies:
            vocabularies[identity] = ids.vocabulary(key_type, checkpoint.findings).table(f"--keys {name}")
        if isinstance(source, IdFile):
            checkpoint.id_files = list(dict.fromkeys([*checkpoint.id_files, *source.files(), *ids.added_from]))
            checkpoint.findings += [doubt._replace(entry=matrix.name) for doubt in ids.sheet.doubts()]
        if ids.is_padded and ids.length < matrix.shape[0]:
            checkpoint.findings.append(_padding(ids.sheet.origin, ids.length, matrix))
        table, fallback = vocabularies[identity], None if ids.unknown_row is None else FixedRow(ids.unknown_row)
        stated.append(SavedKeyMap(name, matrix.name, table, fallback, table.key_type, _origin(source)))
    taken = {key_map.name for key_map in stated}
    kept = [key_map for key_map in checkpoint.key_maps if not taken & {key_map.name, key_map.matrix}]
    checkpoint.key_maps = [*kept, *stated]


def apply_unknown_rows(checkpoint: Checkpoint, options: ReadOptions) -> None:
    matrices = matrices_of(checkpoint)

    def names(key_map: SavedKeyMap) -> tuple[str | None, ...]:
        return key_map.name, key_map.matrix, matrices[key_map.matrix].short_name

    listed = [names(key_map) for key_map in checkpoint.key_maps if key_map.vocabulary]
    rules = _row_rules(options.unknown_row, "--unknown-row", listed)

    def with_row(key_map: SavedKeyMap) -> SavedKeyMap:
        rule = rule_for(rules, *names(key_map)) if rules and key_map.vocabulary else None
        if rule is None:
            return key_map
        if int(rule.value) >= (rows := matrices[key_map.matrix].shape[0]):
            raise CheckpointError(f"--unknown-row is {rule.value}, but {key_map.matrix!r} has rows 0 to {rows - 1}")
        return replace(key_map, fallback=FixedRow(int(rule.value)))

    checkpoint.key_maps = [with_row(key_map) for key_map in checkpoint.key_maps]


def matrices_of(checkpoint: Checkpoint) -> dict[str, Tensor]:
    return {entry.name: entry for entry in checkpoint.entries if isinstance(entry, Tensor) and len(entry.shape) == 2}


def _targets(checkpoint: Checkpoint, rules: Sequence[Rule]) -> list[tuple[str, Tensor, str]]:
    """The name, matrix and source of each map to make. A rule may also name a recorded map, which keeps its name."""
    matrices = matrices_of(checkpoint)
    globs, sources = [rule.glob for rule in rules], [rule.value for rule in rules]
    named = [
        (matrix, (name, matrix.short_name))
        for name, matrix in matrices.items()
        if name in globs or not (matrix.optimizer or name in sources)
    ]
    recorded = [(matrices[key_map.matrix], key_map.name) for key_map in checkpoint.key_maps]
    known = [name for _, names in named for name in names] + [name for _, name in recorded]
    for glob in globs:
        if not matches(glob or "", *known):
            shown = [matrix.short_name or matrix.name for matrix, _ in named[:10]]
            raise CheckpointError(
                f"--keys {glob!r} matches no matrix. "
                + (f"The checkpoint has {shown}; `kvexport inspect` lists all" if shown else "The checkpoint has none")
            )
    targets = [(matrix.name, matrix, rule.value) for matrix, names in named if (rule := rule_for(rules, *names))]
    taken = {name for name, _, _ in targets}
    return targets + [
        (name, matrix, rule.value)
        for matrix, name in recorded
        if matrix.name not in taken and (rule := rule_for(rules, name))
    ]


def _row_rules(spec: RuleSpec, flag: str, names: Sequence[tuple[str | None, ...]]) -> list[Rule]:
    rules = parse_rules(spec, flag)
    for glob, value in rules:
        if not value.isdecimal():
            raise OptionError(f"{flag} takes GLOB=N, a row number from 0, not {value!r}")
        if not any(matches(glob or "*", *some) for some in names):
            raise CheckpointError(f"{flag} {glob or value!r} matches no matrix that has a vocabulary; pass --keys")
    return rules


def _find(checkpoint: Checkpoint, source: str, homes: Sequence[Location]) -> IdSource:
    if found := source if isinstance(source, GivenIds) else saved_in(checkpoint, source):
        return found
    files = files_named(source, homes)
    if not files:
        shown = source if (place := Location.parse(source)).is_local else str(place)
        raise CheckpointError(
            f"--keys: {shown!r} is neither a tensor of the checkpoint nor a file. "
            f"A relative path is looked for in the working directory, then in {homes[0]}"
        )
    for other in files[1:]:
        if differ(files[0], other):
            raise CheckpointError(
                f"--keys: {source!r} could be {files[0].location} or {other.location}, which differ. "
                "Give the whole path of the one that is meant"
            )
    return files[0]


def _origin(source: IdSource) -> str:
    """An erasure finds by this the tensor that lists the ids."""
    if isinstance(source, IdFile):
        return ":".join(filter(None, (source.location.name, source.selector)))
    return "Python" if isinstance(source, GivenIds) else source.name


def _flag(name: str, text: str, source: IdSource, selector: str) -> str:
    if isinstance(source, GivenIds):
        return "passing a plain list or dict that"
    place = text.removesuffix(f":{source.selector}") if Location.parse(text).is_local else "URL"
    return to_paste("--keys", f"{name}={place}:{selector}")


def _padding(origin: str, tokens: int, matrix: Tensor) -> Finding:
    height = matrix.shape[0]
    text = f"{origin} has tokens for {tokens} of the {height} rows of {matrix.name!r}"
    if height - tokens <= max(_MOST_PADDING, height // 20):
        return note(f"{text}, which is how many models pad their matrix", matrix.name)
    return hold(f"{text}, so it seems to be another model's. If it is this one's, promote the version", matrix.name)
