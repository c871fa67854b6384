"""Put one worker's application together."""

from functools import cache, partial
from typing import Any, NoReturn

import msgspec
from fastapi import Depends, FastAPI, Request
from fastapi.exceptions import RequestValidationError
from fastapi.openapi.utils import get_openapi
from starlette.exceptions import HTTPException

from kvexport import __version__
from kvexport.errors import RequestError
from kvexport.server.access import Access
from kvexport.server.http import console, probes, routing, v1, v2
from kvexport.server.http.failures import Failure
from kvexport.server.http.gateway import PUBLIC, Gateway
from kvexport.server.messages import SCHEMAS, Error
from kvexport.server.service import metrics
from kvexport.server.service.service import Service
from kvexport.server.settings import Settings

_FAILURES = {
    "4XX": "The request is at fault: 400 or 422, 401 without a key, 403, 404, or 413 or 431 past a limit.",
    "503": "The store is unreachable or has lost data, or the server is not ready or past its capacity.",
}
_CODES = {404: "route_not_found", 405: "method_not_allowed"}


def create_app(settings: Settings, access: Access, all_metrics: metrics.Gather) -> Gateway:
    service = Service(settings, all_metrics)
    app = FastAPI(
        dependencies=[Depends(routing.refuse_repeated_parameters)],
        docs_url=None,  # FastAPI's own page needs a CDN, so the console has another.
        redoc_url=None,
        redirect_slashes=False,
        lifespan=lambda _: service.running(),
        generate_unique_id_function=lambda route: route.name,
        responses={code: {"description": why, "content": routing.content(Error)} for code, why in _FAILURES.items()},
        exception_handlers={HTTPException: _no_route, RequestValidationError: _bad_parameter},
        title="kvexport",
    )
    app.state.service = service
    for module in (v1, v2, probes, console):
        app.include_router(module.router)
    app.openapi = cache(partial(_openapi, app, access.needs_key))  # type: ignore[method-assign]
    return Gateway(app, service, access)


def _openapi(app: FastAPI, needs_key: bool) -> dict[str, Any]:
    document = get_openapi(title=app.title, version=__version__, routes=app.routes)
    _, schemas = msgspec.json.schema_components(routing.documented_types, ref_template=SCHEMAS)
    document["components"] = {"schemas": dict(sorted(schemas.items()))}
    if needs_key:
        document["components"]["securitySchemes"] = {"key": {"type": "http", "scheme": "bearer"}}
        for path, operations in document["paths"].items():
            for operation in operations.values():
                operation["security"] = [] if PUBLIC.fullmatch(path) else [{"key": []}]
    return document


# These two leave the reply to the gateway, as all other errors do.
async def _no_route(request: Request, error: HTTPException) -> NoReturn:
    message = f"{error.detail}: {request.method} {request.scope['path']!r:.200}. /docs lists the routes"
    raise Failure(
        error.status_code, _CODES.get(error.status_code, "invalid_request"), message, dict(error.headers or {})
    )


async def _bad_parameter(_: Request, error: RequestValidationError) -> NoReturn:
    raise RequestError("; ".join(f"the parameter {item['loc'][1]!r}: {item['msg']}" for item in error.errors()))
