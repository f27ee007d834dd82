"""The tagging LightningModule. As in seqeval, an entity is correct if its label and both boundaries are."""

import collections
from typing import Any

import torch.nn.functional as F
from torch import Tensor

from rnnhub.data.labels import NO_LABEL, merge_label_variants
from rnnhub.data.loading.dataset import Batch, MemmapDataset, unpad_column
from rnnhub.data.readers.tagging import SpannedText
from rnnhub.kernels.lengths import make_token_mask
from rnnhub.models.pretrained import PreTrainedModel
from rnnhub.tasks.base.pretrained_encoder import PretrainedEncoderModule
from rnnhub.tasks.tagging.data import Record, TaggingDataModule, infer_tag_scheme
from rnnhub.tasks.tagging.metrics import INTENT_METRICS, JointMetrics
from rnnhub.tasks.tagging.model import TaggingModel
from rnnhub.tasks.tagging.pipeline import TaggingPipeline
from rnnhub.tasks.tagging.segments import find_multiline_labels
from rnnhub.tasks.tagging.spans import realign_spans
from rnnhub.text.schemes import to_spans
from rnnhub.text.tokenizer import Tokenizer
from rnnhub.training.labeled_module import LabeledModule
from rnnhub.training.metrics import LabelMetrics, LabelPair
from rnnhub.utils.errors import RnnhubError

MAX_MULTILINE_RATIO = 0.1  # of a label's spans; a few may be annotation errors


class TaggingModule(PretrainedEncoderModule, LabeledModule):
    model_class, data_class, pipeline_class = TaggingModel, TaggingDataModule, TaggingPipeline
    graph_columns = ("ids", "bounds", "tags", "intent")

    def adapt_tokenizer(self, source_model: PreTrainedModel) -> Tokenizer:
        """A corpus is already split into words, so raw text must be split likewise before subword tokenization."""
        return source_model.get_word_tokenizer(self.config.lowercase)

    def infer_settings(self, data: TaggingDataModule) -> dict[str, Any]:
        statistics = data.get_label_statistics("train")
        scheme, counts = infer_tag_scheme(statistics), collections.Counter[str]()
        for tag, count in statistics.counts.items():
            counts.update({span.label: count for span in to_spans([tag], scheme)})
        if not counts:
            raise RnnhubError(f"{data.get_split_name('train')} has no entities to learn. Is data.tag_column right?")
        # Some part-of-speech tag sets distinguish tags only by case.
        labels = sorted(counts if scheme == "plain" else merge_label_variants(counts))
        intents = list(merge_label_variants(data.count_intents("train")))
        if self.config.intents and not intents and data.settings.intent_column is not False:
            data.warn_once(
                f"{data.get_split_name('train')} has no intents, so the model loses its own. See data.intent_column."
            )
        split_lines = self.config.split_lines and not _has_multiline_spans(data, counts)
        return {"scheme": scheme, "labels": labels, "intents": intents, "split_lines": split_lines}

    def get_primary_metrics(self) -> dict[str, str]:
        intents = {name: name for name in INTENT_METRICS if self.config.intents}
        if self.model.has_plain_tags:
            return {"accuracy": "recall"} | intents
        return {"f1": "f1"} | intents | {"precision": "precision", "recall": "recall"}

    def compute_monitor_value(self, scores: dict[str, float]) -> float:
        return super().compute_monitor_value(scores) + scores.get("intent_accuracy", 0)

    def create_metric(self, dataset: MemmapDataset | None, is_fitting: bool, **options: Any) -> LabelMetrics:
        return (JointMetrics if self.config.intents else LabelMetrics)(self.get_metric_labels(dataset), **options)

    def update_metric(self, metric: LabelMetrics, batch: Batch) -> None:
        metric.update(*self._evaluate_batch(batch))
        metric.subtract_rows(int(batch["is_continuation"].sum()))  # a text is one row, however many segments it has

    def _compute_outputs(self, batch: Batch) -> tuple[Tensor, Tensor | None, Tensor]:
        """Return the tag scores, the intent logits, and the summed loss of both."""
        emissions, logits = self.model.compute_joint_scores(batch["ids"], batch["ids_lengths"], batch["bounds"])
        if "is_line_start" in batch:
            emissions = self.model.forbid_continuation(emissions, batch["is_line_start"])
        loss = self.model.compute_loss(emissions, batch["tags"], batch["tags_lengths"])
        if logits is not None:
            intents = batch["intent"][:, 0]
            is_known = make_token_mask(batch["intent_lengths"], batch["intent"])[:, 0] & (intents < logits.shape[1])
            loss = loss + F.cross_entropy(logits, intents.where(is_known, -1), ignore_index=-1, reduction="sum")
        return emissions, logits, loss

    def compute_loss(self, batch: Batch) -> Tensor:
        return self._compute_outputs(batch)[-1]

    def _evaluate_batch(self, batch: Batch) -> tuple[list[list[LabelPair]], float, int]:
        """Return each example's label pairs, with any intent pair last, and the summed loss and its term count."""
        emissions, logits, loss = self._compute_outputs(batch)
        label_to_id = {label: label_id for label_id, label in enumerate(self.config.labels)}
        _, decoded = self.model.decode(emissions, batch["tags_lengths"])
        rows = []
        columns = (unpad_column(batch, column) for column in ("units", "words", "gold"))
        for spans, units, words, gold in zip(decoded, *columns, strict=True):
            spans = realign_spans(spans, _group_values(units, 2), _group_values(words, 2), self.model.has_plain_tags)
            true = {(start, end): label for start, end, label in _group_values(gold, 3)}
            predicted = {(start, end): label_to_id[label] for start, end, label in spans}
            rows.append([(true.get(span, NO_LABEL), predicted.get(span, NO_LABEL)) for span in true | predicted])
        if logits is not None:
            intents, predicted_intents = unpad_column(batch, "intent"), logits.argmax(-1).tolist()
            for row, intent, predicted_intent in zip(rows, intents, predicted_intents, strict=True):
                row.append((intent[0] if intent else NO_LABEL, predicted_intent))
        return rows, loss.item(), int(batch["tags_lengths"].sum())


def _has_multiline_spans(data: TaggingDataModule, span_counts: collections.Counter[str]) -> bool:
    """Return whether some label's training spans often cross hard line breaks, as postal addresses do."""

    def find_labels(record: Record) -> list[str]:
        return find_multiline_labels(record.text, record.spans) if isinstance(record, SpannedText) else []

    statistics = data.collect_statistics("multiline spans", find_labels, "train")
    for label, count in statistics.counts.items():
        if count > MAX_MULTILINE_RATIO * span_counts[label]:
            location = statistics.first_locations[label]
            data.warn_once(
                f"{count:,} {label} spans cross a line break or a tab (the first is in {location}), "
                "so model.split_lines is set to false."
            )
            return True
    return False


def _group_values(values: list[int], size: int) -> list[Any]:
    return list(zip(*[iter(values)] * size, strict=True))
