"""JSON responses, server-sent events and WebSocket sessions.

A model's worker thread never uses a connection, so a slow or disconnected client cannot block it.
"""

import asyncio
import contextlib
import functools
import json
import logging
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine, Iterator
from typing import Any

from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response, StreamingResponse
from starlette.types import Send
from starlette.websockets import WebSocket, WebSocketDisconnect

from rnnhub.serve import limits
from rnnhub.serve.limits import HTTPError, ReserveBytes
from rnnhub.serve.models import ServedModel
from rnnhub.serve.requests import InferenceRequest, extract_parameters, parse_json_object
from rnnhub.serve.warnings import build_warning_headers, predict_with_warnings
from rnnhub.serve.worker import Job, Worker
from rnnhub.tasks.base.handler import Handler
from rnnhub.tasks.base.pipeline import Record
from rnnhub.utils.errors import RnnhubError

logger = logging.getLogger(__name__)

TIME_SLICE_SECONDS = 0.005  # for which a stream holds the worker thread before other jobs run
# huggingface_hub's client selects its exception class by these.
ERROR_TYPES = {400: "validation", 413: "validation", 503: "overloaded"}


class _EventStreamResponse(StreamingResponse):
    media_type = "text/event-stream"

    async def stream_response(self, send: Send) -> None:
        """Stream with a timeout, so that a client that stops reading does not keep its input in memory."""
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(limits.STREAM_TIMEOUT_SECONDS):
                await super().stream_response(send)


def to_json(value: object) -> str:
    """Serialize as ASCII, since a text may contain a lone surrogate or a Unicode line separator."""
    return json.dumps(value, allow_nan=False, separators=(",", ":"))


def build_json_response(value: object, status: int = 200) -> Response:
    return Response(to_json(value), status, {"retry-after": "1"} if status == 503 else None, "application/json")


def describe_error(error: Exception) -> tuple[dict[str, str], int]:
    """Return the response body and status. The details of an internal error go only to the log."""
    if not isinstance(error, RnnhubError):
        logger.error("A request failed.", exc_info=error)
        return {"error": "The server failed on this request. Its log has the cause."}, 500
    status = error.status if isinstance(error, HTTPError) else 400
    return {"error": str(error)} | ({"error_type": ERROR_TYPES[status]} if status in ERROR_TYPES else {}), status


async def run_inference(worker: Worker, handler: Handler, request: InferenceRequest) -> Response:
    items, parameters, cost, is_single, stream = request
    worker.check_capacity(cost)
    if stream:
        events = handler.stream_events(items[0], parameters)
        get_chunk = functools.partial(worker.run_function, _run_time_slice, events, cost=cost)
        first_chunk = await get_chunk()  # before the response starts, so that an early error sets its status
        return _EventStreamResponse(_iterate_chunks(first_chunk, get_chunk))
    predict = functools.partial(predict_with_warnings, handler=handler, parameters=parameters)
    outputs = await worker.run_job(Job(predict, items, parameters, cost)) if items else []
    results = [result for result, _ in outputs]
    response = build_json_response(handler.format_single_result(results[0]) if is_single else results)
    response.headers.update(build_warning_headers(message for _, messages in outputs for message in messages))
    return response


async def cancel_on_disconnect(request: Request, coroutine: Coroutine[Any, Any, Response]) -> Response:
    """Await `coroutine`, unless the client disconnects first. The request's body must have been read."""
    response, disconnect = asyncio.create_task(coroutine), asyncio.ensure_future(request.receive())
    try:
        await asyncio.wait([response, disconnect], return_when=asyncio.FIRST_COMPLETED)
        if not response.done():
            raise ClientDisconnect
        return response.result()
    finally:
        response.cancel()
        disconnect.cancel()


def _run_time_slice(events: Iterator[Record]) -> str:
    """Return the formatted events of one time slice, or "" at the end of the stream."""
    deadline, lines = time.monotonic() + TIME_SLICE_SECONDS, []
    for event in events:
        lines.append(_format_event(event))
        if time.monotonic() > deadline:
            break
    return "".join(lines)


def _format_event(value: Record) -> str:
    return f"data: {to_json(value)}\n\n"


async def _iterate_chunks(chunk: str, get_chunk: Callable[[], Awaitable[str]]) -> AsyncIterator[str]:
    try:
        while chunk:
            yield chunk
            chunk = await get_chunk()
    except Exception as error:
        yield _format_event(describe_error(error)[0])


async def serve_websocket(socket: WebSocket, get_model: Callable[[], ServedModel], reserve_bytes: ReserveBytes) -> None:
    """Receive a text with the parameters, then binary chunks, then any text to finish. Reply to all but the first."""
    await socket.accept()
    with contextlib.suppress(WebSocketDisconnect):
        try:
            async with asyncio.timeout(limits.STREAM_TIMEOUT_SECONDS):
                result = await _run_session(socket, get_model(), reserve_bytes)
        except TimeoutError:
            result = {"error": f"A live connection may last {limits.STREAM_TIMEOUT_SECONDS} seconds."}
        except WebSocketDisconnect:
            raise
        except Exception as error:
            result = describe_error(error)[0]
        await socket.send_text(to_json(result))
        await socket.close()


async def _run_session(socket: WebSocket, model: ServedModel, reserve_bytes: ReserveBytes) -> Record:
    if not isinstance(first_message := await _receive_message(socket), str):
        raise RnnhubError('The first message must be a text: {"parameters": {...}}.')
    parameters, handler = extract_parameters(parse_json_object(first_message.encode())), await model.get_handler()
    model.worker.check_capacity(0)
    session = await model.worker.run_function(handler.open_session, parameters)
    while isinstance(chunk := await _receive_message(socket), bytes):
        reserve_bytes(len(chunk))
        await socket.send_text(to_json(await model.worker.run_function(session.feed, chunk)))
    return await model.worker.run_function(session.finish)


async def _receive_message(socket: WebSocket) -> str | bytes:
    message = await socket.receive()
    if message["type"] == "websocket.disconnect":
        raise WebSocketDisconnect
    return message["bytes"] if message.get("text") is None else message["text"]
