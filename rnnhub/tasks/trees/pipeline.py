"""The pipeline from texts or bracketed trees to labels, in the format of transformers' text classification."""

import functools
import itertools
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from pydantic import Field, field_validator
from torch import Tensor

from rnnhub.data.formats.bracketed_trees import (
    DetokenizedText,
    Node,
    check_length,
    compute_parent_indices,
    detokenize_words,
    escape_label,
    escape_word,
    parse_tree,
    try_parse_tree,
)
from rnnhub.data.loading.dataset import pad_sequences
from rnnhub.tasks.base.labels import format_label_columns, rank_labels, select_labels
from rnnhub.tasks.base.options import LabelOptions, TransformersOptions
from rnnhub.tasks.base.pipeline import Pipeline, Record, wrap_single_result
from rnnhub.tasks.trees.model import TreeModel
from rnnhub.tasks.trees.tokenization import tokenize_sentences
from rnnhub.text.sentences import has_words
from rnnhub.utils.errors import RnnhubError


class TreeOptions(TransformersOptions, LabelOptions):
    bracketed: bool | None = Field(None, description="Whether inputs are bracketed trees or prose; null detects it.")
    tree: bool = Field(False, description="Return {text, nodes} for each input, with a label for every phrase.")

    @field_validator("bracketed", mode="before")
    @classmethod
    def _check_bracketed(cls, value: object) -> object:
        if value not in (True, False, None):
            raise ValueError(f"bracketed must be True, False or None; got {value!r}")
        return value


class _Sentence(NamedTuple):
    detokenized: DetokenizedText
    nodes: list[Node] | None  # None if the parser has to predict them


class _LabeledTree(NamedTuple):
    detokenized: DetokenizedText
    nodes: list[Node]
    logits: Tensor  # (nodes, labels)


class TreePipeline(Pipeline[TreeOptions]):
    model: TreeModel
    options_class = TreeOptions

    def predict(self, inputs: str | Iterable[str], options: TreeOptions) -> Any:
        """Return the root's `[{"label", "score"}]` for one input, and one such dict for each of several.

        With `top_k`, each input gives a list. With `tree`, the results are those of `parse`.
        """
        if options.tree:
            return self.parse(inputs, bracketed=options.bracketed)
        return wrap_single_result(self._map_inputs(functools.partial(self._predict_roots, options=options), inputs))

    def parse(self, inputs: str | Iterable[str], *, bracketed: bool | None = None) -> Any:
        """Label every node of each input's tree.

        Args:
            inputs: one text or several.
            bracketed: whether they are bracketed trees or prose. None detects it for each.

        Returns:
            `{"text", "nodes"}` for each input; a bracketed tree's text is detokenized. A node is
            `{"label", "score", "start", "end", "children"}` and covers `text[start:end]`. Its children are earlier
            indices in `nodes`, so the root is last.
        """
        if bracketed is not None:
            self.parse_options({"bracketed": bracketed})
        return self._map_inputs(lambda batch: [*map(self._build_tree, self._label_inputs(batch, bracketed))], inputs)

    def format_columns(self, result: Any) -> Record:
        if "nodes" not in result:
            return format_label_columns(result)
        return format_label_columns(result["nodes"][-1]) | {"tree": _format_tree(result["text"], result["nodes"])}

    def _load_input(self, value: str, index: int | None) -> tuple[tuple[str, str], int]:
        name = "The input" if index is None else f"Input {index}"
        check_length(len(value), name)
        return (value, name), len(value)

    def _predict_roots(self, inputs: list[tuple[str, str]], options: TreeOptions) -> list[Any]:
        logits = torch.stack([_pool_root_logits(trees) for trees in self._label_inputs(inputs, options.bracketed)])
        return select_labels(logits.softmax(-1), self.model.config.labels, options.top_k)

    def _build_tree(self, trees: list[_LabeledTree]) -> Record:
        """Join the trees of an input's sentences under one root."""
        spans: list[tuple[int, int, list[int]]] = []  # each node's start, end and children
        roots, logits = [], [tree.logits for tree in trees]
        for detokenized, nodes, _ in trees:
            offset = len(spans)
            spans += [(*detokenized.get_offsets(node), [offset + child for child in node.children]) for node in nodes]
            roots.append(len(spans) - 1)
        if len(roots) > 1:
            spans.append((spans[roots[0]][0], spans[-1][1], roots))
            logits.append(_pool_root_logits(trees)[None])
        labels = rank_labels(torch.cat(logits).softmax(-1), self.model.config.labels, 1)
        records = [
            label | {"start": start, "end": end, "children": children}
            for (label,), (start, end, children) in zip(labels, spans, strict=True)
        ]
        return {"text": trees[0].detokenized.text, "nodes": records}

    def _label_inputs(self, inputs: list[tuple[str, str]], bracketed: bool | None) -> list[list[_LabeledTree]]:
        """Batch the sentences of all `inputs` by their own lengths, so that a long one does not pad the others."""
        documents = [_split_sentences(text, name, bracketed) for text, name in inputs]
        sentences = list(itertools.chain(*documents))
        sizes = [detokenized.offsets[-1][1] - detokenized.offsets[0][0] for detokenized, _ in sentences]
        results = iter(self._run_batches(self._label_sentences, sentences, sizes))
        return [list(itertools.islice(results, len(document))) for document in documents]

    def _label_sentences(self, sentences: list[_Sentence]) -> list[_LabeledTree]:
        tokens = self.model.tokenize([sentence.detokenized.words for sentence in sentences])
        (ids, lengths), (word_lengths, word_counts) = map(pad_sequences, zip(*tokens, strict=True))
        words = self.model.encode_words(ids.to(self.device), lengths, word_lengths)
        unparsed = [row for row, sentence in enumerate(sentences) if sentence.nodes is None]
        parsed = iter(self.model.parser.parse(words[unparsed], word_counts[unparsed].tolist()))
        trees = [sentence.nodes or next(parsed) for sentence in sentences]
        logits = self.model(words, word_counts, [*map(compute_parent_indices, trees)]).cpu().split([*map(len, trees)])
        return list(map(_LabeledTree, (sentence.detokenized for sentence in sentences), trees, logits))


def _split_sentences(text: str, name: str, bracketed: bool | None) -> list[_Sentence]:
    if bracketed is None:
        try:
            tree = try_parse_tree(text, name)
        except RnnhubError as error:
            raise RnnhubError(f"{error} If it is prose, set bracketed to false.") from None
    else:
        tree = parse_tree(text, name) if bracketed else None
    if tree is None:
        return [_Sentence(detokenized, None) for detokenized in tokenize_sentences(text)]
    return [_Sentence(detokenize_words(tree.words), tree.nodes)]


def _pool_root_logits(trees: list[_LabeledTree]) -> Tensor:
    """Average the sentences' root logits, since no training tree teaches the network to compose sentences.

    A sentence without words, such as "---", is excluded: its confidently neutral logits would dominate the mean.
    """
    if len(trees) == 1:
        return trees[0].logits[-1]
    with_words = [tree for tree in trees if any(map(has_words, tree.detokenized.words))]
    return torch.stack([tree.logits[-1] for tree in with_words or trees]).mean(0)


def _format_tree(text: str, nodes: list[Record]) -> str:
    """Serialize a result of `parse` as a bracketed tree."""
    pieces, stack = [], [len(nodes) - 1]
    while stack:
        if (index := stack.pop()) < 0:
            pieces.append(")")
            continue
        node = nodes[index]
        word = "" if node["children"] else f" {escape_word(text[node['start'] : node['end']])}"
        pieces.append(f" ({escape_label(node['label'])}{word}")
        stack += [-1, *reversed(node["children"])]
    return "".join(pieces).lstrip()
