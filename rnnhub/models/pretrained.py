"""The base class of every task's model: a config, an optional tokenizer, and loading and saving."""

import os
from collections.abc import Mapping
from typing import Any, ClassVar, Self

import torch
from torch import Tensor, nn

from rnnhub.hub.directory import add_card_checksum, find_replaceable_files, write_model_files
from rnnhub.hub.integrity import check_tokenizer, check_weight_layout, verify_checksums
from rnnhub.hub.manifest import (
    CARD_NAME,
    CONFIG_NAME,
    TOKENIZER_NAME,
    WEIGHTS_NAME,
    Manifest,
    ModelCardData,
    get_model_file,
    read_model_file,
)
from rnnhub.hub.resolve import ModelName, resolve_model_directory
from rnnhub.hub.serialization import deserialize_weights, get_weight_layout, read_weight_layout, serialize_weights
from rnnhub.models.backbone import ResizableAxes
from rnnhub.models.configuration import EncoderOnlyConfig
from rnnhub.models.encoder import TextEncoder
from rnnhub.nn.embedding import get_merged_state_dict
from rnnhub.text.tokenizer import Tokenizer
from rnnhub.utils.errors import RnnhubError
from rnnhub.utils.paths import expand_user_path


class PreTrainedModel(nn.Module):
    """A model that can be loaded from and saved to a model directory."""

    task: ClassVar[str]
    hub_task: ClassVar[str]  # the Hugging Face Hub's pipeline tag
    task_description: ClassVar[str | None] = None  # for the model card; `task` if None
    plain_metrics: ClassVar[tuple[str, ...]] = ()  # the task's, for the model card
    input_modality: ClassVar[str] = "text"  # "text", "audio" or "numbers"
    example: ClassVar[str] = "Your text here."  # the model card's input if the recipe has none
    config_class: ClassVar[type[Any]]
    tokenizer_class: ClassVar[Any] = Tokenizer  # if None, so is `tokenizer`
    # The task's other model classes, by the config field that selects each.
    variants: ClassVar[Mapping[str, type["PreTrainedModel"]]] = {}
    tokenizer: Tokenizer
    encoder: TextEncoder  # only in text models

    def __init__(self, config: Any, tokenizer: Any) -> None:
        super().__init__()
        self.config, self.tokenizer, self.about = config, tokenizer, ModelCardData()

    def get_resizable_axes(self) -> ResizableAxes:
        """Return the axes indexed by token, label or column, so that fine-tuning can match entries by name."""
        return self.encoder.get_token_axes("encoder", self.tokenizer.tokens)

    def get_word_tokenizer(self, lowercase: bool) -> Tokenizer:
        """Return the tokenizer with word boundaries, for a model that reuses this one's encoder."""
        if isinstance(self.config, EncoderOnlyConfig):
            return self.tokenizer
        return self.tokenizer.with_word_splitting(lowercase)

    def describe_architecture(self) -> str:
        """Return the start of the model card's sentence about the architecture."""
        config, parameter_count = self.config, sum(parameter.numel() for parameter in self.parameters())
        shape = f"{config.num_layers} x {config.hidden_size}{', bidirectional' if config.bidirectional else ''}"
        shape += config.describe_blocks()
        purpose = self.task_description or self.task
        return f"A recurrent network for {purpose}: {config.cell}, {shape}; {parameter_count:,} parameters"

    def describe_outputs(self) -> str:
        """Return the model card's sentence about the outputs."""
        return f"Vocabulary: {self.tokenizer.size:,} {self.config.tokenizer} tokens."

    def get_languages(self) -> tuple[str, ...]:
        """Return the codes of the languages that the config names."""
        return ()

    def build_manifest(self) -> Manifest:
        config, has_tokenizer = self.config.model_dump(mode="json"), self.tokenizer_class is not None
        return Manifest(task=self.task, model=config, has_tokenizer=has_tokenizer, about=self.about)

    def serialize_tokenizer(self) -> str:
        """Return the tokenizer's JSON, or an empty string if the model has none."""
        return self.tokenizer.to_json() if self.tokenizer_class else ""

    @classmethod
    def from_pretrained(cls, name: ModelName) -> Self:
        """Load a saved model, without executing or unpickling any of its files.

        Args:
            name: a bundled model's name, a model directory or a Hub repository.

        Returns:
            The model, on the CPU and in evaluation mode.
        """
        directory = resolve_model_directory(name)
        manifest, weights_path = Manifest.read(directory), get_model_file(directory, WEIGHTS_NAME)
        tokenizer_bytes = read_model_file(directory, TOKENIZER_NAME) if manifest.has_tokenizer else b""
        try:
            with torch.device("meta"):  # allocate nothing until the config has been checked against the weights
                model = cls.from_manifest(manifest, tokenizer_bytes.decode(errors="replace"))
            check_weight_layout(get_weight_layout(model.state_dict()), read_weight_layout(weights_path))
            contents = {TOKENIZER_NAME: tokenizer_bytes, WEIGHTS_NAME: read_model_file(directory, WEIGHTS_NAME)}
            verify_checksums(manifest, contents)
            if model.tokenizer:
                check_tokenizer(model.tokenizer)
            return model._assign_weights(manifest, deserialize_weights(contents[WEIGHTS_NAME]))
        except RnnhubError as error:
            raise RnnhubError(f"Cannot load {name}: {error}") from None

    @classmethod
    def from_manifest(cls, manifest: Manifest, tokenizer_json: str) -> Self:
        """Build the model that `manifest` describes, with randomly initialized weights."""
        if manifest.task != cls.task:
            raise RnnhubError(f"The model is for {manifest.task}, not for {cls.task}.")
        model_class: Any = next((variant for key, variant in cls.variants.items() if key in manifest.model), cls)
        config, tokenizer_class = model_class.config_class.parse(manifest.model, "model"), model_class.tokenizer_class
        return model_class(config, tokenizer_class.from_json(tokenizer_json) if tokenizer_class else None)

    @classmethod
    def from_state_dict(cls, manifest: Manifest, tokenizer_json: str, state_dict: dict[str, Tensor]) -> Self:
        """Build the model that `manifest` describes, in evaluation mode, sharing the tensors of `state_dict`."""
        with torch.device("meta"):
            model = cls.from_manifest(manifest, tokenizer_json)
        return model._assign_weights(manifest, state_dict)

    def _assign_weights(self, manifest: Manifest, state_dict: dict[str, Tensor]) -> Self:
        self.load_state_dict(state_dict, assign=True)
        self.about = manifest.about
        return self.eval()

    def copy_with_storage_dtype(self) -> Self:
        """Return a copy on the CPU whose weights are rounded as saving and loading would round them."""
        state_dict = deserialize_weights(serialize_weights(get_merged_state_dict(self), self.config.storage))
        return self.from_state_dict(self.build_manifest(), self.serialize_tokenizer(), state_dict)

    def save_pretrained(self, directory: str | os.PathLike[str], *, run: Any = None, overwrite: bool = False) -> None:
        """Write a model directory.

        Args:
            directory: the destination. An rnnhub model's files are replaced; any other file of the same name raises.
            run: the training run that the model card describes.
            overwrite: also replace an rnnhub model's card if it has been edited.
        """
        from rnnhub.hub.model_card import render_model_card  # prediction need not import YAML

        path = expand_user_path(directory)
        contents = {WEIGHTS_NAME: serialize_weights(get_merged_state_dict(self), self.config.storage)}
        if self.tokenizer_class:
            contents[TOKENIZER_NAME] = self.serialize_tokenizer().encode()
        manifest = self.build_manifest().with_checksums(contents)
        contents[CONFIG_NAME] = manifest.model_dump_json(indent=2).encode() + b"\n"
        card = render_model_card(self, path.absolute().name, run, sum(map(len, contents.values())))
        replaceable = find_replaceable_files(path)
        if overwrite and CONFIG_NAME in replaceable:
            replaceable.add(CARD_NAME)
        write_model_files(path, contents | {CARD_NAME: add_card_checksum(card)}, replaceable)

    def push_to_hub(self, repo: str, *, private: bool = True, commit_message: str | None = None) -> str:
        """Upload the files that `save_pretrained` writes to the Hugging Face Hub.

        Args:
            repo: "owner/repo".
            private: the visibility of a newly created repository.
            commit_message: replaces the default message.

        Returns:
            "owner/repo@commit".
        """
        from rnnhub.hub.upload import save_and_upload  # prediction need not import the Hub client

        return save_and_upload(self.save_pretrained, repo, private, commit_message)
