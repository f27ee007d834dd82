"""An n-gram language model with the interface of the recurrent one. text/ngrams.py describes its tables."""

from collections.abc import Iterable, Iterator
from typing import Annotated, ClassVar, Literal, Self

import numpy as np
import pydantic
import torch
from pydantic import Field
from torch import Tensor, nn

from rnnhub.kernels.lengths import make_token_mask
from rnnhub.kernels.transfer import to_device
from rnnhub.models.pretrained import PreTrainedModel
from rnnhub.tasks import TASKS
from rnnhub.text.ngrams import SmoothedNgrams, count_ngrams, smooth_add_alpha, smooth_kneser_ney
from rnnhub.text.reversible import ReversibleTokenizer
from rnnhub.text.tokenizer import TokenizerKind
from rnnhub.utils.settings import Settings

ABSENT = -1  # the index of an unseen n-gram, and the token before the start of a text
LAPLACE_ALPHA = 1.0

# The last n - 1 tokens, (1, batch, n - 1). As in a recurrent state, rows are selected along dimension 1.
History = tuple[Tensor]


class NgramConfig(Settings):
    inferred_fields: ClassVar[set[str]] = {"table_sizes"}
    storage: ClassVar[str] = "float32"

    ngram: int = Field(5, ge=1, le=16, strict=True, description="The n-gram order; setting it selects an n-gram model.")
    smoothing: Literal["kneser-ney", "add-alpha"] = Field("kneser-ney", description="The smoothing method.")
    alpha: float = Field(LAPLACE_ALPHA, ge=1e-9, le=1e9, description="The pseudo-count of add-alpha smoothing.")
    tokenizer: TokenizerKind = Field("subword", description="The token unit: word, subword or character.")
    vocab_size: int = Field(16_000, ge=2, description="The maximum vocabulary size, in tokens.")
    lowercase: bool = Field(False, description="Whether text is lowercased before tokenization.")
    table_sizes: tuple[Annotated[int, Field(ge=1, le=2**40)], ...] = Field(
        (), description="The numbers of distinct bigrams, trigrams and so on."
    )

    @pydantic.model_validator(mode="after")
    def _check_alpha(self) -> Self:
        if self.alpha != LAPLACE_ALPHA and self.smoothing != "add-alpha":
            raise ValueError("alpha needs model.smoothing=add-alpha")
        return self


class NgramTable(nn.Module):
    """The n-grams of one order, as buffers with the fields of `text.ngrams.SmoothedNgrams`."""

    keys: Tensor
    shares: Tensor
    rests: Tensor

    def __init__(self, size: int, context_count: int, vocab_size: int) -> None:
        super().__init__()
        self.vocab_size = vocab_size
        self.register_buffer("keys", torch.empty(size, dtype=torch.int64))
        self.register_buffer("shares", torch.empty(size))
        self.register_buffer("rests", torch.empty(context_count))

    def find_indices(self, contexts: Tensor, tokens: Tensor) -> Tensor:
        """Return the n-grams' indices. The arguments and the result have one shape, and may contain `ABSENT`."""
        keys = (contexts * self.vocab_size + tokens).where(tokens != ABSENT, ABSENT)
        indices = torch.searchsorted(self.keys, keys).clamp(max=len(self.keys) - 1)
        return indices.where(self.keys[indices] == keys, ABSENT)

    def get_backoff_weights(self, contexts: Tensor) -> Tensor:
        return self.rests[contexts].where(contexts != ABSENT, 1)

    def get_probabilities(self, contexts: Tensor, tokens: Tensor) -> Tensor:
        indices = self.find_indices(contexts, tokens)
        return self.shares[indices].where(indices != ABSENT, 0)

    def add_probabilities(self, probabilities: Tensor, contexts: Tensor) -> Tensor:
        """Add the n-grams that continue `contexts` (batch,) to `probabilities` (batch, vocabulary), in place."""
        starts, ends = torch.searchsorted(self.keys, torch.stack([contexts, contexts + 1]) * self.vocab_size)
        rows = torch.repeat_interleave(ends - starts)
        indices = torch.arange(len(rows), device=rows.device) + (ends - (ends - starts).cumsum(0))[rows]
        probabilities[rows, self.keys[indices] % self.vocab_size] += self.shares[indices]
        return probabilities


class NgramModel(PreTrainedModel):
    task, hub_task, config_class = "language_modeling", "text-generation", NgramConfig
    plain_metrics = TASKS[task].plain_metrics
    tokenizer_class = ReversibleTokenizer
    tokenizer: ReversibleTokenizer

    def __init__(self, config: NgramConfig, tokenizer: ReversibleTokenizer) -> None:
        """Allocate empty tables for loading weights. `from_tokens` estimates a new model."""
        super().__init__(config, tokenizer)
        # The zeros stand in for missing sizes, which then fail the shape check on loading.
        sizes = [1, tokenizer.size, *config.table_sizes, *[0] * config.ngram]
        self.tables = nn.ModuleList(NgramTable(sizes[n + 1], sizes[n], tokenizer.size) for n in range(config.ngram))

    @classmethod
    def from_tokens(cls, config: NgramConfig, tokenizer: ReversibleTokenizer, tokens: np.ndarray) -> Self:
        """Estimate a model from `tokens` (length,), the whole training text."""
        levels = count_ngrams(tokens, tokenizer.size, config.ngram)
        model = cls(config.replace(table_sizes=[len(level.keys) for level in levels[1:]]), tokenizer)
        return model.load_estimates(
            smooth_add_alpha(levels, config.alpha) if config.smoothing == "add-alpha" else smooth_kneser_ney(levels)
        )

    def load_estimates(self, estimates: Iterable[SmoothedNgrams]) -> Self:
        for table, smoothed in zip(self.tables, estimates, strict=True):
            table.load_state_dict({name: torch.from_numpy(values) for name, values in smoothed._asdict().items()})
        return self

    def forward(self, ids: Tensor, lengths: Tensor, state: History | None = None) -> tuple[Tensor, History]:
        """Map ids (batch, time) and lengths (batch,) to next-token log-probabilities (batch, time, vocabulary)."""
        text, state = self._prepend_history(ids, lengths, state)
        windows = text.unfold(1, self.config.ngram, 1).flatten(0, 1)
        return self._compute_log_probs(windows[:, 1:]).view(*ids.shape, self.tokenizer.size), state

    def compute_next_logits(self, ids: Tensor, lengths: Tensor, state: History | None = None) -> tuple[Tensor, History]:
        """Like `forward`, but only after each row's last token: (batch, vocabulary)."""
        _, state = self._prepend_history(ids, lengths, state)
        return self._compute_log_probs(state[0][0]), state

    def step(self, tokens: Tensor, state: History | None) -> tuple[Tensor, History]:
        """Advance by `tokens` (batch,), as a `decoding.sampling.Scorer`."""
        return self.compute_next_logits(tokens[:, None], torch.ones(len(tokens), dtype=torch.int64), state)

    def compute_token_nll(
        self, ids: Tensor, lengths: Tensor, targets: Tensor, state: History | None = None
    ) -> tuple[Tensor, History]:
        """Return each target's negative log-probability, (batch, time) with zeros at padding."""
        text, state = self._prepend_history(ids, lengths, state)
        probabilities = self._create_uniform(*ids.shape)
        for table, contexts, is_complete in self._iterate_contexts(text, ids.shape[1]):
            lower_order = self._get_backoff_distribution(probabilities, is_complete)
            backoff = table.get_backoff_weights(contexts) * lower_order
            probabilities = table.get_probabilities(contexts, targets) + backoff
        return -_compute_safe_log(probabilities).where(make_token_mask(lengths, ids), 0), state

    def _prepend_history(self, ids: Tensor, lengths: Tensor, state: History | None) -> tuple[Tensor, History]:
        """Return the history followed by `ids`, (batch, n - 1 + time), and the new history."""
        history_length = self.config.ngram - 1
        text = torch.cat([ids.new_full((len(ids), history_length), ABSENT) if state is None else state[0][0], ids], 1)
        last = to_device(lengths, ids.device)[:, None] + torch.arange(history_length, device=ids.device)
        return text, (text.gather(1, last)[None],)

    def _iterate_contexts(self, text: Tensor, time: int) -> Iterator[tuple[NgramTable, Tensor, Tensor]]:
        """Yield each table, its context indices at the last `time` tokens, and whether those contexts are complete."""
        contexts = text.new_zeros(len(text), text.shape[1] + 1)  # column i ends before token i
        is_complete = torch.ones_like(contexts, dtype=torch.bool)
        for length, table in enumerate(self.tables):
            assert isinstance(table, NgramTable)
            yield table, contexts[:, -time:], is_complete[:, -time:]
            if length + 1 < len(self.tables):
                contexts = table.find_indices(contexts[:, :-1], text[:, length:])
                is_complete = is_complete[:, :-1] & (text[:, length:] != ABSENT)

    def _compute_log_probs(self, histories: Tensor) -> Tensor:
        """Map `histories` (batch, n - 1) to log-probabilities (batch, vocabulary)."""
        probabilities = self._create_uniform(len(histories), self.tokenizer.size)
        for table, contexts, is_complete in self._iterate_contexts(histories, 1):
            lower_order = self._get_backoff_distribution(probabilities, is_complete)
            probabilities = table.add_probabilities(table.get_backoff_weights(contexts) * lower_order, contexts[:, 0])
        return _compute_safe_log(probabilities)

    def _create_uniform(self, *shape: int) -> Tensor:
        return torch.full(shape, 1 / self.tokenizer.size, device=next(self.buffers()).device)

    def _get_backoff_distribution(self, probabilities: Tensor, is_complete: Tensor) -> Tensor:
        """Return the lower-order distribution. Add-alpha backs off to a shorter context only at the start of a text."""
        if self.config.smoothing == "add-alpha":
            return probabilities.masked_fill(is_complete, 1 / self.tokenizer.size)
        return probabilities

    def describe_architecture(self) -> str:
        config, count = self.config, self.tokenizer.size + sum(self.config.table_sizes)
        smoothing = f"add-{config.alpha:g}" if config.smoothing == "add-alpha" else "modified Kneser-Ney"
        return f"An n-gram model of order {config.ngram}, with {smoothing} smoothing; {count:,} n-grams"


def _compute_safe_log(probabilities: Tensor) -> Tensor:
    """Return a finite logarithm, even where a product of small backoff weights underflows."""
    return probabilities.clamp(min=torch.finfo(torch.float32).tiny).log()
