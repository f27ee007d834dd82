"""`rnnhub export`."""

from pathlib import Path
from typing import Annotated

import typer

from rnnhub.cli.common import Model, print_table


def export(
    model: Model,
    out: Annotated[Path, typer.Option(help="The directory to write. Only an earlier export's files are replaced.")],
    int8: Annotated[
        bool, typer.Option("--int8", help="Store large matrices as int8, at a quarter of the size.")
    ] = False,
) -> None:
    """Write a model as ONNX, checked against PyTorch."""
    from rnnhub.workflows import export as workflow

    paths = workflow.export(model, out, int8=int8)
    print_table(("file", "bytes"), [(path, f"{path.stat().st_size:,}") for path in paths])
