"""Distillation of a sentence encoder."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from rnnhub.data.loading.dataset import Batch
from rnnhub.tasks.embedding.module import EmbeddingModule, compute_cosine_loss
from rnnhub.text.tokenizer import WordEncoding
from rnnhub.training.distillation.cache import TeacherOutput
from rnnhub.training.distillation.data import DistillationDataModule
from rnnhub.training.distillation.module import Annotation, DistillationModule
from rnnhub.training.distillation.recurrent import RecurrentTeacher


class EmbeddingTeacher(RecurrentTeacher):
    def compute_scores(self, texts: list[str], encodings: list[WordEncoding]) -> Sequence[Tensor]:
        return self.pipeline.embed_batch(texts).split(1)


class EmbeddingStudent(DistillationModule):
    task_module_class, teacher_class = EmbeddingModule, EmbeddingTeacher
    default_settings = DistillationModule.default_settings | {"hidden_size": 192, "dropout": 0.0}

    def infer_settings(self, data: DistillationDataModule) -> dict[str, Any]:
        ((_, output),) = data.teacher.iter_outputs(["a"])
        return {"vector_size": output.scores.shape[1]}

    def compute_distillation_loss(self, predictions: Tensor, batch: Batch, temperature: float) -> Tensor:
        return compute_cosine_loss(predictions, batch)

    def annotate_output(self, output: TeacherOutput) -> Annotation:
        return {"vector": output.scores[0].tolist()}
