"""The autoencoding LightningModule."""

from typing import Any

from rnnhub.data.loading.dataset import Batch, decode_text_column
from rnnhub.tasks.autoencoding.data import AutoencodingDataModule
from rnnhub.tasks.autoencoding.model import AutoencodingModel
from rnnhub.tasks.autoencoding.pipeline import AutoencodingPipeline
from rnnhub.training.seq2seq import Seq2SeqModule


class AutoencodingModule(Seq2SeqModule):
    model_class, data_class, pipeline_class = AutoencodingModel, AutoencodingDataModule, AutoencodingPipeline
    fixed_settings = (*Seq2SeqModule.fixed_settings, "vector_size", "pooling")

    def get_primary_metrics(self) -> tuple[str, ...]:
        return *super().get_primary_metrics(), "exact_match"

    def generate_texts(self, batch: Batch, options: dict[str, Any]) -> list[str]:
        pipeline = AutoencodingPipeline(self.model, self.model.bias.device)
        return [result["reconstruction_text"] for result in pipeline(decode_text_column(batch, "reference"), **options)]
