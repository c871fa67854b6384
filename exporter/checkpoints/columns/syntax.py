"""How numbers, lists of numbers and ids are spelled in text, and so what kind of thing a cell holds."""

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Literal

Kind = Literal["integer", "float", "text", "list", "other"]

SEPARATOR = ";"  # Between the numbers that `list_items` gives.
INTEGER = re.compile(r"[+-]?[0-9]+")
NUMBER = re.compile(r"[+-]?(?:(?:[0-9]+(?:\.[0-9]*)?|\.[0-9]+)(?:e[+-]?[0-9]+)?|nan|inf|infinity)", re.IGNORECASE)
PLAIN_INTEGER = re.compile(r"0|-?[1-9][0-9]{0,19}")  # Not 007, which would not come back as written.
BRACKETED = re.compile(r"(?:[\w.]+\()?\[")  # How a list begins.
# As str() writes an id that is still bytes, a tensor, a NumPy scalar or a row of one.
PRINTED = re.compile(
    r"""b'.*'|b".*"|(?:tensor|array|Decimal|UUID|ObjectId|Row|(?:np|numpy|tf)\.\w+)\(.+|[(\[](?:-?[0-9]+|'.*'),?[)\]]"""
)

_NUMPY_SCALAR = re.compile(r"(?:np|numpy)\.\w+\(([^()]*)\)")
_CALL = re.compile(r"[\w.]+\((\[.*\])(?:,[^\[\]]*)?\)", re.DOTALL)  # array([...], dtype=float32), tensor([...])
_BRACKETS = ("[]", "()", "{}")
_SPECIAL = re.compile(
    r"(?i)[<\[_(@*].*|pad(ding)?|unk(nown)?|oov|[bes]os|cls|sep|start|end|blank|mask|none|null|nan?|other|default"
)
_NAME = re.compile(r"[^\W\d][\w .#-]+")


def is_whole(cell: str) -> bool:
    """True for 42, 42.0 and 4.2e+01."""
    return NUMBER.fullmatch(cell) is not None and float(cell).is_integer()


def is_fraction(cell: str) -> bool:
    """Whether it is a number that is written with a point or an exponent."""
    return bool(NUMBER.fullmatch(cell)) and not INTEGER.fullmatch(cell) and not cell.isalpha()


def list_items(cell: str) -> str:
    """The items of a list as Python, NumPy, PyTorch, JSON, SQL or Hive prints it, joined by SEPARATOR."""
    cell = cell.strip()
    if "(" in cell:
        cell = call[1] if (call := _CALL.fullmatch(cell)) else cell
        cell = _NUMPY_SCALAR.sub(r"\1", cell)
    for _ in range(2):  # A batch of one has two pairs.
        if cell[:1] + cell[-1:] in _BRACKETS:
            cell = cell[1:-1].strip()
    cell = cell[:-1] if cell.endswith((",", ";", "|")) else cell
    for separator in ";|\x02,":
        if separator in cell:
            return cell.replace(separator, SEPARATOR).replace(",", ".")
    return SEPARATOR.join(cell.split())


def cell_kind(cell: str) -> Kind:
    """A damaged or abridged list is a list too, so that it is refused rather than passed over."""
    if INTEGER.fullmatch(cell):
        return "integer"
    if NUMBER.fullmatch(cell.replace(",", ".")):
        return "float"
    if cell.startswith(("np.int", "np.uint")) and _NUMPY_SCALAR.fullmatch(cell):  # An id, rather than a list of one.
        return "text"
    items = list_items(cell).split(SEPARATOR, 8)[:8]
    numbers = sum(NUMBER.fullmatch(item.strip(" \n[(")) is not None for item in items)
    return "other" if not cell else "list" if numbers * (1 + ("[" in cell)) >= len(items) else "text"


def usual_kind(kinds: Iterable[Kind]) -> Kind:
    """By majority, so that one bad cell is refused later instead of hiding its column."""
    count = Counter(kind for kind in kinds if kind != "other")
    numbers = count["integer"] + count["float"]
    if not count:
        return "other"
    if count["text"] > numbers + count["list"]:
        return "text"
    if count["list"] >= numbers:
        return "list"
    return "float" if count["float"] * 2 >= numbers else "integer"


def stands_out(cell: str, ids: Sequence[str]) -> bool:
    """Whether it lacks the shape that all the ids share, as `ticker` does above IBM and KO. `<pad>` may."""
    ids = [one for one in ids if not _SPECIAL.fullmatch(one)]
    if not ids or _SPECIAL.fullmatch(cell):
        return False
    if all(map(NUMBER.fullmatch, ids)):
        return cell_kind(cell) == "text"
    own, shapes = _shape(cell), set(map(_shape, ids))
    lacking = frozenset.intersection(*shapes) - own
    if len(ids) < 3 or not _NAME.fullmatch(cell):  # Less speaks for a header then.
        return "9" in lacking and (len(ids) > 2 or "_" in own - frozenset.union(*shapes))
    is_short = len(set(map(len, ids))) == 1 and 2 * len(cell) < len(ids[0])
    return bool(lacking) or is_short or (len(shapes) == 1 and own not in shapes and len(ids) > 3)


def _shape(cell: str) -> frozenset[str]:
    """The kinds of its characters."""
    return frozenset(
        "9" if c.isdigit() else "A" if c.isupper() else "a" if c.isalpha() else c for c in set(cell) - {" "}
    )


def numbers_in(cells: Iterable[str]) -> list[str]:
    """Each number of a record, whether it has a cell of its own or stands in a list."""
    numbers: list[str] = []
    for cell in cells:
        if (kind := cell_kind(cell)) == "list":
            numbers += (item.strip() for item in list_items(cell).split(SEPARATOR))
        elif kind in ("integer", "float"):
            numbers.append(cell.replace(",", "."))
    return numbers
