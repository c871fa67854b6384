"""The one error that leaves a backend, so that callers never import a driver."""


class StoreError(Exception):
    """The store is unreachable, full, someone else's, or has lost data."""
