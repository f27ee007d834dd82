"""Intent classification that conditions slot filling (after Stack-Propagation, Qin et al. 2019)."""

import torch
from torch import Tensor, nn

from rnnhub.nn.pooling import Pooling


class IntentHead(nn.Module):
    """An intent classifier with a tag bias for each intent, in place of the paper's second decoder.

    The bias is initialized to zero, so adding this head to a trained tagger does not change its tags.
    """

    def __init__(self, size: int, intent_count: int, tag_count: int) -> None:
        super().__init__()
        self.pooling = Pooling("max", size, bidirectional=False)
        self.scorer = nn.Linear(size, intent_count)
        self.tag_bias = nn.Parameter(torch.zeros(intent_count, tag_count))

    def forward(self, x: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
        """Map x (batch, time, size) to intent logits (batch, intents) and the expected tag bias (batch, tags)."""
        logits = self.scorer(self.pooling(x, lengths)).float()
        return logits, logits.softmax(-1) @ self.tag_bias.float()
