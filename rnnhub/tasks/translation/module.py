"""The translation LightningModule."""

from typing import Any

from rnnhub.data.loading.dataset import Batch, decode_text_column
from rnnhub.tasks.translation.data import LANGUAGE_FIELDS, TranslationDataModule
from rnnhub.tasks.translation.model import TranslationModel
from rnnhub.tasks.translation.pipeline import TranslationPipeline
from rnnhub.training.seq2seq import Seq2SeqModule


class TranslationModule(Seq2SeqModule):
    model_class, data_class, pipeline_class = TranslationModel, TranslationDataModule, TranslationPipeline
    fixed_settings = (*Seq2SeqModule.fixed_settings, "attention", "attention_heads")

    def infer_settings(self, data: TranslationDataModule) -> dict[str, Any]:
        data.set_default_languages(self.config)
        return data.settings.model_dump(include=LANGUAGE_FIELDS)

    def generate_texts(self, batch: Batch, options: dict[str, Any]) -> list[str]:
        pipeline = TranslationPipeline(self.model, self.model.bias.device)
        return [result["translation_text"] for result in pipeline(decode_text_column(batch, "text"), **options)]
