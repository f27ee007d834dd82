"""Fine-tuning the encoder of a language model (Howard and Ruder 2018) or of an embedding model for another task."""

from typing import Any, Self

from rnnhub.hub.manifest import Manifest
from rnnhub.hub.resolve import ModelName, ResolvedModel, resolve_model_directory
from rnnhub.models.encoder import EncoderConfig
from rnnhub.models.pretrained import PreTrainedModel
from rnnhub.models.weight_transfer import transfer_weights
from rnnhub.tasks import TASKS
from rnnhub.text.tokenizer import Tokenizer
from rnnhub.training.datamodule import TaskDataModule
from rnnhub.training.module import TaskModule
from rnnhub.utils.errors import RnnhubError

PLACEHOLDER_LABELS = ("LABEL_0", "LABEL_1")  # as in transformers


class PretrainedEncoderModule(TaskModule):
    @classmethod
    def from_pretrained(cls, name: ModelName, **settings: Any) -> Self:
        """Load a model of this task, or the tokenizer and encoder of a language model or an embedding model.

        In the second case the other layers are new, as is the backward direction of a language model's layers, which
        `bidirectional=False` omits. The head has `PLACEHOLDER_LABELS` until the model is built for some data.

        Args:
            name: a bundled model's name, a model directory or a Hub id.
            settings: overrides of the `model` and `optim` settings that the pretrained weights do not depend on.

        Returns:
            A module that already has its parameters.
        """
        directory = resolve_model_directory(name)
        if (base_task := Manifest.read(directory).task) not in TASKS[cls.model_class.task].base_tasks:
            return super().from_pretrained(ResolvedModel(name, directory), **settings)
        base = TASKS[base_task].load_class("Model").from_pretrained(directory)
        if not isinstance(base.config, EncoderConfig):
            raise RnnhubError(f"base={name} has no recurrent encoder. Start from a recurrent language model.")
        # A general encoder was distilled on so much text that it needed none of the regularizers that fine-tuning does.
        keys = set(cls.fixed_settings if TASKS[base_task].is_general else EncoderConfig.model_fields)
        # A backward direction would change the width of a residual stream.
        keys = keys | {"bidirectional"} if base.config.residual else keys - {"bidirectional"}
        module = cls._create_from_base(base, name, base.config.model_dump(include=keys), settings)
        model = cls.model_class(module.config.replace(labels=PLACEHOLDER_LABELS), module.adapt_tokenizer(base))
        module.set_model(transfer_weights(base, model))
        model.about = model.about.replace(summary="", limits="", scores=(), teacher=None)  # they describe another task
        module._has_placeholder_head = True
        return module

    def adapt_tokenizer(self, source_model: PreTrainedModel) -> Tokenizer:
        """Return the tokenizer with which this task reads text for the encoder of `source_model`."""
        return source_model.tokenizer

    def _build_model(self, data: TaskDataModule) -> None:
        if not self._has_placeholder_head:
            super()._build_model(data)
            return
        self.config, old_vocab_size = self.config.replace(labels=()), self.model.tokenizer.size
        super()._build_model(data)
        if (embedding := self.model.encoder.embedding) is not None:
            # New embeddings have unit variance, which would saturate layers that were trained on a far smaller one.
            embedding.weight.data[old_vocab_size:] *= embedding.weight.data[:old_vocab_size].std()
