"""Writing pages."""

from __future__ import annotations

from collections.abc import Iterable
from itertools import pairwise

import msgpack
import numpy as np
from msgspec.structs import replace

from kvexport.backends.contract import MAX_VALUE_BYTES, Backend, Load, SegmentWriter
from kvexport.core.packing import pack_pages
from kvexport.errors import CheckpointError
from kvexport.format.codes import code_bytes
from kvexport.format.form import Form
from kvexport.format.manifest import Layer
from kvexport.format.records import Records
from kvexport.format.totals import Totals
from kvexport.tables.pages.parts import COUNT_BYTES, TRAILER_BYTES, page_numbers, pages_in

_MOST_PAGES = 1 << 30  # A page's number times 32 bits of a position must fit in an int64.
_ROWS_BY_CHANCE = 16  # So many of the widest rows may share a page, although their keys are evenly spread.


def load(backend: Backend, form: Form, size: Totals) -> Load:
    # A key's page holds other rows too, so wide rows get more pages than there are rows. Numbered rows never collide.
    most = min(size.records * (2 if form.key_type else 1), _MOST_PAGES)
    pages = max(1, min(most, size.nbytes(form) // backend.page_bytes))
    return Load(pages, 8, TRAILER_BYTES + size.nbytes(form) // pages)


def write(
    writer: SegmentWriter, form: Form, layer: Layer, span: range, load: Load, batches: Iterable[Records]
) -> tuple[Layer, int]:
    layer = replace(layer, pages=-(-load.records >> layer.bits))
    ours = pages_in(layer, span)
    done, waiting = ours.start, [Records.none(form)]
    for batch in batches:
        last = int(page_numbers(batch.codes[-1:], layer.pages << layer.bits)[0])
        waiting.append(batch)
        if last > done:  # The next batch may have more for the last page.
            waiting = [_write_pages(writer, form, layer, range(done, last), Records.join(waiting))]
            done = last
        if (rows := sum(map(len, waiting))) > max(_ROWS_BY_CHANCE, MAX_VALUE_BYTES // form.record_bytes):
            raise CheckpointError(
                f"the keys of a table fall so close together that {rows:,} or more would share one page, and each "
                "lookup would read them all. Export it to LMDB, or give the keys as strings"
            )
    _write_pages(writer, form, layer, range(done, ours.stop), Records.join(waiting))
    return layer, len(ours)


def _write_pages(writer: SegmentWriter, form: Form, layer: Layer, pages: range, records: Records) -> Records:
    """Gives back the records that belong to later pages."""
    numbers = np.arange(pages.start, pages.stop + 1)
    edges = page_numbers(records.codes, layer.pages << layer.bits).searchsorted(numbers)
    tails = None
    if records.texts is not None:
        texts, pack = records.texts.tolist(), msgpack.Packer().pack
        tails = [pack(texts[a:b]) + (b - a).to_bytes(COUNT_BYTES, "little") for a, b in pairwise(edges.tolist())]
    codes = np.ascontiguousarray(records.codes).view(np.uint8).reshape(-1, form.code.itemsize)
    values = pack_pages(codes, records.values, edges, (layer.seed + pages.start) % (1 << 32), tails)
    keys = code_bytes(numbers.view(np.uint64))
    starts = range((pages.start // layer.pages + 1) * layer.pages, pages.stop, layer.pages)
    for start, stop in pairwise([pages.start, *starts, pages.stop]):
        some = slice(start - pages.start, stop - pages.start)
        writer.write(layer.bucket(start // layer.pages), keys[some], values[some])
    return records[edges[-1] :]
