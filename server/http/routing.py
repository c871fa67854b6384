"""What the FastAPI routes share: the service, the request's body, and their entries in the OpenAPI document."""

from collections.abc import Sequence
from typing import Annotated, Any, cast

from fastapi import Depends, Request

from kvexport.errors import RequestError
from kvexport.server.http.bodies import Received
from kvexport.server.http.encodings import JSON, NPY
from kvexport.server.messages import ENTRY_REPLIES, SCHEMAS
from kvexport.server.service.service import Service

documented_types: set[type] = set(ENTRY_REPLIES)


async def _service(request: Request) -> Service:
    return cast(Service, request.app.state.service)


async def _received(request: Request) -> Received:
    return cast(Received, request.scope["received"])


Served = Annotated[Service, Depends(_service)]
Posted = Annotated[Received, Depends(_received)]


async def refuse_repeated_parameters(request: Request) -> None:
    """FastAPI would silently take the last value."""
    first: dict[str, str] = {}
    for name, value in request.query_params.multi_items():
        if name != "key" and first.setdefault(name, value) != value:
            raise RequestError(f"the parameter {name!r:.80} is given twice, with different values")


def documented(reply: type, request: type | None = None, media_types: Sequence[str] = (JSON,)) -> dict[str, Any]:
    """Give the keywords for a route's decorator. FastAPI cannot see the bodies, since msgspec reads and writes them."""
    keywords: dict[str, Any] = {"responses": {200: {"content": content(reply, media_types)}}}
    if request:
        bodies = content(request, media_types)
        bodies[JSON]["example"] = vars(request)["example"]
        keywords["openapi_extra"] = {"requestBody": {"required": True, "content": bodies}}
    return keywords


def content(kind: type, media_types: Sequence[str] = (JSON,)) -> dict[str, Any]:
    documented_types.add(kind)
    schema = {"$ref": SCHEMAS.format(name=kind.__name__)}
    return {name: {"schema": {"type": "string", "format": "binary"} if name == NPY else schema} for name in media_types}
