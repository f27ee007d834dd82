"""The OpenAPI description of `POST /models/{name}`, generated from each task's handler."""

import inspect
from collections.abc import Mapping
from typing import Any

from rnnhub.serve import limits
from rnnhub.serve.models import ServedModel
from rnnhub.serve.warnings import WARNINGS_HEADER
from rnnhub.tasks.base.handler import Handler

_ERROR_SCHEMA = {"type": "object", "properties": {"error": {"type": "string"}}, "required": ["error"]}
_ERROR_DESCRIPTIONS = {
    "400": "The request is invalid. The error names the cause.",
    "403": "The request is cross-origin, or its host name is not allowed.",
    "404": "No such model is served.",
    "408": f"The body took more than {limits.UPLOAD_TIMEOUT_SECONDS} seconds to arrive.",
    "413": "The request exceeds a limit, which the error names.",
    "503": "The queue is full. Retry after the time in Retry-After.",
}


def build_operation(models: Mapping[str, ServedModel]) -> dict[str, Any]:
    by_task: dict[str, list[ServedModel]] = {}
    for model in models.values():
        by_task.setdefault(model.entry.task, []).append(model)
    bodies = [
        _build_body_schema(task, group[0].handler_class, [model.entry.name for model in group])
        for task, group in by_task.items()
    ]
    return {
        "parameters": [{"name": "name", "in": "path", "required": True, "schema": {"enum": list(models)}}],
        "requestBody": {
            "required": True,
            "content": {"application/json": {"schema": {"anyOf": bodies}}, "application/octet-stream": {}},
        },
        "responses": {
            "200": {
                "description": "The result, or with stream, its events.",
                "headers": {
                    WARNINGS_HEADER: {"description": "A JSON array of warnings.", "schema": {"type": "string"}}
                },
                "content": {"application/json": {}, "text/event-stream": {}},
            },
            **{
                status: {"description": description, "content": {"application/json": {"schema": _ERROR_SCHEMA}}}
                for status, description in _ERROR_DESCRIPTIONS.items()
            },
        },
    }


def _build_body_schema(task: str, handler: type[Handler], names: list[str]) -> dict[str, Any]:
    inputs = dict(handler.input_schema)
    if handler.accepts_lists:
        array = {"type": "array", "items": inputs, "maxItems": limits.MAX_INPUTS}
        inputs = {"anyOf": [inputs, array], "description": f"{inputs['description']} Or a list of them."}
    properties = {"inputs": inputs, "parameters": handler.build_parameters_schema()}
    if handler.stream_events is not Handler.stream_events:
        properties["stream"] = {"type": "boolean", "default": False, "description": "Respond with server-sent events."}
    paragraphs = [
        f"Models: {', '.join(names)}.",
        f"Result: {inspect.getdoc(handler)}",
        f"Limits: {handler.max_cost:,} {handler.cost_unit}, in a body of {handler.max_body_bytes:,} bytes."
        + " The body may also be just the file." * handler.accepts_files,
    ]
    return {
        "title": task,
        "description": "\n\n".join(paragraphs),
        "type": "object",
        "required": ["inputs"],
        "properties": properties,
    }
