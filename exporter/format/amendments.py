"""A manifest that is stored as what differs from an earlier one, so that a small commit stores little."""

from __future__ import annotations

from collections.abc import Mapping

from msgspec.structs import replace

from kvexport.format.manifest import Entry, Kept, Manifest


def amendment(manifest: Manifest, base: Manifest, base_name: str) -> Manifest:
    """What to store for `manifest`. That is all of it, unless it only adds to the base and changes its entries.

    Neither may be linked to its log.
    """
    parts = (base.entries, manifest.entries), (base.steps, manifest.steps), (base.key_maps, manifest.key_maps)
    extends = all(list(old) == list(new)[: len(old)] for old, new in parts)
    extends &= base.segments.keys() <= manifest.segments.keys()  # All that a chain names stays with it.
    if not (extends and manifest.log[: len(base.log)] == base.log and manifest.options == base.options):
        return manifest
    kept: dict[str, Kept] = {}

    def changes(old: Mapping[str, Entry], new: Mapping[str, Entry]) -> dict[str, Entry]:
        changed = {name: entry for name, entry in new.items() if entry != old.get(name)}
        for name in changed.keys() & old.keys():
            entry, before = changed[name], old[name]
            same = [ours == theirs for ours, theirs in zip(entry.layers, before.layers, strict=False)]
            kept[name] = Kept([*same, False].index(False), entry.blank == before.blank)
            blank = b"" if kept[name].blank else entry.blank
            changed[name] = replace(entry, layers=entry.layers[kept[name].layers :], blank=blank)
        return changed

    return replace(
        manifest,
        entries=changes(base.entries, manifest.entries),
        steps=changes(base.steps, manifest.steps),
        segments={name: count for name, count in manifest.segments.items() if name not in base.segments},
        options={},
        key_maps={name: key_map for name, key_map in manifest.key_maps.items() if key_map != base.key_maps.get(name)},
        log=manifest.log[len(base.log) :],
        amends=base_name,
        kept=kept,
    )


def amended(base: Manifest, stored: Manifest) -> Manifest:
    """The reverse."""

    def merged(old: Mapping[str, Entry], changes: Mapping[str, Entry]) -> dict[str, Entry]:
        entries = {**old, **changes}
        for name in changes.keys() & stored.kept.keys():
            entry, kept = changes[name], stored.kept[name]
            blank = old[name].blank if kept.blank else entry.blank
            entries[name] = replace(entry, layers=old[name].layers[: kept.layers] + entry.layers, blank=blank)
        return entries

    return replace(
        stored,
        entries=merged(base.entries, stored.entries),
        steps=merged(base.steps, stored.steps),
        segments=base.segments | stored.segments,
        options=base.options,
        key_maps=base.key_maps | stored.key_maps,
        log=base.log + stored.log,
        amends=None,
        kept={},
    )
