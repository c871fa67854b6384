"""The manifest: all that one version holds, and where its records are. Written once and never changed."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Literal

from msgspec import Struct
from msgspec.structs import replace

from kvexport.backends.contract import MAX_BUCKETS
from kvexport.dtypes import KeyType
from kvexport.format.encodings import AFFINE
from kvexport.format.envelope import ADDED_IDS, BLANK_ROWS, KEY_MAPS, PACKED, QUANTISED, STREAMS
from kvexport.format.fallbacks import Fallback
from kvexport.format.form import Form
from kvexport.format.totals import Totals
from kvexport.wrappers import Names

ROWS = "rows"  # The one layout of format 1. It is read, but no longer written.
LOG = "log"  # What a stream wrote lies in the batches of the version's log. Such a layer is always an entry's newest.
_STEPS_OF = "streamed steps of the "


class Slab(Struct, frozen=True, array_like=True):
    index: int  # Of its bucket in the layer.
    key: int
    first: bytes  # Its first code.
    records: int
    shift: int  # A code's slot in the directory is how far its position lies past the first's, shifted by this.


class Layer(Struct, frozen=True, cache_hash=True):
    """Records in 2**bits buckets, chosen by their codes' leading bits and shared evenly by the segments."""

    segments: tuple[str, ...]
    first_bucket: int
    bits: int
    records: int  # With the deletions, in a layer over another.
    changes: tuple[str, ...] = ()  # In a layer over another: the blobs that hold its Changes, in code order.
    layout: str = ROWS
    seed: int = 0  # Checks start from it, so that another layer's records do not pass for this one's.
    pages: int = 0  # Each bucket has this many, in the layout of that name.
    slabs: tuple[Slab, ...] = ()
    below: Totals | None = None  # In a log layer: the entry's totals without it.
    batches: tuple[str, ...] = ()  # In a log layer: the manifest's log. It is stored only there.

    @staticmethod
    def join(spans: Sequence[Layer]) -> Layer:
        """One layer from what was written for each of its spans."""
        return replace(
            spans[0],
            segments=tuple(name for span in spans for name in span.segments),
            records=sum(span.records for span in spans),
            changes=tuple(name for span in spans for name in span.changes),
            slabs=tuple(slab for span in spans for slab in span.slabs),
        )

    def indexes(self, span: range) -> range:
        """Gives the indexes of the buckets that reach into the span."""
        return range(span.start << self.bits >> 8, -(-(span.stop << self.bits) >> 8))

    def segment(self, index: int) -> str:
        return self.segments[index * len(self.segments) >> self.bits]

    def bucket(self, index: int) -> int:
        return (self.first_bucket + index) % MAX_BUCKETS


class Changes(Struct):
    """Sorted codes, joined. With these in memory, a lookup asks one layer however many there are."""

    written: bytes
    deleted: bytes


class Entry(Struct, frozen=True):
    form: Form
    table: bool
    totals: Totals = Totals()
    layers: tuple[Layer, ...] = ()  # Oldest first.
    short_name: str | None = None
    default: bytes | None = None  # One row, in the checkpoint's dtype.
    step: int | None = None  # At which a stream last gave it whole.
    hidden: bool = False  # It is part of another table, and users never see it by its name.
    blank: bytes = b""  # In a matrix: the rows that an erasure turned to zeros, as sorted int64. They are not found.

    @property
    def log_layer(self) -> Layer | None:
        return self.layers[-1] if self.layers and self.layers[-1].layout == LOG else None

    @property
    def is_packed(self) -> bool:
        return all(layer.layout != ROWS for layer in self.layers)

    def below_log(self) -> Entry:
        """The entry as it was before its log."""
        log = self.log_layer
        return replace(self, layers=self.layers[:-1], totals=log.below or Totals()) if log else self

    def same_content(self, other: Entry | None) -> bool:
        """However its layers lie."""
        if other is None or not self.totals.same_content(other.totals):
            return False
        return self == replace(other, layers=self.layers, totals=self.totals, step=self.step)

    @property
    def is_vocabulary(self) -> bool:
        """A vocabulary holds the row number of each id, for key maps. Users never see it by its name."""
        return self.form.key_type is not None and not self.table

    @property
    def nbytes(self) -> int:
        return self.totals.nbytes(self.form)


class KeyMap(Struct, frozen=True):
    """Ids laid over a matrix of the same version."""

    matrix: str
    vocabulary: str | None  # Without one, the fallback places every id.
    fallback: Fallback | None = None
    key_type: KeyType = "string"  # It counts only without a vocabulary.
    origin: str = ""  # It tells people where the ids came from.
    added: str | None = None  # A hidden keyed entry with the rows of the ids that have none in the matrix.


class Kept(Struct, frozen=True, array_like=True):
    """What an entry of an amendment takes over from the manifest that it amends."""

    layers: int  # So many come before its own.
    blank: bool


def vocabulary_name(first_map: str) -> str:
    """A vocabulary is an entry too. It is named after the first key map that uses it."""
    return f"ids of {first_map}"


StepsOf = Literal["ids", "rows", "numbered rows"]


def steps_name(table: str, of: StepsOf = "rows") -> str:
    """Rows have steps under the keys that their table takes. A key map adds those of ids, and of numbered rows."""
    return f"{_STEPS_OF}{of} of {table}"


def full_names(entries: Mapping[str, Entry]) -> Names:
    """What each name stands for. A short name counts only where it cannot be mistaken."""
    uses = Counter(entry.short_name for entry in entries.values())
    short = {
        entry.short_name: name for name, entry in entries.items() if entry.short_name and uses[entry.short_name] == 1
    }
    return Names(short | {name: name for name, entry in entries.items() if not (entry.is_vocabulary or entry.hidden)})


class Manifest(Struct):
    entries: dict[str, Entry]
    segments: dict[str, int]  # How many records each holds.
    options: dict[str, Any]  # Those of the export that decided the content.
    key_maps: dict[str, KeyMap] = {}  # Each is under the name that takes its ids.
    log: tuple[str, ...] = ()  # The batches that are not compacted yet, oldest first.
    log_bytes: int = 0
    steps: dict[str, Entry] = {}  # At which step each key was last streamed, since the last full export.
    full_step: int | None = None  # That of the full export that this version descends from.
    delta_step: int | None = None  # The latest of the deltas since then that no stream wrote.
    amends: str | None = None  # Only as it is stored: it has just what differs from this manifest.
    kept: dict[str, Kept] = {}

    def requires(self) -> tuple[str, ...]:
        quantised = any(entry.form.stored in AFFINE for entry in self.entries.values())
        streamed = bool(self.log or self.steps) or any(entry.step is not None for entry in self.entries.values())
        used = {KEY_MAPS: bool(self.key_maps), QUANTISED: quantised, PACKED: True, STREAMS: streamed}
        used[ADDED_IDS] = any(key_map.added for key_map in self.key_maps.values())
        used[BLANK_ROWS] = any(entry.blank for entry in self.entries.values())
        return tuple(feature for feature, is_used in used.items() if is_used)

    def all_entries(self) -> dict[str, Entry]:
        return self.entries | self.steps

    def with_entries(self, changed: Mapping[str, Entry], counts: Mapping[str, int]) -> Manifest:
        """With these entries or steps in place of those of their names. `counts` has those of new segments."""
        merged, counts = self.all_entries() | dict(changed), self.segments | dict(counts)
        steps = {name: entry for name, entry in merged.items() if entry.is_vocabulary and name.startswith(_STEPS_OF)}
        entries = {name: entry for name, entry in merged.items() if name not in steps}
        segments = {name: counts[name] for e in merged.values() for layer in e.layers for name in layer.segments}
        manifest = replace(self, entries=entries, steps=steps, segments=segments)
        return (
            manifest.linked() if any(e.log_layer for e in merged.values()) else replace(manifest, log=(), log_bytes=0)
        )

    def linked(self, *, to_log: bool = True) -> Manifest:
        """In memory each log layer names its batches, so that an entry can be read alone. A stored one does not."""

        def link(entry: Entry) -> Entry:
            if not (log := entry.log_layer):
                return entry
            return replace(entry, layers=(*entry.layers[:-1], replace(log, batches=self.log if to_log else ())))

        entries, steps = ({name: link(entry) for name, entry in some.items()} for some in (self.entries, self.steps))
        return replace(self, entries=entries, steps=steps)

    def table_names(self) -> Names:
        """What each name stands for in a lookup. A key map hides a short name that is the same as its own."""
        return Names({**full_names(self.entries), **{name: name for name in self.key_maps}})

    def key_maps_over(self) -> dict[str, list[str]]:
        """For each matrix whose ids lie under other names, the key maps that differ. Tied names count as one matrix.

        A matrix that has ids takes ids under every name. So with one map, its name stands for that map; with
        several, a caller has to choose.
        """
        over: dict[object, dict[object, str]] = {}
        for name, key_map in self.key_maps.items():
            ids = self.entries[key_map.vocabulary].layers if key_map.vocabulary else key_map.key_type
            over.setdefault(self.tie_of(key_map.matrix), {}).setdefault((ids, key_map.fallback), name)
        unmapped = (name for name in self.entries if name not in self.key_maps) if over else ()
        return {name: list(maps.values()) for name in unmapped if (maps := over.get(self.tie_of(name)))}

    def tie_of(self, name: str) -> object:
        """It is the same for tied weights, which share their layers."""
        return self.entries[name].layers or name

    def matrix_of(self, table: str) -> str:
        """The entry that has a table's rows."""
        return self.key_maps[table].matrix if table in self.key_maps else table

    def layers(self) -> Iterator[Layer]:
        return (layer for entry in self.all_entries().values() for layer in entry.layers)

    def objects(self) -> set[str]:
        return {name for layer in self.layers() for name in (*layer.segments, *layer.changes)} | set(self.log)

    def rows(self) -> int:
        return sum(entry.totals.records for entry in self.entries.values() if entry.table)

    def nbytes(self) -> int:
        return sum(entry.nbytes for entry in self.distinct_entries())

    def distinct_entries(self) -> list[Entry]:
        """Tied weights count once."""
        return list({entry.layers: entry for entry in self.entries.values()}.values())
