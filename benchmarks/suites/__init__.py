"""One module a suite. Its docstring gives the method, and its `run(bench)` yields results and the manual's tables."""

SUITES = (
    "request",
    "ranking",
    "lookup",
    "cold",
    "export",
    "space",
    "swap",
    "feast",
    "scale",
    "search",
    "maps",
    "delta",
    "stream",
    "model",
    "formats",
)
