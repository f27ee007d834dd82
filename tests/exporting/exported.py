"""Tiny models with random weights, and their exports."""

import json

import numpy as np
import onnxruntime
import torch

from rnnhub.tasks import TASKS
from rnnhub.text.transcripts import TranscriptTokenizer

TEXTS = ["We saw Ada near Oslo today. It was great! Then we left.", "", "Oslo", "Bo Lind left again, with Ada."]
COLUMNS = [
    {"name": "sales", "mean": 3.0, "deviation": 2.0, "least": 0.0, "gaps": True},
    {"name": "flat", "mean": 1.0, "deviation": 1.0, "least": 1.0, "gaps": False},
]
_TEXT = {"embedding_size": 6, "tokenizer": "character"}
SETTINGS = {
    "tagging": _TEXT | {"labels": ["LOC", "PER"]},
    "classification": _TEXT | {"labels": ["a", "b", "c"]},
    "embedding": _TEXT | {"vector_size": 5},
    "language_modeling": _TEXT,
    "translation": _TEXT,
    "autoencoding": _TEXT,
    "speech": {"mel_bins": 16, "channels": 4, "num_layers": 2},
    "signals": {"columns": COLUMNS, "labels": ["a", "b"]},
    "forecasting": {"columns": COLUMNS, "window": 10, "horizon": 5, "segment": 4},
}


def make_random_model(task, **settings):
    model_class, tokenizer = TASKS[task].load_class("Model"), None
    config = model_class.config_class.parse({"hidden_size": 8} | SETTINGS[task] | settings)
    if model_class.tokenizer_class is TranscriptTokenizer:
        tokenizer = TranscriptTokenizer.from_transcripts(TEXTS, True, False)
    elif model_class.tokenizer_class:
        tokenizer = model_class.tokenizer_class.train(config.tokenizer, TEXTS, 100, False)
    model = model_class(config, tokenizer).eval()
    for tensor in model.state_dict().values():  # a layer that starts as zeros or ones would hide errors
        if tensor.is_floating_point():
            tensor += 0.1 * torch.randn(tensor.shape)
    return model


def read_export_metadata(directory):
    return json.loads((directory / "export.json").read_bytes())


def run_graph(path, **inputs):
    """Run the ONNX graph at `path`, and return its outputs by name."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(path, options)
    outputs = session.run(None, {name: np.asarray(values) for name, values in inputs.items()})
    return dict(zip((output.name for output in session.get_outputs()), outputs, strict=True))
