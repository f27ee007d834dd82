"""The base LightningModule: how it creates, restores and saves its model, and receives batches."""

import json
import os
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any, ClassVar, Self

import lightning
import torch
from lightning.pytorch.utilities.model_helpers import _restricted_classmethod
from torch import Tensor

from rnnhub.data.loading.batching import ShardedLoader
from rnnhub.data.loading.dataset import Batch
from rnnhub.data.split_source import RowSource
from rnnhub.hub.manifest import Manifest
from rnnhub.hub.resolve import ModelName, get_public_name
from rnnhub.hub.upload import save_and_upload
from rnnhub.models.pretrained import PreTrainedModel
from rnnhub.models.weight_transfer import transfer_weights
from rnnhub.nn.cells import find_cell
from rnnhub.training.averaging import WeightAverage
from rnnhub.training.collation import Collator
from rnnhub.training.datamodule import TaskDataModule
from rnnhub.training.distributed import check_world_size, delay_exit
from rnnhub.training.evaluation import EvaluationMixin
from rnnhub.training.initialization import initialize_model
from rnnhub.training.optim import OptimSettings
from rnnhub.training.optimization import OptimizationMixin
from rnnhub.training.preprocessing.tokenizers import extend_tokenizer
from rnnhub.training.publishing import reset_card_data, save_trained_model
from rnnhub.training.resizing import resize_model
from rnnhub.utils.checksums import find_corrupt_record
from rnnhub.utils.errors import RnnhubError


class TaskModule(OptimizationMixin, EvaluationMixin):
    """A task's LightningModule. It owns the model, and through it the tokenizer and the labels.

    Fitting on a DataModule first builds the model for that data, or resizes an existing one in place. Fitting on a
    DataLoader, whose `collate_fn` must be `module.collate`, uses the model as it is.

    Args:
        settings: the settings of a recipe's `model` and `optim` sections.
    """

    model_class: ClassVar[type[PreTrainedModel]]
    pipeline_class: ClassVar[Callable[..., Any]]
    requires_optimizer: ClassVar[bool] = True  # if False, `build_model` does all the training
    min_default_epochs: ClassVar[int] = 3  # for a recipe without a limit
    fine_tuning_defaults: ClassVar[dict[str, Any]] = {}  # override the defaults of a new model
    # Pretrained weights depend on these, so fine-tuning cannot change them.
    fixed_settings: ClassVar[tuple[str, ...]] = (
        *("tokenizer", "vocab_size", "lowercase", "embeddings", "pretrained_tokens", "embedding_size"),
        *("case_marks", "cell", "hidden_size", "num_layers", "bidirectional", "readout_size", "norm", "norm_position"),
        *("residual", "conv_kernel_size", "ffn_size"),
    )

    def __init__(self, **settings: Any) -> None:
        super().__init__()
        optim = {key: settings.pop(key) for key in OptimSettings.model_fields if key in settings}
        self.optim = OptimSettings.parse(optim, "optim")
        self.config: Any = self.model_class.config_class.parse(settings, "model")
        hyperparameters = self.config.model_dump(mode="json")
        if self.requires_optimizer:
            find_cell(self.config.cell)
            hyperparameters |= self.optim.model_dump(mode="json")
        if self.optim.cuda_graphs and not self.supports_cuda_graphs():
            raise RnnhubError(
                f"optim.cuda_graphs supports only some tasks and model settings, and cannot capture the loss of this "
                f"{type(self).__name__}. Set optim.cuda_graphs=false."
            )
        self.save_hyperparameters(hyperparameters)
        self.collate = Collator(self.data_class)
        self.train_data: TaskDataModule | None = None  # what the model was last built for
        self._has_placeholder_head = False

    def supports_cuda_graphs(self) -> bool:
        return bool(self.graph_columns) and self.config.norm != "batch"

    @property
    def has_model(self) -> bool:
        return hasattr(self, "network")

    @property
    def model(self) -> Any:
        if not self.has_model:
            raise RnnhubError(
                f"This {type(self).__name__} has no model yet: fit it on a DataModule, call build_model(rows), "
                "or use from_pretrained."
            )
        return self.network

    def set_model(self, model: PreTrainedModel) -> Self:
        self.network, self.config, self._has_placeholder_head = model, model.config, False
        self.collate.input_spec = self.data_class.create_input_spec(model)
        return self

    def copy_with_model(self, model: PreTrainedModel) -> "TaskModule":
        """Return a module that evaluates `model` as this one evaluates its own."""
        return type(self)().set_model(model)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.model(*args, **kwargs)

    @classmethod
    def from_pretrained(cls, name: ModelName, **settings: Any) -> Self:
        """Load a pretrained model for evaluation or fine-tuning.

        Args:
            name: a bundled model's name, a model directory or a Hub id.
            settings: overrides of the `optim` settings and the regularizers. The architecture cannot change.

        Returns:
            A module that already has its parameters.
        """
        base = cls.model_class.from_pretrained(name)
        # A bundled model may be quantized; a user's model is saved in float32 unless `storage` is set.
        inherited = base.config.model_dump() | {"storage": "float32"} | cls.fine_tuning_defaults
        module = cls._create_from_base(base, name, inherited, settings)
        return module.set_model(transfer_weights(base, cls.model_class(module.config, base.tokenizer)))

    @classmethod
    def _create_from_base(
        cls, base: PreTrainedModel, name: ModelName, inherited: dict[str, Any], settings: dict[str, Any]
    ) -> Self:
        module = cls(**inherited | settings)
        for key in cls.fixed_settings:
            if key in inherited and getattr(module.config, key) != getattr(base.config, key):
                raise RnnhubError(
                    f"model.{key} is {getattr(base.config, key)!r} in {name}; fine-tuning cannot change it."
                )
        base.about = base.about.replace(base_model=get_public_name(name))
        return module

    def build_model(self, data: TaskDataModule | Iterable[Mapping[str, Any]], **settings: Any) -> None:
        """Build the model for the tokens and labels of `data`, or resize the existing one in place.

        Args:
            data: the task's DataModule, or all the training rows of a DataLoader.
            settings: the options for reading rows, such as `text_column`, as for `collate`.
        """
        if not isinstance(data, TaskDataModule):
            data = self.data_class(RowSource("dataset", list(data)), **settings | {"validation_fraction": 0})
        elif settings:
            raise RnnhubError(f"Pass {min(settings)} to the DataModule; build_model takes settings only with rows.")
        if data is not self.train_data:
            self.train_data = None
            self._build_model(data)
            self.model.about, self.train_data = reset_card_data(self.model.about, data), data

    def _build_model(self, data: TaskDataModule) -> None:
        old_vocab_size = self.model.tokenizer.size if self.has_model and self.model.tokenizer else 0
        config = self.config.replace(**self.infer_settings(data))
        self.set_model(self.resize_model(config, data) if self.has_model else self.create_model(config, data))
        for layer in self.model.modules():
            if isinstance(layer, torch.nn.Embedding) and not self.optim.embedding_lr_scale:
                layer.weight.requires_grad_(False)  # avoids computing the largest gradient
        self.initialize_from_data(data, old_vocab_size)
        self.reset_fitted_state()

    def infer_settings(self, data: Any) -> dict[str, Any]:
        """Return the model settings that the data determines, such as the labels."""
        return {}

    def create_model(self, config: Any, data: Any) -> PreTrainedModel:
        if self.model_class.tokenizer_class is None:
            return self.model_class(config, None)
        return initialize_model(self.model_class, config, data)

    def resize_model(self, config: Any, data: Any) -> PreTrainedModel:
        """Resize the model in place, for the labels or columns in `config` and any new tokens in `data`."""
        template = self.model_class(config, self.model.tokenizer_class and extend_tokenizer(self.model, data))
        resize_model(self.model, template, self._frozen_entries, self._has_placeholder_head)
        return self.model

    def initialize_from_data(self, data: Any, old_vocab_size: int) -> None:
        """Set whatever starts from statistics of `data`. Tokens from `old_vocab_size` on are new."""

    def reset_fitted_state(self) -> None:
        """Discard what belongs to the previous training data, such as calibration."""
        self._weight_average = WeightAverage()

    def configure_callbacks(self) -> list[lightning.Callback]:
        """Build the model. No other hook runs on every rank before the callbacks' `setup`, which may copy it."""
        self._connect_datamodule()
        return []

    def setup(self, stage: str) -> None:
        self._connect_datamodule()  # a subclass may have replaced configure_callbacks
        if stage == "fit" and not isinstance(self.trainer.datamodule, TaskDataModule):  # type: ignore[attr-defined]
            self.reset_fitted_state()
        check_world_size(self.trainer)
        if self.trainer.world_size > 1:
            delay_exit()

    def on_train_start(self) -> None:
        super().on_train_start()
        if self.train_data is None or not isinstance(self.trainer.train_dataloader, ShardedLoader):
            self.model.about, self.train_data = reset_card_data(self.model.about, None), None  # the data is unknown

    def _connect_datamodule(self) -> None:
        data, is_fitting = self.trainer.datamodule, self.trainer.state.fn == "fit"  # type: ignore[attr-defined]
        if not isinstance(data, TaskDataModule):
            return
        if not isinstance(data, self.data_class):
            raise self._make_batch_error(f"it cannot train on a {type(data).__name__} or be evaluated on one")
        if is_fitting:
            self.build_model(data)
        if self.has_model:
            data.input_spec = data.create_input_spec(self.model)

    def _make_batch_error(self, problem: str) -> RnnhubError:
        return RnnhubError(
            f"A {type(self).__name__} takes its batches from a {self.data_class.__name__}, or from a DataLoader with "
            f"collate_fn=module.collate; {problem}."
        )

    def prepare_batch(self, batch: Batch) -> Batch:
        self._check_batch(batch, "target_error")
        inputs = batch[column := self.data_class.input_column]  # cast, because the user may have changed the dtype
        return batch | {column: inputs.to(next(self.parameters()).dtype)} if inputs.is_floating_point() else batch

    def _check_batch(self, batch: Any, error_key: str) -> None:
        if not isinstance(batch, dict) or not batch.keys() & {"weight", "target_error"}:
            raise self._make_batch_error(f"got the batch {batch!r:.60}")
        if error_key in batch:
            raise RnnhubError(batch[error_key])

    def predict_step(self, batch: dict[str, Any], batch_idx: int = 0, dataloader_idx: int = 0) -> list[Any]:
        """Return the pipeline's result for each row of a batch from `collate`."""
        self._check_batch(batch, "input_error")
        return type(self).pipeline_class(self.model, self.device)(batch["inputs"])

    def save_pretrained(self, directory: str | os.PathLike[str]) -> None:
        """Write a model directory, whose card has the scores on the validation split. Only rank 0 writes.

        Args:
            directory: created if it does not exist.
        """
        if self._trainer is None or self.trainer.is_global_zero:
            save_trained_model(self, self.train_data, Path(directory))

    def push_to_hub(self, repo: str, *, private: bool = True, commit_message: str | None = None) -> str | None:
        """Upload what `save_pretrained` writes. Only rank 0 uploads.

        Args:
            repo: "owner/repo".
            private: the visibility of a new repository.
            commit_message: replaces the default message.

        Returns:
            "owner/repo@commit" on rank 0, and None on other ranks.
        """
        if self._trainer is None or self.trainer.is_global_zero:
            return save_and_upload(self.save_pretrained, repo, private, commit_message)
        return None

    @_restricted_classmethod  # as in Lightning, a call on an instance raises
    def load_from_checkpoint(cls, checkpoint_path: Any, *args: Any, **kwargs: Any) -> Self:
        """Verify the file's CRCs, and call Lightning's method."""
        _verify_checkpoint(checkpoint_path)
        return super().load_from_checkpoint(checkpoint_path, *args, **kwargs)

    def get_extra_state(self) -> Tensor:
        """Add the manifest and the tokenizer to the state dict, so that a checkpoint loads without its data."""
        manifest, tokenizer = self.model.build_manifest().model_dump_json(), self.model.serialize_tokenizer()
        text = json.dumps({"manifest": manifest, "tokenizer": tokenizer, "seed": self.seed, "seconds": self.seconds})
        return torch.frombuffer(bytearray(text.encode()), dtype=torch.uint8)

    def set_extra_state(self, state: Tensor) -> None:
        """Rebuild the model if the checkpoint's differs. This runs before the weights are loaded."""
        if self._trainer is not None:  # a stock Trainer does not verify the file that it restores
            _verify_checkpoint(self._trainer.ckpt_path)
        saved = json.loads(state.cpu().numpy().tobytes())
        manifest = Manifest.from_json(saved["manifest"], "The checkpoint")
        self.seed, self.seconds = saved["seed"], saved["seconds"]
        if not self._matches_checkpoint(manifest, saved["tokenizer"]):
            # The checkpoint's optimizer state omits frozen parameters, so they must stay frozen in the new model.
            frozen_names = {name for name, parameter in self.named_parameters() if not parameter.requires_grad}
            self.set_model(self.model_class.from_manifest(manifest, saved["tokenizer"]).to(self.device))
            for name, parameter in self.named_parameters():
                if name in frozen_names:
                    parameter.requires_grad_(False)
            if isinstance(data := getattr(self._trainer, "datamodule", None), self.data_class):
                data.input_spec = data.create_input_spec(self.model)
        self.model.about = manifest.about

    def _matches_checkpoint(self, manifest: Manifest, tokenizer: str) -> bool:
        if not self.has_model or self.model.serialize_tokenizer() != tokenizer:
            return False
        # A checkpoint lacks the settings that were added after it was saved, and so has their defaults.
        defaults = type(self.model.config).model_construct().model_dump(mode="json")
        return self.model.build_manifest().model == defaults | manifest.model


def _verify_checkpoint(path: Any) -> None:
    if isinstance(path, str | os.PathLike) and (corrupt_record := find_corrupt_record(path)):
        raise RnnhubError(f"Cannot load the checkpoint {path}: its record {corrupt_record} is corrupt.")
