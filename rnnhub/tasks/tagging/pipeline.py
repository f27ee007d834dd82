"""The pipeline from texts to entities, in the format of transformers' aggregated token classification."""

import functools
import logging
import re
from collections.abc import Iterable, Sequence
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from pydantic import Field

from rnnhub.data.loading.dataset import pad_sequences
from rnnhub.tasks.base.options import Strings, TransformersOptions
from rnnhub.tasks.base.pipeline import MAX_WHOLE_TEXT_CHARACTERS, Pipeline, Record
from rnnhub.tasks.tagging.model import TaggingModel
from rnnhub.tasks.tagging.segments import Segment, split_segments
from rnnhub.tasks.tagging.spans import realign_spans
from rnnhub.text.schemes import Span, to_tags
from rnnhub.text.sentences import join_words
from rnnhub.utils.errors import RnnhubError

logger = logging.getLogger(__name__)

TAGS_PER_TOKEN_COST = 256  # the scores of this many tags take about as much memory as the encoder does for a token
_NON_WHITESPACE = re.compile(r"\S+")


class TaggingOptions(TransformersOptions):
    intent: bool = Field(False, description="Return {intent, score, slots} for each text, with the entities as slots.")
    ignore_labels: Strings = Field((), description="Labels whose entities are omitted.")
    aggregation_strategy: Literal["simple", "first", "average", "max"] = Field(
        "simple", description="No effect: every strategy gives whole entities."
    )
    stride: int | None = Field(None, description="No effect: long texts are always segmented.")


_PARSE_OPTIONS = TaggingOptions.model_construct(intent=True)


class _Prediction(NamedTuple):
    """The prediction for a segment or a whole text."""

    spans: list[Span]  # in characters of the whole text
    scores: list[float]  # of the spans, if requested
    intents: list[tuple[np.ndarray, int]]  # for each segment with tokens: the probabilities (intents,), the token count


class TaggingPipeline(Pipeline[TaggingOptions]):
    model: TaggingModel
    options_class, max_characters = TaggingOptions, MAX_WHOLE_TEXT_CHARACTERS

    def check_options(self, options: TaggingOptions) -> None:
        if options.intent and not self.model.config.intents:
            logger.warning("intent requires a model that was trained on data with intents, but this one has none.")

    def predict(self, inputs: str | Iterable[str], options: TaggingOptions) -> Any:
        """Return a list of `{"entity_group", "score", "word", "start", "end"}` for each text.

        `word` is `text[start:end]`, and `score` is the probability of exactly that span with that label. With plain
        tags, each word is an entity.
        """
        build_result = self._build_parse if options.intent else self._build_entities

        def predict_group(texts: list[str], sizes: list[int]) -> list[Any]:
            predictions = zip(texts, self._predict_texts(texts, is_raw=True), strict=True)
            return [build_result(text, prediction, options.ignore_labels) for text, prediction in predictions]

        return self._map_groups(predict_group, inputs)

    def parse(self, inputs: str | Iterable[str]) -> Any:
        """Predict intents and slots, as a call with `intent=True` does.

        Args:
            inputs: one text or several.

        Returns:
            `{"intent", "score", "slots"}` for each text: the intent, its probability and the entities. The first two
            are None for a blank text, and for a model without intents.
        """
        return self.predict(inputs, _PARSE_OPTIONS)

    def tag(self, words: Sequence[str] | Sequence[Sequence[str]]) -> list[Any]:
        """Tag pre-tokenized text.

        Args:
            words: a list of words, or a list of such lists.

        Returns:
            A tag for each word, nested like `words`, in the tagging scheme of the training data.
        """
        if not isinstance(words, list | tuple):
            raise RnnhubError("tag takes a list of words; for a text, call the pipeline itself.")
        is_single = all(isinstance(word, str) for word in words)
        sentences: Any = [words] if is_single else words
        if not all(isinstance(s, list | tuple) and all(isinstance(word, str) for word in s) for s in sentences):
            raise RnnhubError("tag takes a list of words, or a list of such lists, and each word must be a text.")
        joined = [join_words(sentence) for sentence in sentences]
        texts = [text for text, _ in self._load_inputs(text for text, _ in joined)]
        tags = []
        for (_, offsets), prediction in zip(joined, self._predict_texts(texts, is_raw=False), strict=True):
            numbered = [Span(index, index + 1, span.label) for index, span in enumerate(prediction.spans)]
            spans = realign_spans(numbered, [span[:2] for span in prediction.spans], offsets, self.model.has_plain_tags)
            tags.append(to_tags(spans, len(offsets), self.model.config.scheme))
        return tags[0] if is_single else tags

    def format_columns(self, result: list[Record] | Record) -> Record:
        if isinstance(result, list):
            return {"entities": _format_entities(result)}
        score = f"{result['score']:.4f}" if result["intent"] else ""
        return {"intent": result["intent"] or "", "score": score, "slots": _format_entities(result["slots"])}

    def _build_parse(self, text: str, prediction: _Prediction, ignore_labels: Sequence[str]) -> Record:
        intent = score = None
        if intents := prediction.intents:
            probabilities = sum(count * row for row, count in intents) / sum(count for _, count in intents)
            intent, score = self.model.config.intents[np.argmax(probabilities)], float(np.max(probabilities))
        return {"intent": intent, "score": score, "slots": self._build_entities(text, prediction, ignore_labels)}

    def _build_entities(self, text: str, prediction: _Prediction, ignore_labels: Sequence[str]) -> list[Record]:
        is_plain = self.model.has_plain_tags
        return [
            {"entity_group": span.label, "score": score, "word": text[start:end], "start": start, "end": end}
            for span, score in zip(prediction.spans, prediction.scores, strict=True)
            if span.label not in ignore_labels
            # The model does not see whitespace, so a plain tag can span several words.
            for start, end in (
                map(re.Match.span, _NON_WHITESPACE.finditer(text, *span[:2])) if is_plain else [span[:2]]
            )
        ]

    def _predict_texts(self, texts: list[str], is_raw: bool) -> list[_Prediction]:
        """Batch the segments of all `texts` by their token counts. Only raw texts have a layout, and get scores."""
        merged = [_Prediction([], [], []) for _ in texts]
        predict = functools.partial(self._predict_segments, with_scores=is_raw)
        token_cost = -(-len(self.model.tags) // TAGS_PER_TOKEN_COST)
        for segments in split_segments(self.model, ((text, is_raw) for text in texts)):
            sizes = [token_cost * len(segment.words.ids) for segment in segments]
            for segment, prediction in zip(segments, self._run_batches(predict, segments, sizes), strict=True):
                for total, part in zip(merged[segment.text_index], prediction, strict=True):
                    total += part
        return merged

    def _predict_segments(self, segments: list[Segment], with_scores: bool) -> list[_Prediction]:
        ids, lengths = pad_sequences([segment.words.ids for segment in segments])
        bounds, bound_counts = pad_sequences([segment.words.bounds for segment in segments])
        emissions, logits = self.model.compute_joint_scores(ids.to(self.device), lengths, bounds.to(self.device))
        if any(segment.line_starts for segment in segments):
            is_line_start = torch.zeros(bounds.shape)
            for row, segment in enumerate(segments):
                is_line_start[row, segment.line_starts] = 1
            emissions = self.model.forbid_continuation(emissions, is_line_start.to(self.device))
        word_counts = bound_counts - 1
        best_tags, decoded = self.model.decode(emissions, word_counts)
        predictions = [_Prediction([], [], []) for _ in segments]
        for (_, offset, words, _), spans, prediction in zip(segments, decoded, predictions, strict=True):
            for first, last, label in spans:
                start, end = words.get_character_span(first, last)
                prediction.spans.append(Span(offset + start, offset + end, label))
        indices = [(row, start, end) for row, spans in enumerate(decoded) for start, end, _ in spans]
        if with_scores and indices:
            scores = self.model.crf.span_probabilities(emissions, best_tags, indices, lengths=word_counts).tolist()
            for (row, _, _), score in zip(indices, scores, strict=True):
                predictions[row].scores.append(score)
        if logits is not None:
            rows = logits.softmax(-1).numpy(force=True).astype(np.float64)
            for probabilities, token_count, prediction in zip(rows, lengths.tolist(), predictions, strict=True):
                if token_count:
                    prediction.intents.append((probabilities, token_count))
        return predictions


def _format_entities(entities: list[Record]) -> str:
    return "; ".join(f"{e['word']} [{e['entity_group']} {e['score']:.2f}]" for e in entities)
