"""The interface of a teacher model."""

import abc
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from torch import Tensor

from rnnhub.text.tokenizer import Tokenizer


class ForwardOutput(NamedTuple):
    """A teacher's tensors for one text, without its special tokens."""

    offsets: Tensor  # (tokens, 2): each token's start and end in the text
    scores: Tensor  # a tagger's logits (tokens, tags), a classifier's (1, labels), or an encoder's vector (1, size)
    hidden_states: Tensor  # (tokens, width), from one layer


class Teacher(abc.ABC):
    """A frozen model whose outputs are a student's targets."""

    name: str  # shown on the model card, so never a path
    fingerprint: str  # changes whenever the outputs might
    license: str
    terms: tuple[str, ...] = ()  # of its training data, if known
    hub_task: str  # the Hugging Face Hub's pipeline tag
    labels: tuple[str, ...] = ()  # one for each column of `ForwardOutput.scores`
    multi_label: bool = False

    @property
    @abc.abstractmethod
    def size(self) -> int:
        """The model's size in bytes."""

    @abc.abstractmethod
    def get_token_embeddings(self) -> tuple[Tokenizer, np.ndarray]:
        """Return the tokenizer, and the principal components (tokens, width) of its embeddings, largest first."""

    @abc.abstractmethod
    def iter_outputs(self, texts: Sequence[str]) -> Iterator[tuple[int, ForwardOutput]]:
        """Yield each text's index and output, in any order. No text may be blank."""

    @abc.abstractmethod
    def predict_texts(self, texts: Sequence[str]) -> object:
        """Run inference as the model's users would, to measure its throughput."""
