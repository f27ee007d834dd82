"""The trees LightningModule: a joint loss of node labels and parser splits, and metrics on trees and raw text."""

import collections
import itertools
from typing import Any

import torch.nn.functional as F
from torch import Tensor

from rnnhub.data.labels import NO_LABEL, merge_label_variants
from rnnhub.data.loading.dataset import Batch, MemmapDataset, decode_text_column, unpad_column
from rnnhub.kernels.lengths import make_token_index
from rnnhub.kernels.transfer import to_device
from rnnhub.models.pretrained import PreTrainedModel
from rnnhub.tasks.base.pretrained_encoder import PretrainedEncoderModule
from rnnhub.tasks.trees.data import TreeDataModule
from rnnhub.tasks.trees.metrics import RATE_METRICS, TreeMetrics
from rnnhub.tasks.trees.model import TreeModel
from rnnhub.tasks.trees.pipeline import TreePipeline
from rnnhub.tasks.trees.preprocessing import match_label
from rnnhub.text.tokenizer import Tokenizer
from rnnhub.training.labeled_module import LabeledModule, check_enough_labels
from rnnhub.utils.errors import RnnhubError


class TreeModule(PretrainedEncoderModule, LabeledModule):
    model_class, data_class, pipeline_class = TreeModel, TreeDataModule, TreePipeline
    fixed_settings = (*LabeledModule.fixed_settings, "composition", "node_size", "leaf_context", "parser_size")

    def adapt_tokenizer(self, source_model: PreTrainedModel) -> Tokenizer:
        return source_model.get_word_tokenizer(self.config.lowercase)

    def infer_settings(self, data: TreeDataModule) -> dict[str, Any]:
        counts = collections.Counter[str]()
        for label, count in data.get_label_statistics("train").counts.items():
            counts[match_label(self.config.labels, label)] += count
        labels = list(merge_label_variants(counts))
        check_enough_labels(labels, data)
        return {"labels": labels}

    def get_primary_metrics(self) -> dict[str, str]:
        return {name: name for name in RATE_METRICS}

    def compute_monitor_value(self, scores: dict[str, float]) -> float:
        return super().compute_monitor_value(scores) if scores.keys() & RATE_METRICS else -scores["loss"]

    def check_report(self, report: dict[str, Any], data_name: str, model_name: str) -> None:
        try:
            super().check_report(report, data_name, model_name)
        except RnnhubError as error:
            raise RnnhubError(f"{error} data.label_names renames them; for 0 to 4, set it to sst5.") from None

    def _compute_outputs(self, batch: Batch) -> tuple[Tensor, Tensor]:
        """Return the logits, (nodes, labels), and the summed loss, which skips labels that the model lacks."""
        model, counts = self.model, batch["labels_lengths"]
        words = model.encode_words(batch["ids"], batch["ids_lengths"], batch["sizes"])
        logits = model(words, batch["sizes_lengths"], unpad_column(batch, "parents"))
        labels = batch["labels"].flatten()[make_token_index(counts, batch["labels"])]
        targets = labels.where(labels < logits.shape[1], NO_LABEL)
        losses = F.cross_entropy(logits, targets, ignore_index=NO_LABEL, reduction="none")
        root_loss = losses[to_device(counts.cumsum(0) - 1, losses.device)].sum()
        parser_loss = model.parser.compute_loss(words, batch["splits"], batch["splits_lengths"])
        return logits, losses.sum() + (
            self.config.root_weight - 1
        ) * root_loss + self.config.parser_weight * parser_loss

    def compute_loss(self, batch: Batch) -> Tensor:
        return self._compute_outputs(batch)[1]

    def create_metric(self, dataset: MemmapDataset | None, is_fitting: bool, **options: Any) -> TreeMetrics:
        return TreeMetrics(self.get_metric_labels(dataset), **options)

    def update_metric(self, metric: TreeMetrics, batch: Batch) -> None:
        logits, loss = self._compute_outputs(batch)
        predictions, true_labels = iter(logits.argmax(-1).tolist()), unpad_column(batch, "labels")
        rows = [list(zip(row, itertools.islice(predictions, len(row)), strict=True)) for row in true_labels]
        metric.update(rows, loss.item(), len(logits))
        # Raw text goes through the pipeline, so that its sentence splitting, tokenization and parsing are evaluated.
        texts = decode_text_column(batch, "text")
        results = TreePipeline(self.model, batch["ids"].device).parse(texts, bracketed=False)
        for result, labels, phrases in zip(results, true_labels, unpad_column(batch, "phrases"), strict=True):
            if labels[-1] != NO_LABEL:
                metric.add_outcomes("raw_text_accuracy", [result["nodes"][-1]["label"] == metric.labels[labels[-1]]])
            predicted_phrases = {(node["start"], node["end"]) for node in result["nodes"]}
            metric.add_outcomes(
                "phrase_recall",
                (phrase in predicted_phrases for phrase in zip(phrases[::2], phrases[1::2], strict=True)),
            )
