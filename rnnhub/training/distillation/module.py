"""The LightningModule of distillation: the student's initial weights, and its loss on the teacher's outputs."""

import abc
from collections.abc import Collection, Sequence
from typing import Any, ClassVar, Self

import numpy as np
import torch.nn.functional as F
from torch import Tensor
from torchmetrics import Metric

from rnnhub.data.corpora import CORPORA
from rnnhub.data.labels import LabelIndex
from rnnhub.data.loading.dataset import Batch, Example
from rnnhub.hub.licenses import combine_licenses
from rnnhub.kernels.lengths import make_token_mask
from rnnhub.kernels.transfer import to_device
from rnnhub.models.pretrained import PreTrainedModel
from rnnhub.nn.linear import Linear
from rnnhub.text.schemes import Span
from rnnhub.text.tokenizer import Tokenizer, WordEncoding
from rnnhub.training.distillation.cache import HINT_SIZE, TeacherCache, TeacherOutput
from rnnhub.training.distillation.comparison import compare_with_teacher
from rnnhub.training.distillation.data import DistillationDataModule
from rnnhub.training.distillation.pairing import get_gold_batch
from rnnhub.training.distillation.passages import find_word_tokens
from rnnhub.training.distillation.recurrent import RecurrentTeacher
from rnnhub.training.initialization import initialize_from_embeddings
from rnnhub.training.module import TaskModule
from rnnhub.training.preprocessing.tokenizers import load_pretrained_embeddings
from rnnhub.utils.errors import RnnhubError

MAX_GLOSSARY_WORDS = 30_000
GLOSSARY_WEIGHT = 2  # relative to the embeddings' principal components, which also have a mean variance of 1

Annotation = dict[str, Any]  # the columns of a data row other than its text, such as {"label": "positive"}


class DistillationModule(TaskModule):
    """A wrapper that trains the model of a task's module on a teacher's outputs.

    The wrapped module shares the model, and computes the metrics and the loss on gold labels. A task's subclass
    converts the teacher's outputs to targets.
    """

    task_module_class: ClassVar[type[TaskModule]]
    teacher_class: ClassVar[type[RecurrentTeacher]]  # for an rnnhub model of the same task
    input_columns: ClassVar[tuple[str, ...]] = ("ids", "ids_lengths")  # the arguments of the model's `forward`
    # The transfer text is much larger than a labeled dataset, so it needs less regularization.
    default_settings: ClassVar[dict[str, Any]] = {
        "dropout": 0.1,
        "embedding_dropout": 0.0,
        "storage": "int8",
        "patience": None,
    }
    data_class = DistillationDataModule
    min_default_epochs = 8
    task_module: TaskModule
    train_data: DistillationDataModule

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        cls.model_class, cls.pipeline_class = cls.task_module_class.model_class, cls.task_module_class.pipeline_class

    def __init__(self, **settings: Any) -> None:
        super().__init__(**settings)
        # Not registered as a submodule, which would store the shared model twice in a checkpoint.
        vars(self)["task_module"] = self.task_module_class(**settings)

    def build_targets(self, output: TeacherOutput, encoding: WordEncoding) -> Example:
        """Return the "targets" (loss terms, width) of the text in `encoding`, and any additional model inputs."""
        return {"targets": output.scores}

    @abc.abstractmethod
    def compute_distillation_loss(self, predictions: Tensor, batch: Batch, temperature: float) -> Tensor:
        """Compute the loss of the model's `predictions`, summed over the terms of `batch["targets"]`."""

    @abc.abstractmethod
    def annotate_output(self, output: TeacherOutput) -> Annotation:
        """Convert the teacher's output to columns that the task's DataModule can read."""

    def find_entities(self, output: TeacherOutput) -> Sequence[Span]:
        """Return the character spans that augmentation may replace by others with the same label."""
        return ()

    def list_gold_labels(self, data: Any, split: str) -> Sequence[str]:
        """List the labels in a split of the task's DataModule."""
        return ()

    def annotate_prediction(self, prediction: Any) -> Annotation:
        """Convert a result of the student's pipeline as `annotate_output` does. Only a task with labels needs it."""
        raise NotImplementedError

    def get_label_sets(self, annotation: Annotation, record: Any) -> tuple[set, set]:
        """Return the predicted and the gold items, whose F1 is the primary metric. Only a task with labels needs it."""
        raise NotImplementedError

    def find_gold_labels(self, data: DistillationDataModule) -> dict[str, str]:
        """Map each gold label to a split that has it."""
        splits = filter(data.has_gold, data.splits)
        return {label: split for split in splits for label in self.list_gold_labels(data.gold, split)}

    def match_labels(self, teacher_labels: Sequence[str], data: DistillationDataModule) -> list[str]:
        """Return the teacher's labels in its order, spelled as in the data."""
        labels, index = list(teacher_labels), LabelIndex(teacher_labels)
        for label, split in reversed(self.find_gold_labels(data).items()):
            if index[label] >= len(labels):
                raise RnnhubError(
                    f"{data.get_split_name(split)} has the label {label!r:.40}, but {data.teacher.name} has only "
                    f"{', '.join(teacher_labels):.200}. Rename it, or set distill.gold=false to ignore the labels."
                )
            labels[index[label]] = label
        return labels

    def set_model(self, model: PreTrainedModel) -> Self:
        # Projects hidden states to the teacher's hints, and is not saved with the model. It is registered first,
        # since checkpoints store the optimizer's state by parameter index.
        self.hint = Linear(model.encoder.output_size, HINT_SIZE)
        self.task_module.set_model(model)
        return super().set_model(model)

    def build_model(self, data: Any, **settings: Any) -> None:
        if data is self.train_data:
            return
        super().build_model(data, **settings)
        data.warn_if_unlabeled()
        teacher, about = data.teacher, self.model.about
        notice = f"It was distilled from {teacher.name}, whose license also applies: {teacher.license}."
        text_licenses = [CORPORA[source].license if source in CORPORA else "unknown" for source in data.distill.texts]
        self.model.about = about.replace(
            terms=tuple(dict.fromkeys([*about.terms, notice, *teacher.terms])),
            license=combine_licenses([about.license, teacher.license, *text_licenses]),
        )

    def create_model(self, config: Any, data: DistillationDataModule) -> PreTrainedModel:
        if not config.embeddings:
            return super().create_model(config, data)
        if config.embeddings == data.teacher.name:
            tokenizer, embeddings = data.teacher.get_token_embeddings()
        else:
            config, tokenizer, embeddings = load_pretrained_embeddings(config, data)
        glossary = _build_glossary(tokenizer, data.teacher_cache, capitalize=config.case_marks)
        embeddings = np.hstack([embeddings, GLOSSARY_WEIGHT * glossary])
        return initialize_from_embeddings(self.model_class, config, tokenizer, embeddings, data)

    def build_example(self, output: TeacherOutput, encoding: WordEncoding) -> Example:
        """Align the teacher's output with the student's tokens, as one training example."""
        hints = output.hints[output.find_tokens([start for start, _ in encoding.token_offsets])]
        return {"ids": encoding.ids, "hints": hints, **self.build_targets(output, encoding)}

    def compute_loss(self, batch: Batch) -> Tensor:
        settings, inputs = self.train_data.distill, (batch[column] for column in self.input_columns)
        predictions, hidden_states = self.model(*inputs, output_hidden_states=True)
        loss = self.compute_distillation_loss(predictions, batch, settings.temperature)
        loss = loss + settings.hint_weight * self._compute_hint_loss(hidden_states[-1], batch)
        if gold := get_gold_batch(batch):
            loss = loss + settings.gold_weight * gold["weight"] / batch["weight"] * self.task_module.compute_loss(gold)
        return loss

    def _compute_hint_loss(self, hidden_states: Tensor, batch: Batch) -> Tensor:
        """Sum each text's mean squared error, weighted by its number of terms in the distillation loss."""
        errors = F.mse_loss(self.hint(hidden_states).float(), batch["hints"], reduction="none").mean(-1)
        terms_per_token = to_device(batch["targets_lengths"] / batch["ids_lengths"].clamp(min=1), errors.device)
        return (errors * make_token_mask(batch["ids_lengths"], errors)).sum(1).mul(terms_per_token).sum()

    def create_metric(self, dataset: Any, is_fitting: bool, **options: Any) -> Metric:
        return self.task_module.create_metric(dataset, is_fitting, **options)

    def update_metric(self, metric: Metric, batch: Batch) -> None:
        self.task_module.update_metric(metric, batch)

    def calibrate_model(self, metric: Metric) -> None:
        self.task_module.calibrate_model(metric)

    def get_primary_metrics(self) -> Collection[str]:
        return self.task_module.get_primary_metrics()

    def compute_monitor_value(self, scores: dict[str, float]) -> float:
        return self.task_module.compute_monitor_value(scores)

    def build_report(self, scores: dict[str, Any]) -> dict[str, Any]:
        return self.task_module.build_report(scores)

    def get_card_metadata(self, data: DistillationDataModule, splits: Sequence[str]) -> dict[str, Any]:
        return {"teacher": compare_with_teacher(self, data, splits)}


def compute_soft_cross_entropy(logits: Tensor, probabilities: Tensor, temperature: float) -> Tensor:
    """Reduce (..., classes) to (...,). The squared temperature keeps the gradients' scale independent of it."""
    return -(temperature**2) * (probabilities * (logits / temperature).log_softmax(-1)).sum(-1)


def _build_glossary(tokenizer: Tokenizer, cache: TeacherCache, capitalize: bool) -> np.ndarray:
    """Return the teacher's hints (tokens, HINT_SIZE) for each word in isolation, since no text has every rare word."""
    word_ids = dict(list(find_word_tokens(tokenizer).items())[:MAX_GLOSSARY_WORDS])
    table = np.zeros((tokenizer.size, HINT_SIZE), np.float32)
    texts = [word.capitalize() if capitalize else word for word in word_ids]  # so that a tagger treats them as names
    for token_id, output in zip(word_ids.values(), cache.iter_outputs([texts], "the vocabulary"), strict=True):
        table[token_id] = output.hints[:1].sum(0)
    table[list(word_ids.values())] -= table.sum(0) / max(1, len(word_ids))
    return table / (table.std() + 1e-12)
