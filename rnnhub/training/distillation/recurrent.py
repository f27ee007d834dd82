"""An rnnhub model as a teacher."""

import abc
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rnnhub.data.formats.word_vectors import project_on_principal_components
from rnnhub.data.loading.dataset import pad_sequences
from rnnhub.data.split_source import hash_files
from rnnhub.hub.manifest import Manifest
from rnnhub.hub.resolve import get_public_name, read_model_entry
from rnnhub.text.tokenizer import Tokenizer, WordEncoding
from rnnhub.training.distillation.teacher import ForwardOutput, Teacher


class RecurrentTeacher(Teacher):
    """A teacher that runs the model of a task's pipeline. A task's subclass sets `labels` and computes the scores."""

    def __init__(self, name: str, directory: Path, pipeline: Any) -> None:
        self.pipeline, self.model, self.entry = (
            pipeline,
            pipeline.model,
            read_model_entry(get_public_name(name), directory),
        )
        self.name, self.hub_task = self.entry.name, self.model.hub_task
        self.license, self.terms = self.model.about.license, self.model.about.terms
        self.fingerprint = hash_files((file, directory / file) for file in Manifest.read(directory).data_files)

    @abc.abstractmethod
    def compute_scores(self, texts: list[str], encodings: list[WordEncoding]) -> Sequence[Tensor]:
        """Return each text's `ForwardOutput.scores`."""

    @property
    def size(self) -> int:
        return self.entry.size

    def get_token_embeddings(self) -> tuple[Tokenizer, np.ndarray]:
        table = self.model.encoder.get_token_vectors()
        return self.model.tokenizer, project_on_principal_components(table.numpy(force=True))

    def iter_outputs(self, texts: Sequence[str]) -> Iterator[tuple[int, ForwardOutput]]:
        return enumerate(self.pipeline.map_batches(self._forward_batch, texts))

    def _forward_batch(self, texts: list[str]) -> list[ForwardOutput]:
        encodings = self.model.tokenizer.encode_with_offsets(texts)
        hidden_states = self.model.encoder(*pad_sequences([encoding.ids for encoding in encodings]))[0]
        rows = zip(encodings, self.compute_scores(texts, encodings), hidden_states, strict=True)
        return [
            ForwardOutput(torch.tensor(encoding.token_offsets).reshape(-1, 2), scores, states[: len(encoding.ids)])
            for encoding, scores, states in rows
        ]

    def predict_texts(self, texts: Sequence[str]) -> object:
        return self.pipeline(texts)
