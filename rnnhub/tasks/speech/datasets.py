"""Datasets over the encoded clips of several corpora: unmodified for evaluation, and augmented for training."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from rnnhub.audio.augment import Augmenter
from rnnhub.audio.features import FRAME_RATE, SILENCE_LOG_ENERGY
from rnnhub.data.loading.batching import LengthGroupedBatchSampler
from rnnhub.data.loading.dataset import Batch, MemmapDataset, pad_arrays
from rnnhub.tasks.speech.preprocessing import SpeechProcessor


class ClipDataset:
    """Concatenated corpora, with the columns "features", "targets" (ids), "reference" (text) and "usable" (0 or 1)."""

    def __init__(self, corpora: Sequence[MemmapDataset]) -> None:
        self.corpora = corpora
        self.starts = np.cumsum([0, *map(len, corpora)])

    def __len__(self) -> int:
        return int(self.starts[-1])

    def get_lengths(self, column: str) -> np.ndarray:
        return np.concatenate([corpus.get_lengths(column) for corpus in self.corpora])

    def get_corpus_index(self, clip: int) -> int:
        return int(np.searchsorted(self.starts, clip, "right")) - 1

    def get_value(self, column: str, clip: int) -> np.ndarray:
        corpus = self.get_corpus_index(clip)
        return self.corpora[corpus].get_value(column, clip - self.starts[corpus])

    def get_batch(self, rows: np.ndarray) -> Batch:
        return self.pad_columns({name: [self.get_value(name, row) for row in rows] for name in self.corpora[0].values})

    def pad_columns(self, columns: dict[str, list[np.ndarray]]) -> Batch:
        batch = {}
        for name, cells in columns.items():
            batch[name], batch[f"{name}_lengths"] = pad_arrays(cells, self.corpora[0].values[name])
        return batch


class MixtureDataset:
    """The training dataset. Row r of epoch e has the index e * len(self) + r, which seeds all of its random draws.

    A corpus's clips are sorted by length and partitioned among its rows. So a row has about the same length in every
    epoch, and with an integer weight each clip occurs exactly that often.
    """

    def __init__(self, clips: ClipDataset, settings: Sequence[Any], processor: SpeechProcessor) -> None:
        """`settings` has an entry for each corpus. The first also sets the seed and the fraction of silent rows."""
        self.clips, self.settings, self.processor = clips, settings, processor
        self.augmenters = [Augmenter(config, processor.log_mel) for config in settings]
        frames, characters = clips.get_lengths("features"), clips.get_lengths("targets")
        self.choices: list[np.ndarray] = []  # for each row, the candidates for its first clip
        clip_counts: list[int] = []
        for corpus, start, config in zip(clips.corpora, clips.starts, settings, strict=False):
            usable = start + np.flatnonzero(corpus.values["usable"])
            usable = usable[np.argsort(frames[usable], kind="stable")]
            row_count = max(1, round(config.weight * len(usable)))
            for row in range(row_count):
                first = row * len(usable) // row_count
                self.choices.append(usable[first : max(first + 1, (row + 1) * len(usable) // row_count)])
                clip_counts.append(1 + row % config.joined_clips)
        longest = np.array([choices[-1] for choices in self.choices])
        self.joinable = np.flatnonzero([settings[clips.get_corpus_index(clip)].joined_clips > 1 for clip in longest])
        joined = longest[self.joinable] if len(self.joinable) else longest
        extra_clips = np.array(clip_counts) - 1
        pause = FRAME_RATE * np.mean(settings[0].pause_seconds)
        self.frames = frames[longest] + (extra_clips * (frames[joined].mean() + pause)).astype(np.int64)
        self.characters = characters[longest] + 1 + extra_clips * (characters[joined].mean() + 1)
        # Silent rows copy the lengths of other rows, so that they are batched with them.
        silent_count = round(settings[0].silence_share * len(clip_counts))
        templates = ((np.arange(silent_count) + 0.5) * len(clip_counts) / max(1, silent_count)).astype(np.int64)
        self.frames = np.concatenate([self.frames, self.frames[templates]])
        self.characters = np.concatenate([self.characters, np.ones(silent_count)])
        self.clip_counts = clip_counts

    def __len__(self) -> int:
        return len(self.frames)

    def get_term_counts(self, rows: np.ndarray) -> np.ndarray:
        """Return each row's approximate number of characters, plus one for its end."""
        return self.characters[rows % len(self)]

    def get_batch(self, rows: np.ndarray) -> Batch:
        pairs = [self._sample_row(int(row)) for row in rows]  # a rank's shard may be empty
        return self.clips.pad_columns({"features": [x for x, _ in pairs], "targets": [y for _, y in pairs]})

    def _sample_row(self, index: int) -> tuple[np.ndarray, np.ndarray]:
        random, row = np.random.default_rng([self.settings[0].seed, index, 1]), index % len(self)
        if row >= len(self.clip_counts):
            return self.augmenters[0]([], random, random.integers(self.frames[row]) + 1), np.zeros(0, np.int64)
        rows = [row, *random.choice(self.joinable, self.clip_counts[row] - 1)]
        clips = [self.choices[i][random.integers(len(self.choices[i]))] for i in rows]
        space = self.processor.separator_ids
        transcripts = [ids for clip in clips if (ids := self.clips.get_value("targets", clip).tolist())]
        targets = [symbol for ids in transcripts for symbol in space + ids][len(space) :]
        pieces = [self.clips.get_value("features", clip) for clip in clips]
        min_frames = self.processor.count_required_frames(targets)
        if self.settings[corpus := self.clips.get_corpus_index(clips[0])].augment:
            return self.augmenters[corpus](pieces, random, min_frames), np.array(targets, np.int64)
        padding = np.full((max(0, min_frames - sum(map(len, pieces))), pieces[0].shape[1]), SILENCE_LOG_ENERGY)
        return np.concatenate([*pieces, padding]), np.array(targets, np.int64)


class MixtureBatchSampler(LengthGroupedBatchSampler):
    def get_batches(self, epoch: int) -> list[np.ndarray]:
        return [rows + epoch * len(self.buckets) for rows in super().get_batches(epoch)]
