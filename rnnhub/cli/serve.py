"""`rnnhub serve`."""

import importlib.util
from typing import Annotated

import typer

from rnnhub.utils.errors import RnnhubError


def serve(
    models: Annotated[
        list[str] | None,
        typer.Argument(metavar="[MODEL]...", help="Folders or Hub repositories, to serve beside the bundled models."),
    ] = None,
    port: Annotated[int, typer.Option(min=0, max=65535, help="The port; 0 selects a free one.")] = 8000,
    host: Annotated[str, typer.Option(help="The address to listen on. There is no authentication.")] = "127.0.0.1",
    allow_host: Annotated[
        list[str] | None, typer.Option(help="An allowed host name besides localhost. May be repeated.")
    ] = None,
    device: Annotated[str, typer.Option(help="The device, such as cpu or cuda.")] = "cpu",
) -> None:
    """Serve models over HTTP, with a page on which to browse and try them."""
    if not all(map(importlib.util.find_spec, ("fastapi", "uvicorn", "websockets"))):
        raise RnnhubError("Serving needs the serve extra: pip install 'rnnhub[serve]'.")
    from rnnhub.serve import server

    server.serve(models or (), host=host, port=port, allowed_hosts=allow_host or (), device=device)
