"""A large lookup is cut into portions, one for each request.

Only the server pools and scores. So a bag is never cut, and what is scored goes with what it is scored against.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np

from kvexport.server.client.entries import Entry
from kvexport.server.messages import TableQuery


@dataclass(eq=False)
class Group:
    """Entries that are cut at the same places, because they are scored item by item against one of them."""

    entries: dict[str, Entry] = field(default_factory=dict)
    repeated: dict[str, Entry] = field(
        default_factory=dict
    )  # An entry of one item that every portion is scored against.


@dataclass
class Portion:
    tables: dict[str, TableQuery] = field(default_factory=dict)
    repeated: set[str] = field(default_factory=set)
    keys: int = 0  # Those of repeated entries are left out, since no cut can lessen them.
    items: int = 0
    rest: dict[Group, int] = field(default_factory=dict)  # It holds the next item of each unfinished group.


def groups_of(entries: Mapping[str, Entry]) -> list[Group]:
    groups = {name: Group({name: entry}) for name, entry in entries.items()}
    for name, entry in entries.items():
        if entry.partner is None:
            continue
        # The server cannot check this, as the portions of entries that do not fit each other might.
        partner = entries.get(entry.partner)
        if partner is None or partner.partner is not None:
            raise ValueError(f"{name!r} is scored against {entry.partner!r}, which must be an entry of vectors")
        if partner.count == 1:
            groups[name].repeated[entry.partner] = partner
            groups.pop(entry.partner, None)
        elif partner.count == entry.count:
            groups[entry.partner].entries |= groups.pop(name).entries
        else:
            raise ValueError(
                f"{name!r} has {entry.count} vectors, so it cannot be scored against the {partner.count} "
                f"of {entry.partner!r}"
            )
    return list(groups.values())


def next_portion(starts: Mapping[Group, int], max_keys: int) -> Portion:
    """Take as many items as fit, but at least one. A group without any counts as one key."""
    portion = Portion()
    for group, start in starts.items():
        count = next(iter(group.entries.values())).count
        room = max(0, max_keys - portion.keys)
        # An item has at least one key, so no more than `room` of them can fit.
        ahead = np.sum([entry.keys_before[start : start + room + 2] for entry in group.entries.values()], axis=0)
        ahead -= ahead[0]
        items = int(ahead.searchsorted(room, "right")) - 1
        if not portion.items:
            items = max(items, min(1, count))
        elif not items and (count or not room):
            portion.rest[group] = start
            continue
        portion.tables |= {name: one.part(start, start + items) for name, one in group.entries.items()}
        portion.tables |= {name: one.part(0, 1) for name, one in group.repeated.items()}
        portion.repeated.update(group.repeated)
        portion.keys += max(1, int(ahead[items]))
        portion.items += max(1, items)
        if start + items < count:
            portion.rest[group] = start + items
    return portion
