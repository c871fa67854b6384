"""Which columns of a sheet may hold the ids, and which their rows."""

import re
from collections.abc import Sequence

from kvexport.checkpoints.columns.sheet import COUNT_NAME, INDEX_NAME, KEY_NAMES, KEYS, ROW_NAME, VALUES, Column, Sheet
from kvexport.checkpoints.vocabularies.reading import Reading, Trust
from kvexport.errors import CheckpointError

BY_ORDER = "-"
_UNTELLING_NAME = re.compile(r"[01]|x|V[12]|@keys|@values")


def readings_in(sheet: Sheet, selector: str | None, height: int | None, prefix: str = "") -> list[Reading]:
    """`selector` is COLUMN, COLUMN:ROW_COLUMN or COLUMN:-. Without a matrix's `height`, rows do not matter."""
    columns = sheet.columns

    def reading(ids: Column, rows: Column | None, trust: Trust) -> Reading:
        is_map = rows and {ids.name, rows.name} == {KEYS, VALUES}
        names = [ids] if is_map or height is None or len(columns) == 1 else [ids, rows]
        return Reading(sheet, ids, rows, prefix + ":".join(map(_reference, names)), trust)

    stated = _selected(sheet, selector) if selector is not None else []
    if len(stated) == 2:
        return [reading(stated[0] or columns[0], stated[1], "stated")]
    usable = [
        c
        for c in columns
        if c.kind in ("text", "integer")
        or (c.kind == "float" and (c.is_whole or c.position == 0))
        or (c.kind == "list" and c.is_called(KEY_NAMES[0]))
    ]
    candidates = [c for c in stated if c] or usable or list(columns[:1])
    if not candidates:
        raise CheckpointError(f"{sheet.origin} holds no ids")
    if height is None:
        is_named = any(column.is_called(*KEY_NAMES) and column.name != KEYS for column in candidates)
        return [reading(c, None, "stated") for c in candidates if not (is_named and c.is_called(INDEX_NAME, ROW_NAME))]
    if [column.name for column in columns] == [KEYS, VALUES]:
        keys, values = columns
        if stated:
            return [reading(candidates[0], values if candidates[0] is keys else keys, "stated")]
        forth, back = reading(keys, values, "usual"), [reading(values, keys, "likely")] * may_be_rows(keys, height)
        return [forth, *back] if values.is_whole else [*back, forth]

    found = []
    # Two columns without telling names are a map, in one direction or the other.
    if len(columns) == 2 and all(c.lettered or c.is_called(INDEX_NAME, _UNTELLING_NAME) for c in columns):
        for ids, rows in (columns, columns[::-1]):
            is_old_index = rows.is_called(INDEX_NAME) and rows.first_of_count != 0
            if ids in candidates and not ids.repeats and may_be_rows(rows, height) and not is_old_index:
                found.append(reading(ids, rows, "likely"))
    for ids in candidates if stated else _likeliest(sheet, candidates, height):
        others = [column for column in columns if column is not ids and column.kind != "list"]
        rivals = [column for column in others if column.is_called(ROW_NAME) and not _is_feature(column, ids)]
        # A first column named index is pandas' old one, which a sort leaves out of order.
        if len(rivals) == 1 and (rivals[0].position or rivals[0].name != "index"):
            found.append(reading(ids, rivals[0], "stated"))
            continue
        found.append(reading(ids, None, "possible" if others else "stated"))
        for rows in (c for c in others if may_be_rows(c, height) and not c.is_called(COUNT_NAME)):
            is_default_index = rows.is_called(INDEX_NAME) and rows.name != "index" and rows.first_of_count == 0
            found += [reading(ids, rows, "possible")] * (not is_default_index)
    return found


def may_be_rows(column: Column, height: int) -> bool:
    """Rows that count from 1 pass too, so that they are not overlooked."""
    return column.is_whole and not column.repeats and all(0 <= float(cell) <= height for cell in column.cells)


def _is_feature(column: Column, ids: Column) -> bool:
    """As `category_idx` is beside `item_id`: it numbers something else, which several ids share."""
    subject = re.match(r"(?i)(.+)[ _](?:index|idx)", column.name)
    return bool(subject and column.repeats and subject[1].lower() not in f"{ids.name.lower()} row embedding")


def _likeliest(sheet: Sheet, columns: Sequence[Column], height: int) -> Sequence[Column]:
    """Leaves out, as long as one remains, the columns that plainly hold something else than ids."""
    has_words = any(column.kind == "text" for column in columns[:1])

    def is_count(column: Column) -> bool:
        return (has_words and column.lettered and column.descends) or column.is_called(COUNT_NAME)

    def is_numbering(column: Column) -> bool:
        is_copy = column.name == KEYS and any(c.is_called(ROW_NAME) and c.cells == column.cells for c in sheet.columns)
        is_index = column.is_called(INDEX_NAME) and column.first_of_count is not None
        if column.is_called(ROW_NAME) or is_copy or is_index:
            return True
        return (
            len(columns) > 1 and column.first_of_count == 0 and Reading(sheet, column, limit=height).extent.is_identity
        )

    def is_shuffled_numbering(column: Column) -> bool:
        other = next(one for one in columns if one is not column)
        found = Reading(sheet, other, column, limit=height).extent if may_be_rows(column, height) else None
        return bool(found and found.low[0] == 0 and found.count == found.span and not found.ascends)

    for is_left_out in (
        lambda column: column.repeats or (column.kind == "float" and column.dtype is not None and not column.is_whole),
        lambda column: column.is_numeric and is_count(column),
        is_numbering,
    ):
        columns = [column for column in columns if not is_left_out(column)] or columns
    named = [column for column in columns if column.is_called(*KEY_NAMES)]
    # In `id,label`, the ids 2, 0, 1 may well be the labels' rows.
    return named if named and (named == columns or not all(map(is_shuffled_numbering, named))) else columns


def _reference(column: Column | None) -> str:
    if column is None:
        return BY_ORDER
    return f"@{(column.position or 0) + 1}" if column.lettered or not column.name else column.name


def _selected(sheet: Sheet, selector: str) -> list[Column | None]:
    known: dict[str, list[Column]] = {}
    for column in sheet.columns:
        for name in {_reference(column), f"@{(column.position or 0) + 1}" * (column.position is not None), column.name}:
            known.setdefault(name, []).append(column)
    colons = re.finditer(":", selector)  # A column's own name may hold one.
    splits = [[selector], *([selector[: colon.start()], selector[colon.end() :]] for colon in colons)]
    names = next((split for split in splits if split[0] in known and set(split) <= {*known, BY_ORDER}), None)
    if names is None:
        raise CheckpointError(
            f"{sheet.origin} has the columns {list(map(_reference, sheet.columns))!s:.300}, and no {selector!r}. "
            "Name the one with the ids, as FILE:COLUMN or FILE:COLUMN:ROW_COLUMN"
        )
    if len(names) == 2 and known[names[0]] == known.get(names[1]):
        raise CheckpointError(f"{sheet.origin}: {selector!r} names one column twice; give the ids', then the rows'")
    if repeated := [name for name in names if len(known.get(name, ())) > 1]:
        raise CheckpointError(f"{sheet.origin} has several columns named {repeated[0]!r}; give its number, such as @1")
    return [known[name][0] if name in known else None for name in names]
