"""Builds a new text model, with random or pretrained embeddings."""

from typing import Any, TypeVar

import numpy as np
import torch
import torch.nn.functional as F

from rnnhub.hub.manifest import ModelCardData
from rnnhub.models.configuration import EncoderOnlyConfig
from rnnhub.models.pretrained import PreTrainedModel
from rnnhub.text.tokenizer import UNKNOWN_TOKEN, Tokenizer
from rnnhub.training.datamodule import TaskDataModule
from rnnhub.training.preprocessing.tokenizers import load_pretrained_embeddings, prune_tokenizer, train_tokenizer
from rnnhub.utils.errors import RnnhubError

BASIS_NORM = 4  # of a pretrained vector; it sets the projection's effective learning rate
_Model = TypeVar("_Model", bound=PreTrainedModel)


def initialize_model(model_class: type[_Model], config: Any, data: TaskDataModule) -> _Model:
    """Build a model whose tokenizer is trained on `data`, or loaded with `config.embeddings`."""
    if config.embeddings:
        model = initialize_from_embeddings(model_class, *load_pretrained_embeddings(config, data), data)
        model.about = model.about.replace(license="unknown")  # the vectors' license; an unset one would be ignored
        return model
    model = model_class(config, _apply_case_marks(train_tokenizer(model_class, config, data), config))
    if model.encoder.embedding is not None:
        _initialize_unknown_token(model.encoder.embedding.weight.data, model.tokenizer)
    return model


def initialize_from_embeddings(
    model_class: type[_Model], config: Any, tokenizer: Tokenizer, vectors: np.ndarray, data: TaskDataModule
) -> _Model:
    """Build a model whose embeddings start from `vectors` (tokens, any width), in descending order of variance."""
    if (size := config.embedding_size) == "one-hot":
        raise RnnhubError("model.embeddings cannot start one-hot inputs; give model.embedding_size a number.")
    if config.pretrained_tokens:
        original, tokenizer = tokenizer, prune_tokenizer(tokenizer, config.pretrained_tokens, data)
        vectors = vectors[np.array([original.backend.token_to_id(token) for token in tokenizer.tokens])]
    model = model_class(config, model_class.tokenizer_class(_apply_case_marks(tokenizer, config).backend))
    case_mark_vectors = torch.randn(model.tokenizer.size - len(vectors), vectors.shape[1])
    table = torch.cat([torch.from_numpy(vectors), case_mark_vectors])
    _initialize_unknown_token(table, model.tokenizer)
    leading_columns = table[:, :size] / (table[:, :size].std(correction=0) + 1e-12)
    assert model.encoder.embedding is not None
    model.encoder.embedding.weight.data.copy_(F.pad(leading_columns, (0, size - leading_columns.shape[1])))
    model.encoder.embedding.attach_basis(table * BASIS_NORM / table.shape[1] ** 0.5)
    notice = f"The embeddings started from {config.embeddings}, whose licence also applies."
    model.about = ModelCardData(terms=(notice,))
    return model


def _apply_case_marks(tokenizer: Tokenizer, config: Any) -> Tokenizer:
    return tokenizer.with_case_marks() if isinstance(config, EncoderOnlyConfig) and config.case_marks else tokenizer


def _initialize_unknown_token(table: torch.Tensor, tokenizer: Tokenizer) -> None:
    """Set the unknown token to the symbols' mean: it may be absent from training, and is usually an emoji."""
    symbols = [index for index, token in enumerate(tokenizer.tokens) if len(token) == 1 and not token.isalnum()]
    if UNKNOWN_TOKEN in tokenizer.tokens and symbols:
        table[tokenizer.tokens.index(UNKNOWN_TOKEN)] = table[symbols].mean(0)
