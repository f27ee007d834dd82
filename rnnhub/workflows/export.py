"""Exports a model as a directory of ONNX graphs, which run without torch."""

import importlib
import importlib.util
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import safetensors.numpy

from rnnhub.exporting.directory import MANIFEST_FILE, find_replaceable_files, write_export
from rnnhub.exporting.substitutes import check_cells, make_traceable
from rnnhub.hub.manifest import TOKENIZER_NAME
from rnnhub.hub.serialization import deserialize_weights, serialize_weights
from rnnhub.models.pretrained import PreTrainedModel
from rnnhub.nn.embedding import get_merged_state_dict
from rnnhub.tasks import TASKS
from rnnhub.tasks.base.graphs import ExportSpec
from rnnhub.utils.errors import RnnhubError
from rnnhub.utils.paths import expand_user_path
from rnnhub.workflows.load import from_pretrained

MAX_PARAMETERS = 250_000_000  # an ONNX file is limited to 2 GB, and may hold a tied matrix twice


def export(model: Any, out: str | os.PathLike[str], *, int8: bool = False) -> list[Path]:
    """Write the task's ONNX graphs, the tokenizer and export.json.

    Nothing is written unless every graph agrees with PyTorch. Only an earlier export's own files are replaced.

    Args:
        model: a model's name or directory, or a loaded model.
        out: the output directory.
        int8: quantize and store the weights as `model.storage=int8` does. The arithmetic stays float32.

    Returns:
        The paths of the written files.
    """
    if not all(map(importlib.util.find_spec, ("onnx", "onnxruntime"))):
        raise RnnhubError("Exporting needs the onnx extra: pip install 'rnnhub[onnx]'.")
    from rnnhub.exporting import tracing, verification

    if getattr(model, "task", None) not in TASKS:
        model = from_pretrained(model)
    declare_graphs = load_export_declaration(model)
    spec, directory = declare_graphs(model), expand_user_path(out)
    file_names = {stem: f"{stem}.onnx" for stem in spec.graphs}
    contents = {TOKENIZER_NAME: model.serialize_tokenizer().encode()} if model.tokenizer_class else {}
    find_replaceable_files(directory, [*file_names.values(), *contents, MANIFEST_FILE])  # fail before tracing

    # Two copies on the CPU, in evaluation mode: one to trace, and an unmodified reference.
    weights = serialize_weights(get_merged_state_dict(model), "int8" if int8 else "float32")
    reference, traced = (
        model.from_state_dict(model.build_manifest(), model.serialize_tokenizer(), deserialize_weights(weights))
        for _ in range(2)
    )
    traced_graphs = declare_graphs(make_traceable(traced)).graphs
    quantized_weights = safetensors.numpy.load(weights) if int8 else {}
    graphs = {}
    for stem, graph in declare_graphs(reference).graphs.items():
        contents[file_names[stem]] = tracing.to_onnx(traced, traced_graphs[stem], quantized_weights)
        graphs[file_names[stem]] = verification.verify_graph(file_names[stem], contents[file_names[stem]], graph)
    description = {"task": model.task, "int8": int8, **spec.metadata, "graphs": graphs}
    return write_export(directory, contents, description | {"about": model.about.model_dump(mode="json")})


def load_export_declaration(model: PreTrainedModel) -> Callable[[Any], ExportSpec]:
    """Return the `declare_graphs` function of the model's task. Raise if `model` cannot be exported."""
    if not importlib.util.find_spec(name := f"rnnhub.tasks.{model.task}.export"):
        raise RnnhubError(f"A model for {model.task} cannot be exported: that task has no ONNX graphs.")
    check_cells(model)
    if (parameter_count := sum(parameter.numel() for parameter in model.parameters())) > MAX_PARAMETERS:
        raise RnnhubError(
            f"A model of {parameter_count:,} parameters cannot be exported; the maximum is {MAX_PARAMETERS:,}."
        )
    return importlib.import_module(name).declare_graphs
