"""The ASGI application and its routes."""

import asyncio
import functools
import mimetypes
from collections.abc import AsyncIterator, Iterable
from pathlib import Path
from typing import Annotated

from fastapi import Depends, FastAPI, Request, Response, WebSocket
from fastapi.responses import FileResponse
from fastapi.staticfiles import StaticFiles
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from rnnhub import __version__
from rnnhub.hub.resolve import ModelName
from rnnhub.serve import cards, schema
from rnnhub.serve.limits import HTTPError, MemoryBudget, ReserveBytes
from rnnhub.serve.middleware import OriginCheckMiddleware
from rnnhub.serve.models import ServedModel, resolve_served_models
from rnnhub.serve.requests import parse_request, read_body
from rnnhub.serve.responses import (
    build_json_response,
    cancel_on_disconnect,
    describe_error,
    run_inference,
    serve_websocket,
)
from rnnhub.tasks.base.pipeline import Device
from rnnhub.utils.errors import RnnhubError, make_unknown_name_error

STATIC_DIRECTORY = Path(__file__).with_name("static")
DESCRIPTION = (
    "Requests and results are in the Hugging Face inference format, so huggingface_hub.InferenceClient can be given "
    "a model's address. Live audio goes over a WebSocket at the same address."
)


def create_app(named: Iterable[ModelName] = (), *, hosts: Iterable[str] = (), device: Device = None) -> FastAPI:
    """Create the server's ASGI application.

    Args:
        named: model directories or Hub repositories to serve in addition to the bundled models.
        hosts: the allowed host names in addition to localhost and IP addresses.
        device: the device on which the models run.

    Returns:
        The FastAPI application.
    """
    models, budget = resolve_served_models(named, device), MemoryBudget()
    # FastAPI's documentation pages load their scripts from a CDN.
    app = FastAPI(title="rnnhub", version=__version__, description=DESCRIPTION, docs_url=None, redoc_url=None)
    app.state.models = models
    app.add_middleware(OriginCheckMiddleware, hosts=tuple(hosts))
    for error_class in (RnnhubError, HTTPException, ClientDisconnect):
        app.add_exception_handler(error_class, _handle_error)
    mimetypes.add_type("text/javascript", ".js")  # Windows' registry may map it to another type
    app.mount("/static", StaticFiles(directory=STATIC_DIRECTORY))

    def get_model(name: str) -> ServedModel:
        if name not in models:
            raise HTTPError(404, str(make_unknown_name_error("model", name[:80], models)))
        return models[name]

    async def open_reservation() -> AsyncIterator[ReserveBytes]:
        """Hold a request's bytes in the budget until its response has been sent."""
        with budget.open_reservation() as reserve_bytes:
            yield reserve_bytes

    @app.post("/models/{name:path}", openapi_extra=schema.build_operation(models))
    async def predict(request: Request, reserve_bytes: Annotated[ReserveBytes, Depends(open_reservation)]) -> Response:
        """Run a model. The body depends on the model's task."""
        model = get_model(request.path_params["name"])
        try:
            body = await read_body(request, model.handler_class.max_body_bytes, reserve_bytes)
            handler = await model.get_handler()
            inference = parse_request(handler, body, request.headers.get("content-type", ""))
            return await cancel_on_disconnect(request, run_inference(model.worker, handler, inference))
        except Exception as error:  # handled here, since uvicorn closes the connection after an unhandled error
            return await _handle_error(request, error)

    @app.websocket("/models/{name:path}")
    async def predict_live(
        socket: WebSocket, name: str, reserve_bytes: Annotated[ReserveBytes, Depends(open_reservation)]
    ) -> None:
        await serve_websocket(socket, functools.partial(get_model, name), reserve_bytes)

    @app.get("/models")
    async def list_models() -> Response:
        """List each model's name, task, languages, size in bytes, summary, license, terms and scores."""
        return build_json_response([model.metadata for model in models.values()])

    @app.get("/models/{name:path}")
    async def describe_model(name: str) -> Response:
        """Return one model's metadata, its widget, and its card as a tree of elements."""
        model = get_model(name)
        handler = await model.get_handler()
        widget = {"kind": handler.widget, **handler.get_widget_settings()}
        card = await asyncio.to_thread(cards.parse_card, model.card)
        return build_json_response(model.metadata | {"widget": widget, "card": card})

    @app.get("/health")
    async def get_health() -> Response:
        """Return the numbers of waiting jobs, completed jobs and batches. It responds even if the models are busy."""
        workers = [model.worker for model in models.values()]
        counts = {
            "waiting": sum(len(worker.queue) for worker in workers),
            "jobs": sum(worker.job_count for worker in workers),
            "batches": sum(worker.batch_count for worker in workers),
        }
        return build_json_response({"status": "ok", **counts})

    @app.get("/", include_in_schema=False)
    @app.get("/docs", include_in_schema=False)
    async def get_page() -> Response:
        return FileResponse(STATIC_DIRECTORY / "index.html")

    return app


async def _handle_error(request: Request, error: Exception) -> Response:
    if isinstance(error, ClientDisconnect):
        return Response(status_code=400)  # the client never receives it
    if isinstance(error, HTTPException):
        error = HTTPError(error.status_code, f"{error.detail}. /docs lists the routes.")
    return build_json_response(*describe_error(error))
