"""Distillation of a tagger. The teacher's tokenizer and tag scheme may differ from the student's.

A word's targets (1 + 2 * labels,) are the teacher's log probabilities of O, each label's B, and each label's I.
"""

import functools
import itertools
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from rnnhub.data.columns import normalize_label
from rnnhub.data.loading.dataset import Batch, Example, pad_sequences
from rnnhub.data.readers.tagging import SpannedText
from rnnhub.kernels.lengths import make_token_mask
from rnnhub.kernels.transfer import to_device
from rnnhub.tasks.tagging.data import Record, TaggingDataModule, infer_tag_scheme
from rnnhub.tasks.tagging.module import TaggingModule
from rnnhub.tasks.tagging.spans import realign_spans, to_character_spans, to_word_spans
from rnnhub.text.schemes import OUTSIDE, InvalidTagError, Scheme, Span, detect_scheme, is_span_tag, parse_tag, to_spans
from rnnhub.text.sentences import join_words
from rnnhub.text.tokenizer import WordEncoding
from rnnhub.training.distillation.cache import TeacherOutput
from rnnhub.training.distillation.data import DistillationDataModule
from rnnhub.training.distillation.module import Annotation, DistillationModule, compute_soft_cross_entropy
from rnnhub.training.distillation.recurrent import RecurrentTeacher
from rnnhub.utils.errors import RnnhubError

_MIN_PROBABILITY = 1e-30


class TaggingTeacher(RecurrentTeacher):
    def __init__(self, name: str, directory: Path, pipeline: Any) -> None:
        super().__init__(name, directory, pipeline)
        self.labels = tuple(tag[2:] if self.model.has_plain_tags else tag for tag in self.model.tags)

    def compute_scores(self, texts: list[str], encodings: list[WordEncoding]) -> Sequence[Tensor]:
        ids, lengths = pad_sequences([encoding.ids for encoding in encodings])
        bounds, bound_counts = pad_sequences([encoding.bounds for encoding in encodings])
        marginals = self.model.crf.marginals(self.model(ids, lengths, bounds), lengths=bound_counts - 1)
        rows = zip(marginals.clamp(min=_MIN_PROBABILITY).log(), bounds.diff().clamp(min=0), strict=True)
        return [row.repeat_interleave(token_counts, 0) for row, token_counts in rows]


class TaggingStudent(DistillationModule):
    task_module_class, teacher_class = TaggingModule, TaggingTeacher
    input_columns = (*DistillationModule.input_columns, "bounds")
    default_settings = DistillationModule.default_settings | {"num_layers": 2}

    def infer_settings(self, data: DistillationDataModule) -> dict[str, Any]:
        tags: Sequence[str] = data.teacher.labels
        try:
            scheme = detect_scheme(tags)
        except InvalidTagError as error:
            raise RnnhubError(f"{data.teacher.name} cannot be a teacher. {error}") from None
        if scheme == "plain" and OUTSIDE in tags:  # entity labels without prefixes
            scheme, tags = "BIO", [tag if tag == OUTSIDE else f"I-{tag}" for tag in tags]
        parsed_tags = [parse_tag(tag, scheme) for tag in tags]
        labels = sorted({label for role, label in parsed_tags if role != OUTSIDE})
        if "" in labels:
            raise RnnhubError(f"{data.teacher.name} cannot be a teacher: its span tags have no labels.")
        columns = [
            0 if role == OUTSIDE else 1 + labels.index(label) + len(labels) * (role in "IE")
            for role, label in parsed_tags
        ]
        self._tags_to_targets = np.eye(1 + 2 * len(labels), dtype=np.float32)[columns]
        if scheme != "plain" and data.has_gold("train"):
            gold_scheme = infer_tag_scheme(data.gold.get_label_statistics("train"))
            scheme = scheme if gold_scheme == "plain" else gold_scheme
        return {"scheme": scheme, "labels": self.match_labels(labels, data)}

    def list_gold_labels(self, data: TaggingDataModule, split: str) -> Sequence[str]:
        statistics = data.get_label_statistics(split)
        return [span.label for tag in statistics.counts for span in to_spans([tag], infer_tag_scheme(statistics))]

    def build_targets(self, output: TeacherOutput, encoding: WordEncoding) -> Example:
        logits = output.scores[output.find_tokens([encoding.token_offsets[first][0] for first in encoding.bounds[:-1]])]
        probabilities = np.exp(logits - logits.max(1, keepdims=True), dtype=np.float32) @ self._tags_to_targets
        if not self.model.has_plain_tags:
            correct_attached_punctuation(probabilities, encoding)
        return {"targets": np.log(probabilities.clip(_MIN_PROBABILITY)).astype(np.float16), "bounds": encoding.bounds}

    def compute_distillation_loss(self, predictions: Tensor, batch: Batch, temperature: float) -> Tensor:
        word_counts = batch["targets_lengths"]
        targets = (batch["targets"] / temperature).softmax(-1) * make_token_mask(word_counts, batch["targets"])[
            ..., None
        ]
        probabilities = self._convert_to_tags(targets)[:, : predictions.shape[1]]
        loss = compute_soft_cross_entropy(predictions, probabilities, temperature).sum()
        if self.config.crf:  # the transitions get gradients only from whole paths
            path = self.model.crf.viterbi(4 * probabilities.clamp(min=1e-4).log(), lengths=word_counts)
            loss = loss + self.model.compute_loss(predictions, path, word_counts)
        return loss

    def _convert_to_tags(self, targets: Tensor) -> Tensor:
        """Convert (batch, words, 1 + 2 * labels), zero-padded, to (batch, words, tags), assuming independent words."""
        outside, (begin, inside) = targets[..., :1], targets[..., 1:].chunk(2, -1)
        follows_label = F.pad(begin + inside, (0, 0, 1, -1))  # the probability that the previous word has the label
        first, later = begin + inside * (1 - follows_label), inside * follows_label
        continues = torch.ones_like(first) if self.model.has_plain_tags else F.pad(inside, (0, 0, -1, 1))
        roles = [outside, first * continues, later * continues, later * (1 - continues), first * (1 - continues)]
        return torch.cat(roles, -1)[..., to_device(self._tag_columns, targets.device)]

    @functools.cached_property
    def _tag_columns(self) -> list[int]:
        labels = self.config.labels
        return [
            0 if role == OUTSIDE else 1 + len(labels) * "BIES".index(role) + labels.index(label)
            for role, label in (parse_tag(tag, "BIOES") for tag in self.model.tags)
        ]

    def _decode_spans(self, output: TeacherOutput) -> list[Span]:
        (encoding,) = self.model.tokenizer.encode_with_offsets([output.text])
        tags = [OUTSIDE, *(f"{role}-{label}" for role in "BI" for label in self.config.labels)]
        columns = np.argmax(self.build_targets(output, encoding)["targets"], 1) if encoding.ids else []
        return to_character_spans(to_spans([tags[column] for column in columns], "BIO"), encoding.get_word_offsets())

    def find_entities(self, output: TeacherOutput) -> Sequence[Span]:
        return () if self.model.has_plain_tags else self._decode_spans(output)

    def annotate_output(self, output: TeacherOutput) -> Annotation:
        return {"spans": [list(span) for span in self._decode_spans(output)]}

    def annotate_prediction(self, prediction: Any) -> Annotation:
        return {"spans": [[entity["start"], entity["end"], entity["entity_group"]] for entity in prediction]}

    def get_label_sets(self, annotation: Annotation, record: Record) -> tuple[set, set]:
        """Compare spans by the words that they overlap, as `TaggingModule._evaluate_batch` does."""
        is_plain = self.model.has_plain_tags
        if isinstance(record, SpannedText):
            word_offsets = self.model.tokenizer.encode_with_offsets([record.text])[0].get_word_offsets()
            gold = to_word_spans(map(Span._make, record.spans), word_offsets)
        else:
            scheme: Scheme = "plain" if is_plain else "BIOES" if all(map(is_span_tag, record.tags)) else "IO"
            word_offsets, gold = join_words(record.words)[1], to_spans(record.tags, scheme)
        span_offsets = [(start, end) for start, end, _ in annotation["spans"]]
        spans = [Span(index, index + 1, label) for index, (*_, label) in enumerate(annotation["spans"])]
        return _normalize_spans(realign_spans(spans, span_offsets, word_offsets, is_plain)), _normalize_spans(gold)


def _normalize_spans(spans: Iterable[Span]) -> set[Span]:
    return {Span(start, end, normalize_label(label)) for start, end, label in spans}


def correct_attached_punctuation(probabilities: np.ndarray, encoding: WordEncoding) -> None:
    """Correct `probabilities` (words, 1 + 2 * labels) in place, around punctuation that has no space before it.

    A teacher that was trained on words such as "P." or "12." had a loss only on their first subwords, so its
    predictions for the others are arbitrary. Such a mark, and the word attached after it, can only continue a span.
    """
    begin, inside = np.split(probabilities[:, 1:], 2, axis=1)
    for index, ((previous_start, end), (start, _)) in enumerate(itertools.pairwise(encoding.get_word_offsets()), 1):
        is_punctuation = not encoding.text[start].isalnum()
        if end == start and (is_punctuation or not encoding.text[previous_start].isalnum()):
            inside[index] += begin[index]
            begin[index] = 0
            if is_punctuation:
                excess = inside[index] * (1 - (begin[index - 1] + inside[index - 1]) / probabilities[index - 1].sum())
                inside[index] -= excess
                probabilities[index, 0] += excess.sum()
