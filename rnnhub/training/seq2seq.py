"""The DataModule and LightningModule of a task that has an encoder and a decoder."""

import abc
from typing import Any, ClassVar

import torch
from torch import Tensor

from rnnhub.data.loading.dataset import Batch, decode_text_column
from rnnhub.data.loading.streams import count_tokens
from rnnhub.decoding.beam import BeamSearchConfig
from rnnhub.kernels.lengths import make_token_mask
from rnnhub.models.seq2seq import UNUSED_TOKEN_BIAS
from rnnhub.training.cuda_graphs import GraphCache
from rnnhub.training.module import TaskModule
from rnnhub.training.text_metrics import TextMetrics


class Seq2SeqModule(TaskModule):
    """The decoder learns the DataModule's `target_column`. The column "reference" has that text's code points."""

    fine_tuning_defaults: ClassVar = {"lr": 3e-4}  # the default rate would cause catastrophic forgetting
    fixed_settings = (*TaskModule.fixed_settings, "decoder_size", "decoder_layers", "feedforward_size", "tie_weights")
    graph_columns = ("ids", "targets")
    _target_vocabulary: Tensor | None = None  # cached during a fit, because computing it synchronizes the GPU

    @abc.abstractmethod
    def generate_texts(self, batch: Batch, options: dict[str, Any]) -> list[str]:
        """Return the pipeline's output for each row, with those decoding options."""

    def initialize_from_data(self, data: Any, old_vocab_size: int) -> None:
        """Set the bias of each token that is new to the output layer to its log-frequency among the targets."""
        bias, targets = self.model.bias.data, data.get_dataset("train", self.model).values[data.target_column]
        counts = torch.from_numpy(count_tokens(targets, len(bias))).to(bias)
        bias[old_vocab_size:] = UNUSED_TOKEN_BIAS
        bias.copy_(torch.where((bias == UNUSED_TOKEN_BIAS) & (counts > 0), (counts / counts.sum()).log(), bias))

    def on_train_start(self) -> None:
        super().on_train_start()
        self._target_vocabulary = self.model.get_target_vocabulary()

    def on_train_batch_start(self, batch: Batch, batch_idx: int) -> None:
        super().on_train_batch_start(batch, batch_idx)
        if self.train_data is None:
            self._extend_target_vocabulary(*self._get_inputs(self.prepare_batch(batch))[2:])

    def _extend_target_vocabulary(self, targets: Tensor, lengths: Tensor) -> None:
        """Add a DataLoader's targets, which are not known in advance, with the bias of the rarest known token."""
        bias = self.model.bias.data
        counts = targets[make_token_mask(lengths, targets)].bincount(minlength=len(bias))
        is_unused = bias == UNUSED_TOKEN_BIAS
        if (is_new := is_unused & (self.trainer.strategy.reduce(counts, reduce_op="sum") > 0)).any():
            bias[is_new] = bias[~is_unused].min()
            self._target_vocabulary = self.model.get_target_vocabulary()
            self._graphs = self._graphs and GraphCache(self)  # captured graphs hold the old vocabulary

    def on_train_end(self) -> None:
        super().on_train_end()
        self._target_vocabulary = None

    def compute_loss(self, batch: Batch) -> Tensor:
        return self.model.compute_loss(*self._get_inputs(batch), self._target_vocabulary)

    def set_decoding_options(self, options: dict[str, Any]) -> None:
        BeamSearchConfig.parse(options, "decoding")
        self.config = self.model.config = self.config.replace(**options)

    def get_primary_metrics(self) -> tuple[str, ...]:
        return "bleu", "chrf"

    def compute_monitor_value(self, scores: dict[str, float]) -> float:
        """Include chrF, because BLEU is 0 if every sentence has under four words. The lower loss breaks ties."""
        return scores["bleu"] + scores["chrf"] - 0.01 * scores["loss"]

    def create_metric(self, dataset: Any, is_fitting: bool, **options: Any) -> TextMetrics:
        """Validation during training decodes greedily; any other evaluation uses the pipeline's defaults."""
        return TextMetrics({"num_beams": 1} if is_fitting else {}, **options)

    def update_metric(self, metric: TextMetrics, batch: Batch) -> None:
        outputs = self.generate_texts(batch, metric.decoding_options)
        token_nll = self.model.compute_token_nll(*self._get_inputs(batch))
        metric.update(outputs, decode_text_column(batch, "reference"), token_nll)

    def build_report(self, scores: dict[str, Any]) -> dict[str, Any]:
        return {name: scores[name] for name in (*self.get_primary_metrics(), "loss", "rows")}

    def _get_inputs(self, batch: Batch) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        column = str(self.data_class.target_column)
        return batch["ids"], batch["ids_lengths"], batch[column], batch[f"{column}_lengths"]
