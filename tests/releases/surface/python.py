"""The documented Python names, their signatures, and the attributes of what they return."""

import inspect
from contextlib import suppress

import pytest

import kvexport
from tests.releases.surface import sample
from tests.releases.surface.cli import export_keywords
from tests.releases.surface.facts import REQUIRES, shape_of

CLIENT_METHODS = "__init__ lookup lookup_many tensor tensors models describe contents"
METHODS = {
    "Store": "__enter__ close cache_stats models history snapshot export watcher writer commit discard promote "
    "rollback unlabel prune delete verify diff copy restore stream resume erase erased is_erased lift lift_all "
    "search_bytes",
    "Stream": "__enter__ add add_rows add_keys delete_rows together restart erased flush close",
    "Snapshot": "lookup lookup_many tensor scan tensor_blocks table_info tensor_info preload preload_searches",
    "DBWriter": "__enter__ add add_slice add_rows add_keys delete_rows finish abort",
    "Client": f"__enter__ close {CLIENT_METHODS}",
    "AsyncClient": f"__aenter__ aclose {CLIENT_METHODS}",
}


def collect(directory):
    yield from _names()
    source = sample.checkpoint(directory)
    with (
        kvexport.open_store(f"lmdb://{directory}/python", cache_mb=1) as store,
        kvexport.open_store(f"lmdb://{directory}/python-copy") as other,
    ):
        for call, result in _results(store, other, source):
            yield call, list(shape_of(result))
        yield from _options(store, other, source)


def signature(function):
    if inspect.iscoroutinefunction(function):
        yield "is awaited"
    parameters = [p for p in inspect.signature(function).parameters.values() if p.name != "self"]
    for position, parameter in enumerate(parameters, 1):
        if parameter.kind in (parameter.POSITIONAL_ONLY, parameter.POSITIONAL_OR_KEYWORD):
            yield f"takes {parameter.name} in place {position}"
        if parameter.kind in (parameter.KEYWORD_ONLY, parameter.POSITIONAL_OR_KEYWORD):
            yield f"takes {parameter.name} by name"
        if parameter.default is not parameter.empty:
            yield f"defaults {parameter.name} to {parameter.default!r}"
        elif parameter.kind not in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
            yield REQUIRES + parameter.name


def _names():
    for name in kvexport.__all__:
        member = getattr(kvexport, name)
        if inspect.isclass(member):
            bases = [
                base for base in member.__mro__ if base.__module__ == "builtins" or base.__name__ in kvexport.__all__
            ]
            yield f"kvexport.{name}", [f"is a {base.__name__}" for base in bases]
        else:
            yield f"kvexport.{name}", list(signature(member))
        for method in METHODS.get(name, "").split():
            if hasattr(member, method):
                yield f"{name}.{method}", list(signature(getattr(member, method)))


def _results(store, other, source):
    yield "DBWriter.report", sample.fill(store, "m").report
    snapshot = store.snapshot("m")
    yield "Store.snapshot()", snapshot
    yield "Snapshot.lookup()", snapshot.lookup("user", [7, 1])
    yield "Snapshot.lookup_many() with top", snapshot.lookup_many({"user": [7], "best": sample.SEARCH})
    yield "Snapshot.tensor()", snapshot.tensor("kernel")
    yield "Snapshot.scan()", list(snapshot.scan("user"))
    yield "Snapshot.tensor_blocks()", list(snapshot.tensor_blocks("kernel"))
    yield "Snapshot.table_info()", snapshot.table_info("user")
    yield "Snapshot.tensor_info()", snapshot.tensor_info("kernel")
    yield "Snapshot.preload()", snapshot.preload(wait=60)
    yield "Store.cache_stats()", store.cache_stats()
    yield "Store.models()", store.models()
    yield "Store.history()", store.history("m")
    yield "Store.verify()", store.verify("m")
    yield "Store.diff()", store.diff("m")
    yield "Store.copy()", store.copy("m", other)
    yield "Store.rollback()", store.rollback("m")
    yield "Store.promote()", store.promote("m", 2)
    yield "Store.export()", store.export(source, "m", allow_changes=True)
    yield "Store.prune()", store.prune("m", 1)
    writer = store.writer("m", job="j", part=0, parts=1)
    writer.add("kernel", sample.ROWS)
    writer.finish()
    yield "Store.commit()", store.commit("m", "j", allow_changes=True)
    yield "Store.watcher().look", callable(store.watcher(source, "m").look)
    yield "Store.delete()", store.delete("m")
    with pytest.raises(kvexport.NotFoundError) as raised:
        store.snapshot("m")
    yield "NotFoundError.kind", raised.value.kind


def _options(store, other, source):
    """A signature does not show what `**options` takes, so each keyword is tried."""
    store.export(source, "m")
    calls = {
        "Store.export": lambda **options: store.export(source, "m", **options),
        "Store.watcher": lambda **options: store.watcher(source, "m", **options),
        "Store.writer": lambda **options: store.writer("m", **options).abort(),
        "Store.verify": lambda **options: store.verify("m", **options),
        "Store.copy": lambda **options: store.copy("m", other, **options),
    }
    for name, call in calls.items():
        taken = []
        for keyword in export_keywords():
            with suppress(TypeError, ValueError):
                call(**{keyword: None})
                taken.append(f"takes {keyword}")
        yield f"{name}(**options)", taken
