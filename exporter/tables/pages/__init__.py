"""The packed layout for stores that copy what they serve: small pages, each with a checksum.

A code's position picks its page. Empty pages are written too, so a key that its page lacks is proven absent.
"""

from kvexport.tables.pages.reader import PagesRun
from kvexport.tables.pages.writer import load, write

__all__ = ["PagesRun", "load", "write"]
