"""The pipeline from texts to embedding vectors."""

from collections.abc import Iterable
from typing import Any

import numpy as np
from torch import Tensor

from rnnhub.data.loading.dataset import pad_sequences
from rnnhub.tasks.base.options import TransformersOptions, VectorOptions
from rnnhub.tasks.base.pipeline import MAX_WHOLE_TEXT_CHARACTERS, Pipeline, Record
from rnnhub.tasks.embedding.model import EmbeddingModel


class EmbeddingOptions(TransformersOptions, VectorOptions):
    pass


class EmbeddingPipeline(Pipeline[EmbeddingOptions]):
    model: EmbeddingModel
    options_class, max_characters = EmbeddingOptions, MAX_WHOLE_TEXT_CHARACTERS

    def predict(self, inputs: str | Iterable[str], options: EmbeddingOptions) -> Any:
        """Return each text's vector as a list of floats."""
        return self._map_inputs(lambda texts: self.embed_batch(texts).tolist(), inputs)

    def encode(self, texts: str | Iterable[str]) -> np.ndarray:
        """Embed texts.

        Args:
            texts: one text or several.

        Returns:
            float32 unit vectors: (vector_size,) for one text, else (texts, vector_size). A blank text gives zeros.
        """
        vectors = self._map_inputs(lambda batch: list(self.embed_batch(batch).numpy(force=True)), texts)
        if isinstance(texts, str):
            return vectors
        return np.array(list(vectors), np.float32).reshape(-1, self.model.config.vector_size)

    def format_columns(self, result: list[float]) -> Record:
        return {"vector": str([round(value, 6) for value in result])}

    def embed_batch(self, texts: list[str]) -> Tensor:
        """Return the vectors (texts, vector_size) of one batch."""
        ids, lengths = pad_sequences(self.model.tokenizer.encode_batch(texts))
        return self.model(ids.to(self.device), lengths)
