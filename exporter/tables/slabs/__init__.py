"""The packed layout for a store that maps its files: large slabs of sorted rows, which are read in place.

A slab holds its rows, then their codes, then a directory that says about where each code is. Each row has a check
that covers the row, its code and the next code. So one row shows either that a key is there or that it is not.
"""

from kvexport.tables.slabs.reader import SlabsRun
from kvexport.tables.slabs.writer import load, write

__all__ = ["SlabsRun", "load", "write"]
