"""Moving a finished delta onto the versions that overtook it, if they touched none of its entries."""

from __future__ import annotations

from collections.abc import Collection

from msgspec.structs import replace

from kvexport.format.manifest import Manifest
from kvexport.options import added_to


def rebased(base: Manifest, delta: Manifest, given: Collection[str], head: Manifest) -> Manifest | None:
    """`given` names the entries that the delta was given, even if they came out as they were."""
    ours, theirs = _changed(base, delta) | set(given), _changed(base, head)
    maps = {name for name in {*base.key_maps, *delta.key_maps} if base.key_maps.get(name) != delta.key_maps.get(name)}
    for key_map in (*head.key_maps.values(), *delta.key_maps.values()):
        if ours & (pair := {key_map.matrix, key_map.vocabulary, key_map.added}) and theirs & pair:
            return None  # Rows that were given by id may now belong to other ids.
    if ours & theirs or (maps and head.key_maps != base.key_maps):
        return None
    # An entry that came out as it was still has the base's log layer, and that log may be compacted by now.
    written = {name: delta.entries[name] for name in ours & delta.entries.keys() if not delta.entries[name].log_layer}
    if ours & delta.entries.keys() & _changed(base, delta) - written.keys():
        return None
    merged = replace(
        head,
        entries={name: entry for name, entry in head.entries.items() if name in delta.entries or name not in ours},
        key_maps=delta.key_maps if maps else head.key_maps,
        options=added_to(head.options, {k: v for k, v in delta.options.items() if base.options.get(k) != v}),
        delta_step=max((step for step in (head.delta_step, delta.delta_step) if step is not None), default=None),
    )
    return merged.with_entries(written, delta.segments)


def _changed(old: Manifest, new: Manifest) -> set[str]:
    same = {name for name, entry in old.entries.items() if entry.same_content(new.entries.get(name))}
    return {*old.entries, *new.entries} - same
