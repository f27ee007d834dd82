"""The pipeline from texts to labels, in the format of transformers' text-classification pipeline."""

import collections
import functools
import heapq
import unicodedata
from collections.abc import Iterable
from typing import Any

from torch import Tensor

from rnnhub.data.loading.dataset import pad_sequences
from rnnhub.tasks.base.labels import format_label_columns, rank_labels, select_labels
from rnnhub.tasks.base.options import LabelOptions, TopK, TransformersOptions
from rnnhub.tasks.base.pipeline import (
    MAX_WHOLE_TEXT_CHARACTERS,
    Pipeline,
    Record,
    check_positive_integer,
    wrap_single_result,
)
from rnnhub.tasks.classification.model import ClassificationModel
from rnnhub.tasks.classification.segments import align_tokens
from rnnhub.text.sentences import Span
from rnnhub.utils.errors import RnnhubError


class ClassificationOptions(TransformersOptions, LabelOptions):
    pass


class ClassificationPipeline(Pipeline[ClassificationOptions]):
    model: ClassificationModel
    options_class, max_characters = ClassificationOptions, MAX_WHOLE_TEXT_CHARACTERS

    def predict(self, inputs: str | Iterable[str], options: ClassificationOptions) -> Any:
        """Return `[{"label", "score"}]` for one text, and one such dict for each of several.

        With `top_k`, each text gives a list. So does a multi-label model: by default, the labels with a score over 0.5.
        """
        predict_batch = functools.partial(self._predict_labels, top_k=options.top_k)
        return wrap_single_result(self._map_inputs(predict_batch, inputs, self.model.encode))

    def key_terms(self, inputs: str | Iterable[str], count: int = 5) -> Any:
        """Find the words with the highest attention weights, excluding punctuation.

        Args:
            inputs: one text or several.
            count: the maximum number of words per text.

        Returns:
            For each text, a list of `{"word", "start", "end", "score"}`. A score is the sum over a word's occurrences,
            ignoring case, and the offsets are those of the occurrence with the highest weight.
        """
        self._check_attention_pooling("terms", "pooling", "document_pooling")
        if self.model.tokenizer.backend.pre_tokenizer is None:
            raise RnnhubError(
                "Key terms are words, but this model's tokenizer, a language model's, has only characters."
            )
        check_positive_integer("count", count)
        return self._map_inputs(functools.partial(self._find_key_terms, count=count), inputs)

    def key_sentences(self, inputs: str | Iterable[str], count: int = 3) -> Any:
        """Find the segments with the highest attention weights.

        Args:
            inputs: one text or several.
            count: the maximum number of segments per text.

        Returns:
            For each text, a list of `{"sentence", "start", "end", "score"}`.
        """
        if self.model.config.segments is None:
            raise RnnhubError("Key sentences require a hierarchical encoder: train with model.segments=sentences.")
        self._check_attention_pooling("sentences", "document_pooling")
        check_positive_integer("count", count)
        return self._map_inputs(functools.partial(self._find_key_sentences, count=count), inputs)

    def format_columns(self, result: Record | list[Record]) -> Record:
        return format_label_columns(result)

    def build_model_inputs(self, texts: list[str]) -> tuple[Tensor, Tensor, Tensor | None]:
        """Return one batch's ids (batch, time), lengths (batch,) and any segment lengths (batch, segments)."""
        return self._collate_rows(self.model.encode(texts))

    def _collate_rows(self, rows: list[dict[str, list[int]]]) -> tuple[Tensor, Tensor, Tensor | None]:
        ids, lengths = pad_sequences([row["ids"] for row in rows])
        has_sentences = self.model.config.segments == "sentences"
        segment_lengths = pad_sequences([row["segment_lengths"] for row in rows])[0] if has_sentences else None
        return ids.to(self.device), lengths, segment_lengths

    def _check_attention_pooling(self, unit: str, *keys: str) -> None:
        if missing := [f"model.{key}=attention" for key in keys if getattr(self.model.config, key) != "attention"]:
            raise RnnhubError(f"Key {unit} require attention weights: train with {' and '.join(missing)}.")

    def _predict_labels(self, rows: list[dict[str, list[int]]], top_k: TopK) -> list[Any]:
        probabilities = self.model.compute_probabilities(self.model(*self._collate_rows(rows)))
        if top_k == "default" and self.model.config.multi_label:
            ranked = rank_labels(probabilities, self.model.config.labels, None)
            return [[label for label in labels if label["score"] > 0.5] for labels in ranked]
        return select_labels(probabilities, self.model.config.labels, top_k)

    def _find_key_terms(self, texts: list[str], count: int) -> list[list[Record]]:
        results, attention = [], self.model.compute_token_attention(*self.build_model_inputs(texts))
        for text, weights in zip(texts, attention.tolist(), strict=True):
            occurrences = collections.defaultdict(list)
            for span, tokens in align_tokens(self.model.tokenizer, text, self.model.config.segments).iterate_words():
                if not all(unicodedata.category(c).startswith("P") for c in text[slice(*span)]):
                    occurrences[text[slice(*span)].casefold()].append((sum(weights[tokens]), span))
            terms = [(sum(weight for weight, _ in pairs), max(pairs)[1]) for pairs in occurrences.values()]
            results.append(_select_top_spans(text, "word", terms, count))
        return results

    def _find_key_sentences(self, texts: list[str], count: int) -> list[list[Record]]:
        results, segments = [], self.model.config.segments
        attention = self.model.segment_attention(*self.build_model_inputs(texts))
        for text, weights in zip(texts, attention.tolist(), strict=True):
            spans = align_tokens(self.model.tokenizer, text, segments).get_segment_spans(segments)
            results.append(_select_top_spans(text, "sentence", zip(weights, spans, strict=False), count))
        return results


def _select_top_spans(text: str, key: str, scored_spans: Iterable[tuple[float, Span]], count: int) -> list[Record]:
    best = heapq.nlargest(count, scored_spans, key=lambda pair: pair[0])
    return [{key: text[start:end], "start": start, "end": end, "score": score} for score, (start, end) in best]
