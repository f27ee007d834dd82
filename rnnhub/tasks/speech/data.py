"""The speech DataModule: recordings and their transcripts, from one corpus or from several."""

import functools
import os
import string
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import pydantic
import torch
from pydantic import Field

from rnnhub.audio.augment import AugmentSettings
from rnnhub.audio.features import FRAME_RATE
from rnnhub.audio.reading import get_audio_content, read_blocks
from rnnhub.data.columns import Row
from rnnhub.data.loading.batching import ShardedLoader
from rnnhub.data.loading.dataset import Batch, Example
from rnnhub.data.readers.speech.audio_columns import make_audio_getter
from rnnhub.data.readers.speech.layouts import open_speech_splits
from rnnhub.data.readers.speech.utterances import SpeechSettings, Utterance, read_utterances
from rnnhub.data.split_source import RowSource, SplitSource
from rnnhub.tasks.speech.datasets import ClipDataset, MixtureBatchSampler, MixtureDataset
from rnnhub.tasks.speech.preprocessing import SpeechProcessor
from rnnhub.training.datamodule import TaskDataModule
from rnnhub.training.preprocessing.encoding import HasInputSpec, InputSpec, PreprocessingContext
from rnnhub.training.preprocessing.optional_test import OptionalTestDataModule
from rnnhub.training.preprocessing.splits import DataSettings
from rnnhub.utils.cache import compute_digest
from rnnhub.utils.errors import RnnhubError
from rnnhub.utils.paths import is_hub_id

SOURCE_KEYS = ("source", "validation", "test")
INHERITED_FIELDS = {
    *AugmentSettings.model_fields,
    "augment",
    "seed",
    "validation_fraction",
    "max_seconds",
}  # by data.mix
RUN_LEVEL_FIELDS = {"batch_size", "batch_tokens", "silence_share", "mix"}


class SpeechDataSettings(DataSettings, SpeechSettings, AugmentSettings):
    batching_fields: ClassVar[set[str]] = {
        *RUN_LEVEL_FIELDS,
        *AugmentSettings.model_fields,
        "augment",
        "weight",
        "joined_clips",
    }

    only_words: list[str] = Field([], description="If not empty, every split keeps only clips with no other words.")
    max_seconds: float = Field(40.0, gt=0, le=600, description="The maximum duration of a training clip, in seconds.")
    augment: bool = Field(True, description="Whether training clips are augmented.")
    weight: float = Field(1.0, gt=0, le=1000, description="The number of rows per epoch that each clip starts.")
    joined_clips: int = Field(
        1,
        ge=1,
        le=32,
        description="The maximum clips concatenated in a row, so that single words teach sequences; the additional "
        "clips come from any corpus that sets it.",
    )
    silence_share: float = Field(
        0.02, ge=0, le=1, description="The rows of background noise, with empty transcripts, per row of speech."
    )
    mix: list[dict[str, Any]] = Field([], description="Additional corpora, each a source with its own data settings.")

    @pydantic.field_serializer("mix")
    def _remove_paths(self, mix: list[dict[str, Any]]) -> list[dict[str, Any]]:
        """Remove local paths: a model card must not have them, and a run identifies its data by content."""
        return [
            entry | {key: _get_public_name(entry[key]) for key in SOURCE_KEYS if entry.get(key) is not None}
            for entry in mix
        ]


class SpeechDataModule(OptionalTestDataModule):
    """Audio is decoded once. Its features are cached, and augmented differently in each epoch."""

    settings_class, input_column, encoding_chunk_size = SpeechDataSettings, "features", 16
    config_fields = ("mel_bins", "highest_hz", "stride")

    def __init__(self, source: Any, *, validation: Any = None, test: Any = None, **settings: Any) -> None:
        super().__init__(source, validation=validation, test=test, **settings)
        self._members: list[SpeechDataModule] = []
        if self.settings.mix:
            self._members.append(type(self)(source, validation=validation, test=test, **settings | {"mix": []}))
        for entry in self.settings.mix:
            if entry.get("source") is None:
                raise RnnhubError("Each entry of data.mix needs a source.")
            if invalid_keys := entry.keys() & RUN_LEVEL_FIELDS:
                raise RnnhubError(
                    f"data.{min(invalid_keys)} is for the whole run, so an entry of data.mix cannot set it."
                )
            self._members.append(type(self)(**self.settings.model_dump(include=INHERITED_FIELDS) | entry))

    @property
    def members(self) -> list["SpeechDataModule"]:
        return self._members or [self]

    @functools.cached_property
    def fingerprints(self) -> dict[str, str]:
        if not self._members:
            return {
                split: compute_digest(source.compute_fingerprint(), self.settings.only_words)
                for split, source in self.sources.items()
            }
        splits = dict.fromkeys(split for member in self._members for split in member.sources)
        return {split: compute_digest([member.fingerprints.get(split) for member in self._members]) for split in splits}

    def open_sources(self, source: Any, config: str | None = None) -> dict[str, Any]:
        return open_speech_splits(source, self.settings, config=config)

    def read_records(self, source: SplitSource) -> Iterator[Utterance]:
        allowed = _get_unique_words(" ".join(self.settings.only_words))
        utterances = read_utterances(source, self.settings)
        return (
            utterance for utterance in utterances if not allowed or allowed >= _get_unique_words(utterance.transcript)
        )

    def iter_label_flags(self, source: Any) -> Iterator[bool]:
        return (bool(utterance.transcript) for utterance in source.iter_utterances())

    def get_text(self, record: Utterance) -> str:
        """Hold out whole speakers, if there are enough of them."""
        if record.speaker and self._speaker_count * self.settings.validation_fraction >= 1:
            return record.speaker
        audio = get_audio_content(record.audio)
        content = audio.name if isinstance(audio, Path) else zlib.crc32(np.asarray(audio).tobytes())
        return compute_digest(
            record.transcript, record.speaker, content, record.audio.get("offset", record.audio.get("start"))
        )

    @functools.cached_property
    def _speaker_count(self) -> int:
        def fill(directory: Path) -> None:
            speakers = {record.speaker for record in self.read_records(self.sources["train"])}
            (directory / "speakers").write_text(str(len(speakers)), "utf-8")

        return int((self.get_cache_entry("train", ("speakers",), fill) / "speakers").read_bytes())

    def get_sample(self, record: Utterance) -> tuple[Any, str]:
        return record.audio, record.transcript

    def get_caption(self, record: Utterance) -> str:
        return record.location

    def iter_tokenizer_texts(self) -> Iterator[str]:
        """Yield every transcript, because a clip with a character outside the vocabulary cannot be trained on."""
        return (record.transcript for member in self.members for record in member.iter_records("train"))

    def encode_records(self, records: list[Utterance], context: PreprocessingContext) -> Iterator[Example]:
        processor, max_seconds = SpeechProcessor(context.config, context.tokenizer), self.settings.max_seconds
        for record in records:
            blocks = processor.log_mel.transform_blocks(read_blocks(record.audio, f"The audio of {record.location}"))
            features = np.concatenate([block.astype(np.float16) for block in blocks])
            text = context.tokenizer.normalize_text(record.transcript)
            targets = [context.tokenizer.token_to_id.get(character, 0) for character in text]
            skip_reasons = {
                "have characters that the model cannot write": 0 in targets,
                "are too short for their transcripts": len(features) < processor.count_required_frames(targets),
                f"are longer than data.max_seconds={max_seconds:g}": len(features) > max_seconds * FRAME_RATE,
            }
            if reason := next((reason for reason, applies in skip_reasons.items() if applies), None):
                context.record_warning(f"clips {reason}, and are left out of training and the loss", record.location)
            yield {"features": features, "targets": targets, "reference": [*map(ord, text)], "usable": [not reason]}

    def encode_batch(self, source: RowSource, spec: InputSpec) -> Batch:
        batch = super().encode_batch(source, spec)
        term_count = int(((batch["targets_lengths"] + 1) * batch["usable"][:, 0]).sum())  # as in `MixtureDataset`
        return batch | {"weight": torch.tensor(1 / max(term_count, 1))}

    def get_pipeline_input(self, row: Row, spec: InputSpec) -> dict[str, Any]:
        return make_audio_getter(row, self.settings, Path.cwd())(row)

    def get_dataset(self, split: str, model: HasInputSpec) -> ClipDataset:  # type: ignore[override]
        self.get_source_split(split)  # raises for a split that the first corpus lacks
        members = [member for member in self.members if split == "train" or split in member.splits]
        return ClipDataset([TaskDataModule.get_dataset(member, split, model) for member in members])

    def create_loader(
        self, split: str, model: HasInputSpec, *, training: bool = False, **sharding: Any
    ) -> ShardedLoader:
        if not training:
            return super().create_loader(split, model, **sharding)
        clips = self.get_dataset(split, model)
        for member, corpus in zip(self.members, clips.corpora, strict=True):
            if not corpus.values["usable"].any():
                reasons = "; ".join(corpus.metadata["warnings"])
                raise RnnhubError(f"No clip of {member.get_split_name(split)} can be trained on: {reasons}.")
        processor, settings = SpeechProcessor(model.config, model.tokenizer), self.settings
        mixture = MixtureDataset(clips, [member.settings for member in self.members], processor)
        sampler = MixtureBatchSampler(
            mixture.frames, self.get_batch_size(len(mixture)), settings.batch_tokens, settings.seed
        )
        return ShardedLoader(mixture, sampler, mixture.get_term_counts, **sharding)


def _get_unique_words(text: str) -> set[str]:
    return {word.strip(string.punctuation) for word in text.casefold().split()} - {""}


def _get_public_name(source: Any) -> str:
    if not isinstance(source, str | os.PathLike):
        return "data set"
    return str(source) if is_hub_id(str(source)) else Path(source).absolute().name
