"""The table of endpoints, and the OpenAPI document that is generated from it."""

from collections.abc import Callable
from importlib.metadata import version
from typing import Any, NamedTuple, get_type_hints

import msgspec

from sidstream.server.messages import MAX_REQUEST_BYTES, ErrorResponse, ResponseBody
from sidstream.server.operations import ServedVersion


class Endpoint(NamedTuple):
    # The operation id, and the `endpoint` label of the metrics.
    name: str
    method: str
    path: str
    operation: Callable[[ServedVersion, Any], ResponseBody]

    @property
    def request_type(self) -> Any:
        """None if the endpoint takes no body."""
        return get_type_hints(self.operation).get("request")

    @property
    def response_type(self) -> Any:
        return get_type_hints(self.operation)["return"]


ENDPOINTS = (
    Endpoint("describe", "GET", "/versions/{version}", ServedVersion.describe_version),
    Endpoint("lookup", "POST", "/versions/{version}/lookup", ServedVersion.lookup_sids),
    Endpoint("resolve", "POST", "/versions/{version}/resolve", ServedVersion.resolve_sids),
    Endpoint("items", "POST", "/versions/{version}/items", ServedVersion.list_items),
    Endpoint("allowed", "POST", "/versions/{version}/allowed", ServedVersion.find_allowed_codes),
    Endpoint("rank", "POST", "/versions/{version}/rank", ServedVersion.rank_items),
)

_ERROR_DESCRIPTIONS = {
    "400": "The request is invalid.",
    "401": "The bearer token is missing or wrong.",
    "404": "This server does not serve the version.",
    "410": "The version is retired.",
    "413": f"The body exceeds {MAX_REQUEST_BYTES} bytes.",
    "503": "The replica is temporarily unavailable. Retry.",
}


def build_openapi_document(requires_token: bool) -> dict[str, Any]:
    body_types = [ErrorResponse, *(t for e in ENDPOINTS for t in (e.request_type, e.response_type) if t is not None)]
    references, schemas = msgspec.json.schema_components(body_types, ref_template="#/components/schemas/{name}")
    contents = {
        body_type: {"content": {"application/json": {"schema": reference}}}
        for body_type, reference in zip(body_types, references, strict=True)
    }
    errors = {status: {"description": text, **contents[ErrorResponse]} for status, text in _ERROR_DESCRIPTIONS.items()}
    paths = {}
    for endpoint in ENDPOINTS:
        operation = {
            "operationId": endpoint.name,
            "summary": endpoint.operation.__doc__ or endpoint.name,
            "parameters": [{"name": "version", "in": "path", "required": True, "schema": {"type": "integer"}}],
            "responses": {"200": {"description": "Success.", **contents[endpoint.response_type]}, **errors},
        }
        if endpoint.request_type is not None:
            operation["requestBody"] = {"required": True, **contents[endpoint.request_type]}
        paths[endpoint.path] = {endpoint.method.lower(): operation}
    return {
        "openapi": "3.1.0",
        "info": {"title": "sidstream", "version": version("sidstream")},
        "paths": paths,
        "components": {"schemas": schemas, "securitySchemes": {"token": {"type": "http", "scheme": "bearer"}}},
        "security": [{"token": []}] if requires_token else [],
    }
