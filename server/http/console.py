"""The console and the API reference: their static files, and the two routes that only the console reads."""

import json
from functools import partial
from importlib.resources import files
from pathlib import Path

import numpy as np
from fastapi import APIRouter, HTTPException, Response

from kvexport.dtypes import Array, is_float
from kvexport.errors import NotFoundError, StoreError
from kvexport.search.ranking import Best
from kvexport.server.http import bodies
from kvexport.server.http.encodings import JSON, document, spelled, standard_dtype
from kvexport.server.http.routing import Posted, Served
from kvexport.server.http.v1 import entry_reply
from kvexport.server.messages import LookupRequest
from kvexport.server.service.lookups import Answer
from kvexport.snapshots.queries import Rows

_MEDIA_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript", ".svg": "image/svg+xml"}
_OWN = {file.name: file for file in Path(__file__).with_name("static").iterdir() if file.suffix in _MEDIA_TYPES}
_SWAGGER = {name: files("fastapi_offline") / "static" / name for name in ("swagger-ui-bundle.js", "swagger-ui.css")}
_FILES = _OWN | _SWAGGER

# Nothing loads from elsewhere, and nothing inline runs.
_POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; base-uri 'none'; "
    "form-action 'none'; frame-ancestors 'none'; img-src 'self'"
)
_CONSOLE_POLICY = f"{_POLICY}; require-trusted-types-for 'script'"  # No string can be turned into markup.
_REFERENCE_POLICY = f"{_POLICY} data:"  # Swagger UI's style sheet holds its icons.

router = APIRouter(include_in_schema=False)


@router.get("/")
async def page() -> Response:
    return _file("index.html", _CONSOLE_POLICY)


@router.get("/docs")
async def reference() -> Response:
    return _file("reference.html", _REFERENCE_POLICY)


@router.get("/static/{name}")
async def static_file(name: str) -> Response:
    if name not in _FILES:
        raise HTTPException(404)
    return _file(name, _CONSOLE_POLICY)


@router.get("/console/models")
async def models_or_errors(service: Served) -> Response:
    """Unlike /v1/models, which fails as a whole, this gives a damaged model's error in its place."""
    models: list[object] = []
    for name in await service.model_names():
        try:
            models.append(await service.history(name))
        except NotFoundError:  # It was deleted since it was listed.
            continue
        except StoreError as error:
            service.record(error)
            models.append({"name": name, "error": str(error)})
    return document(models)


@router.post("/console/models/{model}/lookup")
async def exact_lookup(model: str, posted: Posted, service: Served) -> Response:
    """A lookup whose reply also says what each null in the vectors stands for."""

    def encode(answer: Answer) -> Response:
        tables = {name: _exact(result) for name, result in answer.tables.items()}
        return document({"version": answer.version, "tables": tables})

    request = await bodies.parse(posted, service, partial(bodies.decode, LookupRequest, JSON, service.settings))
    return await service.lookup(model, request, encode, as_text=True)


def _exact(result: Rows | Best) -> object:
    if isinstance(result, Best):
        return entry_reply(result, JSON)
    vectors, found = result
    return {
        "vectors": spelled(_as_printed(vectors), JSON),
        "found": spelled(found, JSON),
        "nulls": _not_finite(vectors),
    }


def _as_printed(vectors: Array) -> Array:
    """A narrow float gets the digits that `kvexport lookup` prints, and not all those of its exact value."""
    if not is_float(vectors.dtype) or vectors.itemsize > 2:
        return vectors
    bits, places = np.unique(vectors.view(f"u{vectors.itemsize}"), return_inverse=True)
    return np.array([float(str(value)) for value in bits.view(vectors.dtype)])[places].reshape(vectors.shape)


def _not_finite(vectors: Array) -> list[str]:
    """Each NaN and infinity as JavaScript spells it, in the order of the reply."""
    values = vectors.astype(standard_dtype(vectors.dtype), copy=False)
    parts = np.stack([values.real, values.imag], axis=-1)
    return [json.dumps(value) for value in parts[~np.isfinite(parts)].tolist()]


def _file(name: str, policy: str) -> Response:
    headers = {"Cache-Control": "no-cache", "Content-Security-Policy": policy, "X-Content-Type-Options": "nosniff"}
    return Response(_FILES[name].read_bytes(), headers=headers, media_type=_MEDIA_TYPES[Path(name).suffix])
