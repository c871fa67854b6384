"""Cutting the work on a version into tasks: large entries by span, small ones together."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import NamedTuple

from kvexport.format.codes import EVERYTHING, PARTITIONS
from kvexport.writer.plan import Plan

SHARE_BYTES = 16 << 20
_USUAL_SHARES = 4  # Each becomes a segment, and each segment costs a lookup a little.
_LARGE_SHARE_BYTES = 1 << 30
_MOST_ENTRIES = 512


class Share(NamedTuple):
    """What one task does of one entry."""

    plan: Plan  # Its feed is clipped to the span.
    span: range
    nbytes: int


def share_out(plans: Iterable[Plan], workers: int) -> Iterator[list[Share]]:
    """Gives the shares of each task. An entry's spans come in order, and there is a power of two of them."""
    small: list[Share] = []
    for plan in plans:
        size = plan.feed.size().nbytes(plan.entry.form)
        wanted = max(min(size // SHARE_BYTES, max(_USUAL_SHARES, workers)), size // _LARGE_SHARE_BYTES, 1)
        count = min(1 << wanted.bit_length() - 1, PARTITIONS)
        if count > 1:
            for start in range(0, PARTITIONS, PARTITIONS // count):
                span = range(start, start + PARTITIONS // count)
                yield [Share(replace(plan, feed=plan.feed.clip(span)), span, size // count)]
            continue
        if small and (nbytes_of(small) + size > 2 * SHARE_BYTES or len(small) == _MOST_ENTRIES):
            yield small
            small = []
        small.append(Share(plan, EVERYTHING, size))
    if small:
        yield small


def nbytes_of(shares: Iterable[Share]) -> int:
    return sum(share.nbytes for share in shares)
