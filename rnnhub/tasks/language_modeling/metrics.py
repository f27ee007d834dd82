"""A language model's metrics."""

from typing import Any

import torch
import torchmetrics
from torch import Tensor

from rnnhub.tasks.language_modeling.perplexity import compute_perplexities

SIZE_NAMES = ("tokens", "words", "characters", "rows")


class Perplexity(torchmetrics.Metric):
    """Perplexity per token and per word, and bits per character.

    Args:
        corpus_sizes: the whole corpus's count of each of `SIZE_NAMES`. If None, each batch adds its own.
    """

    full_state_update = False
    nll: Tensor
    token_count: Tensor
    batch_sizes: Tensor

    def __init__(self, corpus_sizes: dict[str, int] | None, **options: Any) -> None:
        super().__init__(**options)
        self.corpus_sizes = corpus_sizes
        self.carried_state: list[Tensor] = []  # the model's state after the previous window of this pass
        self.add_state("nll", torch.zeros((), dtype=torch.float64), "sum")
        self.add_state("token_count", torch.zeros((), dtype=torch.int64), "sum")
        self.add_state("batch_sizes", torch.zeros(len(SIZE_NAMES), dtype=torch.int64), "sum")

    def update(self, token_nll: Tensor, lengths: Tensor, sizes: dict[str, int]) -> None:
        """Add `token_nll`, (batch, time) with zeros at padding, for rows of `lengths`, (batch,)."""
        self.nll += token_nll.cpu().double().sum()
        self.token_count += lengths.sum()
        self.batch_sizes += torch.tensor([sizes.get(name, 0) for name in SIZE_NAMES])

    def compute(self) -> dict[str, Any]:
        """A Trainer may evaluate only some batches. Their mean loss is then extrapolated to the whole corpus."""
        sizes = self.corpus_sizes or dict(zip(SIZE_NAMES, self.batch_sizes.tolist(), strict=True))
        tokens, words, characters, rows = (sizes[name] for name in SIZE_NAMES)
        loss = self.nll.item() / max(1, self.token_count.item())
        return compute_perplexities(loss * tokens, tokens, words, characters) | {"loss": loss, "rows": rows}
