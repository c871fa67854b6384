"""The /v1 routes."""

import re
from collections.abc import Awaitable
from functools import partial
from typing import Annotated, Literal
from urllib.parse import parse_qs

from fastapi import APIRouter, Query, Request, Response

from kvexport.dtypes import Array, key_type_of
from kvexport.errors import RequestError
from kvexport.search.ranking import Best
from kvexport.server import messages
from kvexport.server.http import bodies
from kvexport.server.http.encodings import JSON, MSGPACK, NPY, Reply, choose, document, dtype_name, npy, spelled
from kvexport.server.http.routing import Posted, Served, documented
from kvexport.server.service.lookups import Answer
from kvexport.server.service.service import Service
from kvexport.server.service.tensors import read_tensors
from kvexport.snapshots.queries import OnMissing, Rows

LOOKUP_ROUTE = "/v1/models/{model}/lookup"

_FORMATS = {"json": JSON, "msgpack": MSGPACK, "npy": NPY}
_NUMBER = r"\s*(-?[0-9]{1,18})?\s*"
_AXIS = re.compile(f"{_NUMBER}(?::{_NUMBER})?(?::{_NUMBER})?")
_BOTH = (JSON, MSGPACK)

VersionParameter = Annotated[str | None, Query(description="A number or a label. The live version by default.")]

router = APIRouter(tags=["v1"])


@router.post(LOOKUP_ROUTE, **documented(messages.LookupReply, messages.LookupRequest, _BOTH))
async def lookup(model: str, posted: Posted, service: Served) -> Reply:
    """Rows of several tables, all from one version. `Content-Type` and `Accept` each choose JSON or msgpack."""
    sent, settings = choose(posted.headers.get(b"content-type", b"")), service.settings
    request = await bodies.parse(posted, service, partial(bodies.decode, messages.LookupRequest, sent, settings))
    return await _look_up(service, model, request, posted.headers.get(b"accept", b""))


@router.get("/v1/models", **documented(messages.ModelList))
async def list_models(service: Served) -> Response:
    """Every model, with its versions and labels."""
    models = await service.models()
    summaries = [messages.ModelSummary(m.name, m.live, m.labels, m.hold, m.versions, m.paused) for m in models]
    return document(messages.ModelList(summaries))


@router.get("/v1/models/{model}", **documented(messages.ModelReply))
async def describe_model(model: str, service: Served, version: VersionParameter = None) -> Response:
    """A model's versions and labels, and the tables and tensors of one version."""
    history = await service.history(model)
    reply = messages.ModelReply(model, None, history.live, history.labels, history.hold, history.versions, {}, {})
    reply.paused = history.paused
    if (wanted := history.live if version is None else version) is not None:
        snapshot = await service.snapshot_now(model, wanted)
        reply.version, reply.tables, reply.tensors = snapshot.version, dict(snapshot.tables), dict(snapshot.tensors)
    return document(reply)


@router.get("/v1/models/{model}/versions/{version}", **documented(messages.ContentsReply))
async def get_contents(model: str, version: str, service: Served) -> Response:
    """The tables and tensors of a version, by its number or label. It lists no other version, so it suits polling."""
    snapshot = await service.snapshot_now(model, version)
    return document(messages.ContentsReply(model, snapshot.version, dict(snapshot.tables), dict(snapshot.tensors)))


@router.get("/v1/models/{model}/tables/{name:path}", **documented(messages.LookupReply, None, _BOTH))
async def get_rows(
    model: str,
    name: str,
    key: Annotated[list[str], Query(description="Once for each key.")],
    request: Request,
    service: Served,
    version: VersionParameter = None,
    missing: OnMissing | None = None,
    dtype: messages.ReplyDtype | None = None,
    by_row: bool = False,
) -> Response:
    """One table's rows, for curl and browsers. The reply is that of a lookup."""
    _refuse_other_parameters(request, "key", "version", "missing", "dtype", "by_row")
    keys = _exact_keys(request) if "\N{REPLACEMENT CHARACTER}" in "".join(key) else key
    query = messages.LookupRequest({name: messages.TableQuery(keys, by_row=by_row)}, version, missing, dtype)
    return await _look_up(service, model, query, request.headers.get("accept", "").encode())


@router.get("/v1/models/{model}/tensors/{name:path}", **documented(messages.TensorReply, None, (*_BOTH, NPY)))
async def get_tensor(
    model: str,
    name: str,
    request: Request,
    service: Served,
    version: VersionParameter = None,
    part: Annotated[str, Query(alias="slice", description="As in NumPy: `0:10,:` or `3,::2`.")] = "",
    format: Annotated[Literal["json", "msgpack", "npy"] | None, Query(description="Overrides `Accept`.")] = None,
) -> Response:
    """A tensor, or a part of it."""
    _refuse_other_parameters(request, "version", "slice", "format")
    media_type = _FORMATS[format] if format else choose(request.headers.get("accept", "").encode(), (*_BOTH, NPY))
    index = [_axis(text) for text in part.split(",")] if part else []

    def encode(number: int, values: Array) -> Response:
        if media_type == NPY:
            return Response(npy(values), media_type=NPY)
        dtype, spelling = dtype_name(values.dtype), spelled(values, media_type)
        return document(messages.TensorReply(model, number, name, dtype, values.shape, spelling), media_type)

    return await service.tensor(model, version, name, index, encode, as_text=media_type == JSON)


@router.post("/v1/models/{model}/tensors", **documented(messages.TensorsReply, messages.TensorsRequest, _BOTH))
async def get_tensors(model: str, posted: Posted, service: Served) -> Response:
    """Several whole tensors, all from one version. `Content-Type` and `Accept` each choose JSON or msgpack."""
    sent, wanted = (choose(posted.headers.get(header, b"")) for header in (b"content-type", b"accept"))
    request = await bodies.parse(
        posted, service, partial(bodies.decode, messages.TensorsRequest, sent, service.settings)
    )

    def encode(number: int, arrays: dict[str, Array]) -> Response:
        tensors = {
            name: messages.TensorValues(dtype_name(values.dtype), values.shape, spelled(values, wanted))
            for name, values in arrays.items()
        }
        return document(messages.TensorsReply(model, number, tensors), wanted)

    return await read_tensors(service, model, request, encode, as_text=wanted == JSON)


def entry_reply(result: Rows | Best, media_type: str) -> messages.TableRows | messages.TableBest:
    if isinstance(result, Rows):
        vectors, found = result
        return messages.TableRows(
            dtype_name(vectors.dtype), vectors.shape, spelled(vectors, media_type), spelled(found, media_type)
        )
    keys, scores = spelled(result.keys, media_type), spelled(result.scores, media_type)
    return messages.TableBest(
        key_type_of(result.keys.dtype), dtype_name(result.scores.dtype), result.keys.shape, keys, scores
    )


def _look_up(service: Service, model: str, request: messages.LookupRequest, accept: bytes) -> Awaitable[Reply]:
    def encode(answer: Answer) -> Reply:
        tables = {name: entry_reply(result, wanted) for name, result in answer.tables.items()}
        return document(messages.LookupReply(answer.model, answer.version, tables), wanted)

    wanted = choose(accept)
    return service.lookup(model, request, encode, as_text=wanted == JSON)


def _refuse_other_parameters(request: Request, *known: str) -> None:
    """A mistyped `version` must not quietly give the live one."""
    for name in request.query_params:
        if name not in known:
            raise RequestError(f"the parameter {name!r:.80} is not one of {', '.join(known)}")


def _exact_keys(request: Request) -> list[bytes]:
    """FastAPI replaces bytes that are not UTF-8, which would make a stored key look absent."""
    query = parse_qs(request.scope["query_string"].decode("latin-1"), keep_blank_values=True, encoding="latin-1")
    return [key.encode("latin-1") for key in query["key"]]


def _axis(text: str) -> int | slice:
    match = _AXIS.fullmatch(text)
    if not match or not text.strip():
        raise RequestError(f"the slice part {text!r:.80} is neither an integer nor start:stop:step")
    return slice(*(int(number) if number else None for number in match.groups())) if ":" in text else int(match[1])
