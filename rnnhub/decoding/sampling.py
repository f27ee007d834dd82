"""Sampling with temperature, top-k and top-p (Holtzman et al. 2020)."""

import math
import zlib
from collections.abc import Iterator, Sequence
from typing import Any, Protocol

import numpy as np
import torch
from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveInt
from torch import Tensor

from rnnhub.utils.settings import Settings

MIN_TEMPERATURE = 1e-20  # dividing by less could overflow, so lower temperatures decode greedily


class Scorer(Protocol):
    def __call__(self, tokens: Tensor, state: Any, /) -> tuple[Tensor, Any]:
        """Consume `tokens`, (batch,), and return the next token's logits, (batch, vocabulary), and the new state."""


class SamplingConfig(Settings):
    temperature: NonNegativeFloat = Field(1.0, description="Divisor of the logits; 0 is greedy decoding.")
    top_k: PositiveInt | None = Field(None, description="Sample from only this many of the most probable tokens.")
    top_p: float = Field(1.0, gt=0, le=1, description="Sample from the fewest tokens with this total probability.")
    seed: NonNegativeInt | None = Field(0, description="Sampling seed; null draws a new one for each call.")


def sample_tokens(
    scorer: Scorer,
    logits: Tensor,
    state: Any,
    prompts: Sequence[Sequence[int]],
    config: SamplingConfig,
    banned_ids: Sequence[int] = (),
) -> Iterator[Tensor]:
    """Sample continuations of `prompts` indefinitely.

    Args:
        scorer: the model's step function.
        logits: (batch, vocabulary), after the prompts.
        state: the scorer's state after the prompts.
        prompts: each row's token ids. They seed the row's generator, so its samples are independent of the batch.
        config: the temperature, truncation and seed.
        banned_ids: tokens that are never generated.

    Yields:
        Each step's tokens, (batch,).
    """
    keys = [zlib.crc32(np.asarray(prompt, "<i4").tobytes()) for prompt in prompts]
    generators = [np.random.default_rng(None if config.seed is None else [config.seed, key]) for key in keys]
    while True:
        if config.temperature < MIN_TEMPERATURE:
            ids = _mask_logits(logits, banned_ids).numpy().argmax(1)
        else:
            ids = _sample_categorical(compute_sampling_weights(logits, config, banned_ids), generators)
        tokens = torch.from_numpy(ids).to(logits.device)
        yield tokens
        logits, state = scorer(tokens, state)


def compute_sampling_weights(logits: Tensor, config: SamplingConfig, banned_ids: Sequence[int] = ()) -> Tensor:
    """Return unnormalized probabilities, (batch, vocabulary), on the CPU. Ties at the truncation cutoff are kept."""
    logits = _mask_logits(logits, banned_ids)
    if config.temperature != 1:
        logits.div_(min(config.temperature, 1 / MIN_TEMPERATURE))
    probabilities = logits.softmax(1)
    if config.top_k is None and config.top_p == 1:
        return probabilities
    # np.sort is many times faster than torch.topk, which also computes indices.
    weights = probabilities.numpy()
    descending = np.sort(weights)[:, ::-1][:, : config.top_k]
    cutoff_indices = np.full(len(descending), descending.shape[1] - 1)
    if config.top_p < 1:
        cumulative = torch.from_numpy(descending.copy()).cumsum(1, dtype=torch.float64).numpy()
        cutoff_indices = np.array([row.searchsorted(config.top_p * row[-1]) for row in cumulative])
    return torch.from_numpy(weights * (weights >= descending[np.arange(len(descending)), cutoff_indices, None]))


def _mask_logits(logits: Tensor, banned_ids: Sequence[int]) -> Tensor:
    logits = logits.to("cpu", torch.float32, copy=True)
    logits.numpy()[:, banned_ids] = -math.inf
    return logits


def _sample_categorical(weights: Tensor, generators: list[np.random.Generator]) -> np.ndarray:
    cumulative = weights.cumsum(1, dtype=torch.float64).numpy()  # float64 keeps the sums accurate and monotonic
    # The uniform variate lies in (0, 1], so the search never selects a token of weight zero.
    pairs = zip(cumulative, generators, strict=True)
    return np.array([row.searchsorted((1 - generator.random()) * row[-1]) for row, generator in pairs])
