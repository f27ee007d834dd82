"""A recursive network that labels every node, and a parser for text without a tree.

Both use one recurrent encoder. A leaf is a word, which the tokenizer may split into several tokens.
"""

from collections.abc import Sequence

import torch
from pydantic import Field, NonNegativeFloat, PositiveFloat
from torch import Tensor, nn

from rnnhub.kernels.lengths import make_token_index
from rnnhub.kernels.transfer import to_device
from rnnhub.models.backbone import ResizableAxes, Size
from rnnhub.models.encoder import TextEncoder
from rnnhub.models.labeled import LabeledConfig, LabeledModel
from rnnhub.nn.recursive import Composition, Recursive, sum_rows
from rnnhub.nn.regularizers import apply_dropout
from rnnhub.tasks.trees.parser import SpanParser
from rnnhub.tasks.trees.preprocessing import tokenize_words
from rnnhub.text.tokenizer import Tokenizer


class TreeConfig(LabeledConfig):
    """The config of a recursive network and its parser."""

    composition: Composition = Field(
        "tree-lstm", description="The composition function: `tanh`, the binary `tree-lstm`, or `child-sum`."
    )
    node_size: Size | None = Field(None, description="The size of a node's vector; `hidden_size` if null.")
    leaf_context: bool = Field(True, description="Give each leaf the encoder's output in addition to its embedding.")
    parser_size: Size = Field(64, description="The size of the vectors with which the parser scores a split.")
    root_weight: NonNegativeFloat = Field(1.0, description="The loss weight of a root; other nodes have weight 1.")
    parser_weight: PositiveFloat = Field(0.5, description="The loss weight of each of the parser's splits.")


class TreeModel(LabeledModel):
    task, hub_task, config_class = "trees", "text-classification", TreeConfig

    def __init__(self, config: TreeConfig, tokenizer: Tokenizer) -> None:
        super().__init__(config, tokenizer)
        self.encoder = TextEncoder(config, tokenizer.size)
        embedding_size, context_size = self.encoder.input_size, self.encoder.output_size
        self.parser = SpanParser(context_size + embedding_size, config.parser_size)
        leaf_size = context_size * config.leaf_context + embedding_size
        self.tree = Recursive(config.composition, leaf_size, config.node_size or config.hidden_size, config.dropout)
        self.head = nn.Linear(self.tree.hidden_size, len(config.labels))

    def tokenize(self, sentences: list[list[str]]) -> list[tuple[list[int], list[int]]]:
        """Return each sentence's token ids, and the token count of each of its words."""
        return tokenize_words(self.tokenizer, sentences)

    def encode_words(self, ids: Tensor, lengths: Tensor, word_lengths: Tensor) -> Tensor:
        """Encode each word as the mean of its tokens' [encoder output; embedding].

        Args:
            ids: (batch, time)
            lengths: (batch,)
            word_lengths: (batch, words), on the CPU: each word's token count, with zeros at padding.

        Returns:
            (batch, words, width)
        """
        embedded = self.encoder.embed(ids)
        states, _ = self.encoder.backbone(embedded, lengths)
        padded = torch.cat([self.encoder.apply_dropout(states), embedded], -1)
        tokens = padded.flatten(0, 1)[make_token_index(lengths, ids)]
        word_indices = to_device(torch.repeat_interleave(word_lengths.flatten()), ids.device)
        sums = sum_rows(tokens, word_indices, word_lengths.numel()).unflatten(0, word_lengths.shape)
        return sums / to_device(word_lengths.clamp(min=1), ids.device)[..., None]

    def forward(self, words: Tensor, word_counts: Tensor, parents: Sequence[Sequence[int]]) -> Tensor:
        """Compute every node's logits.

        Args:
            words: (batch, words, width), from `encode_words`.
            word_counts: (batch,)
            parents: as for `Recursive.forward`.

        Returns:
            (nodes, labels), with the trees concatenated.
        """
        leaves = words[..., -self.tree.input_size :].flatten(0, 1)[make_token_index(word_counts, words)]
        return self.head(apply_dropout(self.tree(leaves, parents), self.config.dropout, self.training)).float()

    def describe_architecture(self) -> str:
        config, encoder = self.config, super().describe_architecture().partition(": ")[2]
        return (
            f"A recursive network ({config.composition}, {self.tree.hidden_size} wide) and a span parser, "
            f"on one recurrent encoder: {encoder}"
        )

    def get_resizable_axes(self) -> ResizableAxes:
        axes = super().get_resizable_axes()
        axes |= {name: {0: list(self.config.labels)} for name in ("head.weight", "head.bias")}
        if self.config.embedding_size == "one-hot":  # the columns after the encoder's states correspond to tokens
            columns = [f"state {index}" for index in range(self.encoder.output_size)] + self.tokenizer.tokens
            axes["parser.roles.weight"] = {1: columns}
            axes["tree.compose.leaf.weight"] = {1: columns[-self.tree.input_size :]}
        return axes
