"""Writing a new layer for each plan that has records. Each task writes one segment."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import closing, suppress
from functools import partial

from msgspec import Struct
from msgspec.structs import replace
from xxhash import xxh3_64_hexdigest, xxh3_64_intdigest

from kvexport.backends.contract import MAX_BUCKETS, Load, SegmentWriter
from kvexport.errors import StoreError
from kvexport.findings import note
from kvexport.format import envelope
from kvexport.format.codes import PARTITIONS, code_bytes
from kvexport.format.manifest import Changes, Entry, Layer
from kvexport.format.records import BATCH_BYTES, Records, batches_of
from kvexport.tables.layouts import LAYOUTS
from kvexport.tables.stored import StoredEntry
from kvexport.versions.cleanup import clear_abandoned
from kvexport.versions.model import Model
from kvexport.workers.tasks import Runner
from kvexport.workers.workspace import Workspace
from kvexport.writer.gate import act
from kvexport.writer.plan import Plan
from kvexport.writer.report import Report
from kvexport.writer.shares import Share, nbytes_of, share_out
from kvexport.writer.tally import Tally

_THROTTLED_BATCH_BYTES = 64 << 10

Placed = list[tuple[Share, Layer, Load]]  # The shares of one segment, each with its layer's buckets and size.


class Receipt(Struct):
    """What a task wrote. It is kept in the store, so that a resumed export can skip the task."""

    segment: str
    records: int = 0
    shares: list[tuple[Tally, Layer]] = []  # Each layer lists only what this segment added to it.


def build(
    runner: Runner, plans: Sequence[Plan], layout: str, report: Report
) -> tuple[dict[str, Entry], dict[str, int]]:
    """Gives the finished entries, and how many records each new segment holds."""
    workspace = runner.workspace
    loads = {
        plan.name: _load(workspace.model, plan, layout)
        for plan in plans
        if not plan.same_as and plan.feed.size().records
    }
    groups = share_out((plan for plan in plans if plan.name in loads), runner.engine.workers)
    work = [placed for shares in groups for placed in _place(workspace, shares, layout, loads)]
    receipts = [_finished(workspace, placed) if workspace.resumed else None for placed in work]
    left = [placed for placed, receipt in zip(work, receipts, strict=True) if not receipt]
    check_room(workspace.model, [_part_of(load, share.span) for placed in left for share, _, load in placed], report)
    tasks = [(partial(_write_segment, workspace, placed), nbytes_of(share for share, *_ in placed)) for placed in left]
    fresh = iter(runner.run("writing", tasks))

    segments, written = {}, defaultdict[str, list[tuple[Tally, Layer]]](list)
    for placed, earlier in zip(work, receipts, strict=True):
        receipt = earlier or next(fresh)
        segments[receipt.segment] = receipt.records
        for (share, *_), (tally, layer) in zip(placed, receipt.shares, strict=True):
            written[share.plan.name].append((tally, layer))
            if not earlier:
                report.rows_written += tally.totals.records * share.plan.entry.table
                report.bytes_written += tally.totals.nbytes(share.plan.entry.form)
    entries: dict[str, Entry] = {}
    for plan in plans:
        twin = entries[plan.same_as] if plan.same_as else _entry(workspace.model, plan, written[plan.name], report)
        entries[plan.name] = replace(plan.entry, totals=twin.totals, layers=twin.layers)
    return entries, segments


def check_room(model: Model, loads: Sequence[Load], report: Report) -> None:
    try:
        report.estimated_bytes, warnings = model.backend.check_room(loads)
    except StoreError:
        if len(model.catalog().pending) < 2:
            raise
        clear_abandoned(model)  # They are kept for --resume only while there is room.
        report.estimated_bytes, warnings = model.backend.check_room(loads)
    act(map(note, warnings), report)


def _load(model: Model, plan: Plan, layout: str) -> Load:
    whole = plan.counted and not plan.entry.layers
    return LAYOUTS[layout].load(model.backend, plan.entry.form, plan.entry.totals if whole else plan.feed.size())


def _part_of(load: Load, span: range) -> Load:
    records = -(-load.records * len(span) // PARTITIONS)
    return Load(records, load.key_bytes, load.records * load.value_bytes * len(span) // (PARTITIONS * max(1, records)))


def _place(workspace: Workspace, shares: Sequence[Share], layout: str, loads: dict[str, Load]) -> Iterator[Placed]:
    """Gives the shares consecutive buckets, in as many segments as it takes for their numbers not to wrap."""
    counts = [max(workspace.model.backend.bucket_count(loads[s.plan.name]), PARTITIONS // len(s.span)) for s in shares]
    if sum(counts) > MAX_BUCKETS:
        yield from _place(workspace, shares[: len(shares) // 2], layout, loads)
        yield from _place(workspace, shares[len(shares) // 2 :], layout, loads)
        return
    # A bucket's number picks its slot in a Redis Cluster, so small layers must not all start at the same one.
    first = _seed(workspace, shares[0]) % (MAX_BUCKETS - sum(counts) + 1)
    placed = []
    for share, count in zip(shares, counts, strict=True):
        layer = Layer((), first, count.bit_length() - 1, 0, layout=layout, seed=_seed(workspace, share))
        placed.append((share, layer, loads[share.plan.name]))
        first += count
    yield placed


def _seed(workspace: Workspace, share: Share) -> int:
    """It looks random, but is the same in each task of a layer, also after a resume."""
    return xxh3_64_intdigest(ascii((workspace.export, share.plan.name)).encode())


def _receipt_name(workspace: Workspace, placed: Placed) -> str:
    """The same work has the same name, also when its rows had to be read and staged again."""
    work = [(share.plan.name, share.plan.entry, share.span, layer, load) for share, layer, load in placed]
    return workspace.name(f"receipt-{xxh3_64_hexdigest(ascii(work).encode())}")


def _finished(workspace: Workspace, placed: Placed) -> Receipt | None:
    shelf = workspace.model.shelf
    with suppress(StoreError):
        receipt = envelope.load(shelf, _receipt_name(workspace, placed), Receipt, "a receipt")
        if shelf.open_segment(receipt.segment).count() == receipt.records:
            return receipt
    return None


def _write_segment(workspace: Workspace, placed: Placed) -> Receipt:
    """A task."""
    shelf, receipt = workspace.model.shelf, Receipt(workspace.new_name("segment"))
    buckets = [layer.bucket(index) for share, layer, _ in placed for index in layer.indexes(share.span)]
    with closing(shelf.create_segment(receipt.segment, range(buckets[0], buckets[-1] + 1))) as writer:
        for share, layer, load in placed:
            _write_share(workspace, writer, share, replace(layer, segments=(receipt.segment,)), load, receipt)
        writer.seal()
    shelf.put(_receipt_name(workspace, placed), [envelope.pack(receipt)], durable=False)
    return receipt


def _write_share(
    workspace: Workspace, writer: SegmentWriter, share: Share, layer: Layer, load: Load, receipt: Receipt
) -> None:
    tally, entry = Tally(), share.plan.entry
    written, deleted = bytearray(), bytearray()

    def batches() -> Iterator[Records]:
        for mixed in share.plan.feed.records(workspace, share.span, tally):
            records = mixed.without_deleted()
            if entry.layers:
                written.extend(code_bytes(records.codes).tobytes())
                deleted.extend(code_bytes(mixed.codes[mixed.deleted]).tobytes())
            tally.deleted += len(mixed) - len(records)
            most = _THROTTLED_BATCH_BYTES if workspace.bytes_per_s else BATCH_BYTES
            for batch in (records[some] for some in batches_of(len(records), entry.form.value_bytes, most)):
                tally.count(batch, entry)
                yield batch
                workspace.pace(len(batch) * entry.form.record_bytes)
                workspace.advance(len(batch) * entry.form.record_bytes)

    layer, records = LAYOUTS[layer.layout].write(writer, entry.form, layer, share.span, load, batches())
    receipt.records += records
    if entry.layers:
        layer = replace(layer, changes=(workspace.new_name("changes"),))
        workspace.model.shelf.put(layer.changes[0], [envelope.pack(Changes(bytes(written), bytes(deleted)))])
    receipt.shares.append((tally, replace(layer, records=tally.totals.records + tally.deleted)))


def _entry(model: Model, plan: Plan, written: Sequence[tuple[Tally, Layer]], report: Report) -> Entry:
    entry, tally = plan.entry, Tally()
    for some, _ in written:
        tally.add(some)
    tally.tell(plan.name, report)
    if not entry.layers:
        if plan.counted and not tally.totals.same_content(entry.totals):
            raise StoredEntry(model.shelf, plan.name, entry).damaged("its rows do not fit its digest")
        entry = replace(entry, totals=tally.totals)
    return replace(entry, layers=(*entry.layers, Layer.join([layer for _, layer in written]))) if written else entry
