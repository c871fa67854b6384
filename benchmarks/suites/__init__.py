"""One module a suite. Its docstring gives the method, and its `run(bench)` yields the results."""

SUITES = (
    "export",
    "shapes",
    "memory",
    "scale",
    "space",
    "lookup",
    "cache",
    "swap",
    "http",
    "latency",
    "feast",
    "delta",
    "cluster",
    "startup",
)
