"""Request parsing, with all size limits checked before a model runs."""

import asyncio
import codecs
import json
from typing import Any, NamedTuple

from starlette.requests import Request

from rnnhub.serve import limits
from rnnhub.serve.limits import HTTPError, ReserveBytes
from rnnhub.tasks.base.handler import Handler
from rnnhub.utils.errors import RnnhubError
from rnnhub.utils.settings import Settings

BODY_KEYS = ("inputs", "parameters", "stream", "options")  # the last controls Hugging Face's caches, and is ignored


class InferenceRequest(NamedTuple):
    items: list[Any]
    parameters: Settings
    cost: float  # as a fraction of the handler's `max_cost`
    is_single: bool  # false if the inputs were a list
    stream: bool


async def read_body(request: Request, max_bytes: int, reserve_bytes: ReserveBytes) -> bytes:
    def check_size(size: int) -> None:  # Starlette's RequestBodyLimitMiddleware would respond in plain text
        if size > max_bytes:
            raise HTTPError(413, f"The body exceeds this model's limit of {max_bytes:,} bytes.")

    check_size(int(request.headers.get("content-length", 0)))
    body = bytearray()
    try:
        async with asyncio.timeout(limits.UPLOAD_TIMEOUT_SECONDS):
            async for chunk in request.stream():
                check_size(len(body) + len(chunk))
                reserve_bytes(len(chunk))
                body += chunk
    except TimeoutError:
        raise HTTPError(408, f"The body took more than {limits.UPLOAD_TIMEOUT_SECONDS} seconds to arrive.") from None
    return bytes(body)


def parse_request(handler: Handler, body: bytes, content_type: str) -> InferenceRequest:
    prefix = body[:100].removeprefix(codecs.BOM_UTF8).lstrip()
    is_json = "json" in content_type or prefix.startswith(b"{")  # curl's default content type is a form
    fields = {"inputs": body} if handler.accepts_files and not is_json else parse_json_object(body)
    if "inputs" not in fields:
        raise RnnhubError('The body has no inputs. Send {"inputs": ..., "parameters": {...}}.')
    parameters = handler.parse_parameters(extract_parameters(fields))
    inputs, stream = fields["inputs"], fields.get("stream")
    is_single = not (handler.accepts_lists and isinstance(inputs, list))
    if stream not in (None, False) and not (stream is True and is_single):
        raise RnnhubError("stream must be true or false, and a stream has one input, not a list.")
    if not is_single and len(inputs) > limits.MAX_INPUTS:
        raise HTTPError(413, f"The request has {len(inputs):,} inputs, but the limit is {limits.MAX_INPUTS}.")
    by_name = {"The input": inputs} if is_single else {f"Input {index}": value for index, value in enumerate(inputs)}
    items = [handler.parse_input(value, name) for name, value in by_name.items()]
    if (cost := sum(handler.estimate_cost(item, parameters) for item in items)) > handler.max_cost:
        raise HTTPError(413, f"The request has {cost:,.0f} {handler.cost_unit}, but the limit is {handler.max_cost:,}.")
    relative_cost = max(cost / handler.max_cost, len(items) / limits.MAX_INPUTS)  # an empty input also has a cost
    return InferenceRequest(items, parameters, relative_cost, is_single, bool(stream))


def parse_json_object(body: bytes) -> dict[str, Any]:
    if body.count(b",") + body.count(b"[") + body.count(b":") > limits.MAX_JSON_VALUES:
        raise HTTPError(413, f"The body exceeds the limit of {limits.MAX_JSON_VALUES:,} values.")
    try:
        fields = json.loads(body)
    except (ValueError, RecursionError) as error:
        raise RnnhubError(f"The body is not JSON: {error!s:.100}.") from None
    if not isinstance(fields, dict):
        raise RnnhubError(f"The body must be a JSON object, not {fields!r:.60}.")
    return fields


def extract_parameters(fields: dict[str, Any]) -> dict[str, Any]:
    """Return the non-null parameters. Hugging Face's client puts those of feature extraction at the top level."""
    if not isinstance(values := fields.get("parameters") or {}, dict):
        raise RnnhubError(f"parameters must be a JSON object, not {values!r:.60}.")
    values = {key: value for key, value in fields.items() if key not in BODY_KEYS} | values
    if len(repr(values)) > limits.MAX_PARAMETER_CHARACTERS:
        raise HTTPError(413, f"The parameters exceed the limit of {limits.MAX_PARAMETER_CHARACTERS:,} characters.")
    return {key: value for key, value in values.items() if value is not None}
