"""The ASGI application: authentication, request limits, and the mapping of errors to HTTP statuses."""

import hmac
import ipaddress
import time
from collections.abc import Mapping
from functools import lru_cache
from typing import Any

import msgspec
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.routing import Route

from sidstream.errors import InvalidInput, NoSuchVersion, RetiredVersion, SidstreamError
from sidstream.observability.logging import log
from sidstream.server.messages import MAX_REQUEST_BYTES, ErrorResponse
from sidstream.server.metrics import ServerMetrics
from sidstream.server.openapi import ENDPOINTS, Endpoint, build_openapi_document
from sidstream.server.operations import ServedVersion

_encode_json = msgspec.json.Encoder().encode


def create_app(versions: Mapping[int, ServedVersion | None], token: str | None, metrics: ServerMetrics) -> Starlette:
    """Create the application. Operations run on the event loop, since they are short and hold the GIL.

    Args:
        versions: None for a version that was already retired at startup.
        token: The bearer token that every request must carry. If None, the Host header must name loopback.
    """
    versions_by_text = {str(version_id): served for version_id, served in versions.items()}
    expected_token = None if token is None else token.encode()
    openapi_document = build_openapi_document(token is not None)

    def get_served_version(version_text: str) -> ServedVersion:
        if version_text not in versions_by_text:
            raise NoSuchVersion(f"this server has versions {list(versions)}, not {version_text:.20}")
        if (served := versions_by_text[version_text]) is None:
            raise RetiredVersion(f"version {version_text} has been retired")
        return served

    def create_route(endpoint: Endpoint) -> Route:
        decoder = endpoint.request_type and msgspec.json.Decoder(endpoint.request_type)
        durations = metrics.durations.labels(metrics.index_name, endpoint.name)

        async def handle_request(request: Request) -> Response:
            started_at = time.perf_counter()
            try:
                _authorize_request(request, expected_token)
                served = get_served_version(request.path_params["version"])
                body = decoder and _decode_body(decoder, await _read_body(request))
                response = _create_response(endpoint.operation(served, body))
            except Exception as error:  # noqa: BLE001 (an unexpected error is logged, and becomes a 500)
                response = await _create_error_response(request, error)
                metrics.errors.labels(metrics.index_name, endpoint.name, response.status_code).inc()
            durations.observe(time.perf_counter() - started_at)
            return response

        return Route(endpoint.path, handle_request, methods=[endpoint.method])

    async def get_openapi_document(request: Request) -> Response:
        _authorize_request(request, expected_token)
        return _create_response(openapi_document)

    routes = [*map(create_route, ENDPOINTS), Route("/openapi.json", get_openapi_document)]
    return Starlette(routes=routes, exception_handlers={HTTPException: _create_error_response})


def _authorize_request(request: Request, expected_token: bytes | None) -> None:
    if expected_token is None:
        # Prevents DNS rebinding, by which a web page could read from a loopback port.
        if not _is_loopback_host(request.headers.get("host", "")):
            raise HTTPException(421, "without server.token, the Host header must be localhost or a loopback address")
        return
    scheme, _, provided_token = request.headers.get("authorization", "").partition(" ")
    if not hmac.compare_digest(provided_token.encode("latin-1"), expected_token) or scheme.lower() != "bearer":
        raise HTTPException(401, "send server.token as `Authorization: Bearer TOKEN`", {"WWW-Authenticate": "Bearer"})


@lru_cache(maxsize=8)
def _is_loopback_host(host_header: str) -> bool:
    host = host_header[1:].partition("]")[0] if host_header.startswith("[") else host_header.partition(":")[0]
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"


async def _read_body(request: Request) -> bytearray:
    body = bytearray()
    async for chunk in request.stream():
        body += chunk
        if len(body) > MAX_REQUEST_BYTES:
            raise HTTPException(413, f"the request body exceeds the limit of {MAX_REQUEST_BYTES:,} bytes")
    return body


def _decode_body(decoder: msgspec.json.Decoder[Any], body: bytearray) -> Any:
    try:
        return decoder.decode(body)
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise InvalidInput(f"invalid request body: {error!s:.300}") from None
    except RecursionError:
        raise InvalidInput("the request body is nested too deeply") from None


def _create_response(body: object, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    return Response(_encode_json(body), status, headers, "application/json")


async def _create_error_response(request: Request, error: Exception) -> Response:
    match error:
        case HTTPException():
            hint = "; GET /openapi.json lists the endpoints" if error.status_code in (404, 405) else ""
            return _create_response(ErrorResponse(error.detail + hint), error.status_code, error.headers)
        case InvalidInput() | ClientDisconnect():
            status = 400
        case NoSuchVersion():
            status = 404
        case RetiredVersion():
            status = 410
        case SidstreamError():
            status = 503
        case _:
            log.error("request failed", path=request.url.path, exc_info=error)
            return _create_response(ErrorResponse("internal error; see the server's log"), 500)
    return _create_response(ErrorResponse(str(error)), status)
