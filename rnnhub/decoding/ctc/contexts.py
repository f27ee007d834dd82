"""A cache of language model states for the prefixes in a beam, evaluated lazily and in batches."""

import collections
import contextlib
import dataclasses
import itertools
from collections.abc import Iterable
from typing import Any, Protocol, runtime_checkable

import numpy as np
import torch
from torch import Tensor

from rnnhub.decoding.ctc.alphabet import MIN_LOG_PROB
from rnnhub.nn.modes import evaluation_mode
from rnnhub.text.reversible import ReversibleTokenizer
from rnnhub.utils.errors import RnnhubError

MAX_CACHED_CONTEXTS = 512  # in addition to those in the beam; each holds a vocabulary-sized array


@runtime_checkable
class LanguageModel(Protocol):
    """A language model for which a newline starts and ends a text."""

    tokenizer: ReversibleTokenizer

    def step(self, tokens: Tensor, state: Any) -> tuple[Tensor, Any]:
        """Implement `sampling.Scorer`. The state is None initially, then tensors with the batch on dimension 1."""

    def state_dict(self) -> dict[str, Tensor]:
        """Return the weights, which determine the device."""


@dataclasses.dataclass(slots=True, eq=False)
class Context:
    """A token sequence. Evaluation clears `parent`, so that earlier contexts can be freed."""

    id: int
    token: int
    parent: "Context | None"
    state: tuple[Tensor, ...] = ()
    log_probs: np.ndarray = dataclasses.field(init=False)  # (vocabulary,), of the next token


class ContextCache:
    """An LRU cache for one recording. Sharing it would change batch composition, and therefore rounding."""

    def __init__(self, model: LanguageModel) -> None:
        self.model, self.device = model, next(iter(model.state_dict().values())).device
        self._ids = itertools.count()
        self._contexts: collections.OrderedDict[tuple[int, int], Context] = collections.OrderedDict()
        self.start = Context(next(self._ids), model.tokenizer.newline, None)
        self._run_model([self.start], None)

    def get_child(self, parent: Context, token: int) -> Context:
        """Return the context of `parent`, which must be evaluated, followed by `token`."""
        key = parent.id, token
        context = self._contexts.setdefault(key, Context(next(self._ids), token, parent))
        self._contexts.move_to_end(key)
        if len(self._contexts) > MAX_CACHED_CONTEXTS:
            self._contexts.popitem(last=False)
        return context

    def evaluate_contexts(self, contexts: Iterable[Context]) -> None:
        """Compute `log_probs` for the contexts that lack them."""
        if pending := {context: context.parent.state for context in contexts if context.parent}:
            self._run_model([*pending], tuple(torch.stack(rows, 1) for rows in zip(*pending.values(), strict=True)))

    @torch.inference_mode()
    def _run_model(self, contexts: list[Context], state: tuple[Tensor, ...] | None) -> None:
        tokens = torch.tensor([context.token for context in contexts], device=self.device)
        with evaluation_mode(self.model) if isinstance(self.model, torch.nn.Module) else contextlib.nullcontext():
            logits, new_state = self.model.step(tokens, state)
        log_probs = logits.float().log_softmax(1).clamp(min=MIN_LOG_PROB).cpu().numpy()
        if np.isnan(log_probs).any():
            raise RnnhubError("The language model returned NaN scores; its weights may be corrupt.")
        parts = [part.unbind(1) for part in ([new_state] if isinstance(new_state, Tensor) else new_state)]
        for context, row, *rows in zip(contexts, log_probs, *parts, strict=True):
            # Copy, since a view would keep the whole batch in memory.
            context.parent, context.log_probs, context.state = None, row.copy(), tuple(each.clone() for each in rows)
