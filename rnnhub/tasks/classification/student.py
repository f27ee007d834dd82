"""Distillation of a classifier."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch.nn.functional as F
from torch import Tensor

from rnnhub.data.columns import normalize_label, to_label
from rnnhub.data.loading.dataset import Batch
from rnnhub.data.readers.classification import LabeledText
from rnnhub.tasks.classification.data import ClassificationDataModule
from rnnhub.tasks.classification.module import ClassificationModule
from rnnhub.text.tokenizer import WordEncoding
from rnnhub.training.distillation.cache import TeacherOutput
from rnnhub.training.distillation.data import DistillationDataModule
from rnnhub.training.distillation.module import Annotation, DistillationModule, compute_soft_cross_entropy
from rnnhub.training.distillation.recurrent import RecurrentTeacher
from rnnhub.utils.errors import RnnhubError


class ClassificationTeacher(RecurrentTeacher):
    def __init__(self, name: str, directory: Path, pipeline: Any) -> None:
        super().__init__(name, directory, pipeline)
        self.labels, self.multi_label = self.model.config.labels, self.model.config.multi_label

    def compute_scores(self, texts: list[str], encodings: list[WordEncoding]) -> Sequence[Tensor]:
        return (self.model(*self.pipeline.build_model_inputs(texts)) / self.model.temperature).split(1)


class ClassificationStudent(DistillationModule):
    task_module_class, teacher_class = ClassificationModule, ClassificationTeacher

    def infer_settings(self, data: DistillationDataModule) -> dict[str, Any]:
        for name in ("segments", "class_weights"):
            if getattr(self.config, name):
                raise RnnhubError(f"model.{name} does not apply to a student.")
        teacher_labels = [to_label(label, data.teacher.name) for label in data.teacher.labels]
        return {"labels": self.match_labels(teacher_labels, data), "multi_label": data.teacher.multi_label}

    def match_labels(self, teacher_labels: Sequence[str], data: DistillationDataModule) -> list[str]:
        """Also accept the indices of the teacher's labels, if the data has the first and the last index."""
        gold_labels, indices = self.find_gold_labels(data).keys(), [*map(str, range(len(teacher_labels)))]
        if not {indices[0], indices[-1]} <= gold_labels <= set(indices) or not gold_labels.isdisjoint(teacher_labels):
            return super().match_labels(teacher_labels, data)
        mapping = ", ".join(f"{index} is {label}" for index, label in enumerate(teacher_labels))
        data.warn_once(f"Interpreting the labels as indices of the teacher's: {mapping:.200}.")
        return indices

    def list_gold_labels(self, data: ClassificationDataModule, split: str) -> Sequence[str]:
        return list(data.get_label_statistics(split).counts)

    def compute_distillation_loss(self, predictions: Tensor, batch: Batch, temperature: float) -> Tensor:
        teacher_logits = batch["targets"][:, 0] / temperature
        if self.config.multi_label:
            targets = teacher_logits.sigmoid()
            return temperature**2 * F.binary_cross_entropy_with_logits(
                predictions / temperature, targets, reduction="sum"
            )
        return compute_soft_cross_entropy(predictions, teacher_logits.softmax(-1), temperature).sum()

    def annotate_output(self, output: TeacherOutput) -> Annotation:
        labels, (logits,) = self.config.labels, output.scores
        if self.config.multi_label:
            return {"label": [label for label, logit in zip(labels, logits, strict=True) if logit > 0]}
        return {"label": labels[logits.argmax()]}

    def annotate_prediction(self, prediction: Any) -> Annotation:
        return {"label": [item["label"] for item in prediction] if self.config.multi_label else prediction["label"]}

    def get_label_sets(self, annotation: Annotation, record: LabeledText) -> tuple[set, set]:
        predicted, gold = (
            [value] if isinstance(value, str) else value for value in (annotation["label"], record.label)
        )
        return {*map(normalize_label, predicted)}, {*map(normalize_label, gold)}
