"""Keeping together, through a delta, tables that are one weight and tables that share their ids."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Mapping

from msgspec.structs import replace

from kvexport.format.manifest import Entry, Manifest


def retied(base: Manifest, written: Mapping[str, Entry]) -> dict[str, Entry]:
    """The written entries, and those tied to them. What was written under one name of a weight holds under all."""
    entries = dict(written)
    for names in _tied(base):
        given = [written[name] for name in names if name in written]
        if given and all(_alike(entry, given[0]) for entry in given):
            for name in names:
                own, shared = written.get(name, base.entries[name]), given[0]
                fits = (own.form.dtype, own.form.width) == (shared.form.dtype, shared.form.width)
                entries[name] = replace(shared, short_name=own.short_name, default=own.default if fits else None)
    return entries


def reshared(base: Manifest, new: Manifest) -> Manifest:
    """A delta changes each table's ids apart. Those that were shared and come out alike are stored once again."""
    key_maps = dict(new.key_maps)
    for names in _sharing(base):
        kept: list[str] = []
        for name in names:
            own = str(key_maps[name].vocabulary)
            first = next((other for other in kept if _alike(new.entries[other], new.entries[own])), own)
            kept.append(first)
            key_maps[name] = replace(key_maps[name], vocabulary=first)
    unused = {key_map.vocabulary for key_map in new.key_maps.values()} - {m.vocabulary for m in key_maps.values()}
    if not unused:
        return new
    entries = {name: entry for name, entry in new.entries.items() if name not in unused}
    return replace(new, entries=entries, key_maps=key_maps).with_entries({}, {})


def parted(old: Manifest, new: Manifest) -> Iterator[str]:
    for first, *others in _tied(old):
        for name in (name for name in others if {first, name} <= new.entries.keys()):
            if not _alike(new.entries[first], new.entries[name]):
                yield f"{first!r} and {name!r} are one weight, but were given different values; write only one of them"
    for first, *others in _sharing(old):
        for name in (name for name in others if {first, name} <= new.key_maps.keys()):
            if new.key_maps[first].vocabulary != new.key_maps[name].vocabulary:
                yield f"{first!r} and {name!r} share their ids, which now differ; change the ids of both alike"


def resized(old: Manifest, new: Manifest) -> Iterator[str]:
    for name, key_map in old.key_maps.items():
        if (now := new.key_maps.get(name)) and key_map.vocabulary and now.vocabulary:
            was, rows = old.entries[key_map.matrix].form.shape[0], new.entries[now.matrix].form.shape[0]
            if was != rows and _alike(old.entries[key_map.vocabulary], new.entries[now.vocabulary]):
                yield f"{name!r} went from {was} rows to {rows}, but keeps its old ids; give the new ones with add_keys"


def _alike(one: Entry, other: Entry) -> bool:
    return one.form == other.form and one.totals.same_content(other.totals)


def _tied(manifest: Manifest) -> list[list[str]]:
    entries = manifest.entries.items()
    return _groups((name, entry.layers) for name, entry in entries if not (entry.is_vocabulary or entry.hidden))


def _sharing(manifest: Manifest) -> list[list[str]]:
    return _groups((name, key_map.vocabulary) for name, key_map in manifest.key_maps.items())


def _groups(shared: Iterable[tuple[str, Hashable]]) -> list[list[str]]:
    groups = defaultdict[Hashable, list[str]](list)
    for name, what in shared:
        groups[what].append(name)
    return [names for what, names in groups.items() if what and len(names) > 1]
