"""The listening socket and the uvicorn server."""

import contextlib
import gc
import ipaddress
import logging
import socket
from collections.abc import Iterable

import uvicorn
from starlette.types import ASGIApp

from rnnhub.hub.resolve import ModelName
from rnnhub.serve import limits
from rnnhub.serve.app import create_app
from rnnhub.tasks.base.pipeline import Device
from rnnhub.utils.errors import RnnhubError

logger = logging.getLogger(__name__)

SHUTDOWN_TIMEOUT_SECONDS = 5  # for requests in progress


def serve(
    models: Iterable[ModelName] = (),
    *,
    host: str = "127.0.0.1",
    port: int = 8000,
    allowed_hosts: Iterable[str] = (),
    device: Device = None,
) -> None:
    """Serve until a signal arrives. Port 0 selects a free port."""
    with bind_socket(host, port) as listener:
        app = create_app(models, hosts=[host, *allowed_hosts], device=device)
        address, port = listener.getsockname()[:2]
        url_host = f"[{address}]" if ":" in address else address
        logger.info(f"Serving {len(app.state.models)} models at http://{url_host}:{port} (Ctrl-C stops it).")
        if not ipaddress.ip_address(address).is_loopback:
            logger.warning("Anyone who can reach this address can use the models: there is no authentication.")
        for name in ("rnnhub.data", "rnnhub.tasks"):  # warnings about clients' inputs would fill the log
            logging.getLogger(name).setLevel(logging.ERROR)
        gc.freeze()  # otherwise each full collection scans every object that torch created, and delays requests
        with contextlib.suppress(KeyboardInterrupt):
            create_server(app).run([listener])


def bind_socket(host: str, port: int) -> socket.socket:
    if not host.strip():  # as from an unset shell variable. It would bind to all interfaces
        raise RnnhubError("The host is empty. Give an address, such as 127.0.0.1.")
    try:
        listener = socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except (OSError, OverflowError, TypeError) as error:
        reason = str(getattr(error, "strerror", None) or error).partition(" (while")[0].rstrip(".")
        raise RnnhubError(
            f"Cannot listen on {host!r}, port {port}: {reason}. Choose another --host or --port."
        ) from None
    # Connections inherit it. Without it, a response's body waits 40 ms for its headers to be acknowledged.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
    return listener


def create_server(app: ASGIApp) -> uvicorn.Server:
    config = uvicorn.Config(
        app,
        log_config=None,
        access_log=False,
        ws_max_size=limits.MAX_WEBSOCKET_MESSAGE_BYTES,
        ws_per_message_deflate=False,
        timeout_graceful_shutdown=SHUTDOWN_TIMEOUT_SECONDS,
    )
    return uvicorn.Server(config)
