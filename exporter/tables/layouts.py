"""The layouts, by the names that layers record."""

from kvexport.backends.contract import Backend, Shelf
from kvexport.format.form import Form
from kvexport.format.manifest import ROWS, Layer
from kvexport.tables import pages, slabs
from kvexport.tables.layout import LayerRun, Layout
from kvexport.tables.rows import RowsRun

LAYOUTS: dict[str, Layout] = {"pages": pages, "slabs": slabs}
_RUNS: dict[str, type[LayerRun]] = {ROWS: RowsRun, "pages": pages.PagesRun, "slabs": slabs.SlabsRun}


def layout_in(backend: Backend) -> str:
    """What users call packed is whichever layout suits the store."""
    return "slabs" if backend.in_place else "pages"


def run_of(shelf: Shelf, form: Form, layer: Layer) -> LayerRun:
    return _RUNS[layer.layout](shelf, form, layer)
