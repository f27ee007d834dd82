"""The feature extraction and length rule that a speech model's config implies."""

import itertools
from collections.abc import Sequence
from typing import Any

from rnnhub.audio.features import LogMel
from rnnhub.text.transcripts import TranscriptTokenizer


def count_required_frames(targets: Sequence[int], stride: int) -> int:
    """Return the minimum frame count for `targets`. CTC needs a blank between repeated characters."""
    step_count = len(targets) + sum(first == second for first, second in itertools.pairwise(targets))
    return max(0, step_count - 1) * stride + 1


class SpeechProcessor:
    """What encoding and augmentation need of a speech model."""

    def __init__(self, config: Any, tokenizer: TranscriptTokenizer) -> None:
        self.log_mel, self.stride = LogMel(config.mel_bins, config.highest_hz), config.stride
        self.separator_ids = [tokenizer.token_to_id[" "]] if " " in tokenizer.token_to_id else []  # between words

    def count_required_frames(self, targets: Sequence[int]) -> int:
        return count_required_frames(targets, self.stride)
