"""The layouts, by the names that layers record."""

from kvexport.backends.contract import Backend
from kvexport.format.manifest import ROWS
from kvexport.tables import pages, rows, slabs
from kvexport.tables.layout import Layout

LAYOUTS: dict[str, Layout] = {"pages": pages, "slabs": slabs}
READERS = {ROWS: rows.Reader, **{name: layout.Reader for name, layout in LAYOUTS.items()}}


def layout_in(backend: Backend) -> str:
    """What users call packed is whichever layout suits the store."""
    return "slabs" if backend.in_place else "pages"
