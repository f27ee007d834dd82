"""The language modeling LightningModules. The recurrent one carries its state from one window to the next."""

import time
from typing import Any, ClassVar, Self

import torch
from torch import Tensor

from rnnhub.data.loading.dataset import Batch
from rnnhub.data.loading.streams import TokenStream, count_tokens
from rnnhub.hub.manifest import Manifest
from rnnhub.hub.resolve import ModelName, ResolvedModel, resolve_model_directory
from rnnhub.nn.recurrent import State
from rnnhub.tasks.language_modeling.data import LanguageModelingDataModule
from rnnhub.tasks.language_modeling.metrics import Perplexity
from rnnhub.tasks.language_modeling.model import LanguageModelingConfig, LanguageModelingModel
from rnnhub.tasks.language_modeling.ngram import NgramConfig, NgramModel
from rnnhub.tasks.language_modeling.pipeline import LanguageModelingPipeline
from rnnhub.training.cuda_graphs import GraphCache
from rnnhub.training.datamodule import TaskDataModule
from rnnhub.training.module import TaskModule
from rnnhub.training.optim import OptimSettings
from rnnhub.training.preprocessing.encoding import InputSpec
from rnnhub.training.preprocessing.tokenizers import train_tokenizer
from rnnhub.utils.errors import RnnhubError

CarriedState = list[Tensor]  # each of the cell's states, (layers, rows, size); none before the first window
NO_FINE_TUNING_MESSAGE = (
    "An n-gram model cannot be fine-tuned, nor start from another model. Train a new one on all the text."
)


class LanguageModelingModule(TaskModule):
    """With the setting `ngram`, the constructor returns an `NgramModule`."""

    model_class: ClassVar[Any] = LanguageModelingModel
    data_class, pipeline_class = LanguageModelingDataModule, LanguageModelingPipeline
    fine_tuning_defaults: ClassVar = {"lr": 3e-4}  # the default rate would cause catastrophic forgetting
    fixed_settings = (*TaskModule.fixed_settings, "tie_weights")
    graph_columns = ("ids", "targets")

    def __new__(cls, **settings: Any) -> Any:
        return super().__new__(NgramModule if "ngram" in settings else cls)

    def __init__(self, **settings: Any) -> None:
        ngram_fields = NgramConfig.model_fields.keys() - self.model_class.config_class.model_fields.keys()
        if invalid_keys := settings.keys() & ngram_fields:
            raise RnnhubError(
                f"model.{min(invalid_keys)} is for n-gram models. Choose one with model.ngram, or leave it out."
            )
        super().__init__(**settings)
        self._training_state: CarriedState = []

    @classmethod
    def from_pretrained(cls, name: ModelName, **settings: Any) -> Self:
        resolved = ResolvedModel(name, resolve_model_directory(name))
        is_ngram = "ngram" in Manifest.read(resolved.directory).model
        if not is_ngram and "ngram" not in settings:
            return super().from_pretrained(resolved, **settings)
        if settings:
            raise RnnhubError(NO_FINE_TUNING_MESSAGE)
        model = NgramModel.from_pretrained(resolved)
        return cls(**model.config.model_dump()).set_model(model)

    def initialize_from_data(self, data: LanguageModelingDataModule, old_vocab_size: int) -> None:
        """Set each new token's bias to its log-frequency. If the layers must learn that, they saturate and stall."""
        if old_vocab_size < (vocab_size := self.model.tokenizer.size):
            counts = torch.from_numpy(count_tokens(data.get_dataset("train", self.model).values["ids"], vocab_size)) + 1
            self.model.bias.data[old_vocab_size:] = (counts / counts.sum()).log()[old_vocab_size:]

    def get_primary_metrics(self) -> tuple[str, ...]:
        return "perplexity", "word_perplexity", "bits_per_character"

    def compute_monitor_value(self, scores: dict[str, float]) -> float:
        return -scores["loss"]

    def compute_loss(self, batch: Batch) -> Tensor:
        loss, state = self.model.compute_loss(*_get_inputs(batch, self._training_state))
        self._training_state = _detach_state(state)
        return loss

    def replay_loss(self, graphs: GraphCache, batch: Batch) -> Tensor:
        """Pass the carried state as an input and an output of the graph."""
        initial_state = {
            f"state {index}": tensor for index, tensor in enumerate(_get_inputs(batch, self._training_state)[3] or ())
        }

        def compute_loss(inputs: Batch) -> tuple[Tensor, ...]:
            carried = tuple(inputs[name] for name in initial_state) or None
            loss, state = self.model.compute_loss(inputs["ids"], inputs["ids_lengths"], inputs["targets"], carried)
            return loss, *_detach_state(state)

        window = {name: batch[name] for name in (*self.graph_columns, "ids_lengths")}  # its size is already fixed
        loss, *self._training_state = graphs.run(compute_loss, window | initial_state)
        return loss

    def create_metric(self, dataset: TokenStream | None, is_fitting: bool, **options: Any) -> Perplexity:
        if dataset is None:
            return Perplexity(None, **options)
        return Perplexity(dataset.metadata["units"] | {"tokens": len(dataset), "rows": dataset.row_count}, **options)

    def update_metric(self, metric: Perplexity, batch: dict[str, Any]) -> None:
        token_nll, state = self.model.compute_token_nll(*_get_inputs(batch, metric.carried_state))
        metric.carried_state = _detach_state(state)
        metric.update(token_nll, batch["ids_lengths"], batch.get("sizes", {}))

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        """Save the carried state by global row, so that any world size can resume from it."""
        super().on_save_checkpoint(checkpoint)
        shards = [[state.cpu() for state in self._training_state]] * self.trainer.world_size
        if len(shards) > 1:
            torch.distributed.all_gather_object(shards, shards[0])
        checkpoint["carried_state"] = [_interleave_shards(states) for states in zip(*shards, strict=True)]

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        super().on_load_checkpoint(checkpoint)
        if self._trainer is not None and self.trainer.state.fn == "fit":
            shard = slice(self.global_rank, None, self.trainer.world_size)
            self._training_state = [state[:, shard].contiguous() for state in checkpoint["carried_state"]]


class NgramModule(LanguageModelingModule):
    """A module that counts n-grams when its model is built, so a Trainer takes no steps."""

    model_class, requires_optimizer = NgramModel, False

    def __init__(self, **settings: Any) -> None:
        recurrent_fields = LanguageModelingConfig.model_fields.keys() - NgramConfig.model_fields.keys()
        _reject_settings("model", settings.keys() & recurrent_fields)
        _reject_settings("optim", settings.keys() & OptimSettings.model_fields.keys())
        super().__init__(**settings)
        self.unused = torch.nn.Parameter(torch.zeros(1))  # DDP rejects a module without a parameter

    def _build_model(self, data: TaskDataModule) -> None:
        if self.has_model:
            raise RnnhubError(NO_FINE_TUNING_MESSAGE)
        _reject_settings("data", data.settings.model_fields_set & data.settings.batching_fields)
        tokenizer = train_tokenizer(NgramModel, self.config, data)
        tokens = data.get_dataset("train", InputSpec(self.config, tokenizer)).values["ids"]
        start_time = time.perf_counter()
        self.set_model(NgramModel.from_tokens(self.config, tokenizer, tokens))
        self.seconds = time.perf_counter() - start_time

    def reset_fitted_state(self) -> None:
        if self.has_model and self.train_data is None:  # a pretrained model, under a user's DataLoader
            raise RnnhubError(NO_FINE_TUNING_MESSAGE)

    def setup(self, stage: str) -> None:
        super().setup(stage)
        self.trainer.limit_train_batches = 0

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.SGD([self.unused])  # Lightning warns if there is none

    def check_finite(self) -> None:
        """Counts cannot diverge."""


def _reject_settings(section: str, keys: set[str]) -> None:
    if keys:
        names = ", ".join(f"{section}.{key}" for key in sorted(keys))
        raise RnnhubError(f"An n-gram model has no use for {names}. Leave that out, or leave out model.ngram.")


def _get_inputs(batch: Batch, carried: CarriedState) -> tuple[Tensor, Tensor, Tensor, State | None]:
    has_context = carried and batch["context_lengths"].any()
    state = tuple(tensor.to(batch["ids"].device) for tensor in carried) if has_context else None
    return batch["ids"], batch["ids_lengths"], batch["targets"], state


def _detach_state(state: State) -> CarriedState:
    return [tensor.detach() for tensor in (state if isinstance(state, tuple) else [state])]


def _interleave_shards(shards: tuple[Tensor, ...]) -> Tensor:
    """Merge the ranks' states into global row order."""
    joined = torch.cat(shards, 1)
    rows = torch.arange(joined.shape[1])
    return joined[:, torch.cat([rows[rank :: len(shards)] for rank in range(len(shards))]).argsort()]
