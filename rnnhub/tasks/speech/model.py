"""A speech recognizer: a small convolution over log-mel features, a residual backbone and CTC."""

from typing import Annotated, Any, ClassVar, Literal, NamedTuple

import torch
import torch.nn.functional as F
from pydantic import Field
from torch import Tensor, nn

from rnnhub.audio.features import FRAME_RATE, LogMel
from rnnhub.audio.samples import SAMPLING_RATE
from rnnhub.decoding.ctc import Alphabet
from rnnhub.kernels.lengths import Lengths, make_token_mask, resolve_lengths
from rnnhub.models.backbone import BackboneConfig, LayerCount, Rate, ResidualBackbone, ResizableAxes
from rnnhub.models.configuration import PretrainedConfig
from rnnhub.models.pretrained import PreTrainedModel
from rnnhub.nn.ctc_loss import compute_ctc_loss
from rnnhub.nn.linear import Linear
from rnnhub.nn.regularizers import apply_dropout
from rnnhub.nn.stack import State
from rnnhub.text.transcripts import TranscriptTokenizer

PATCH_BINS = 8
FEATURE_STD = 3.0  # the approximate standard deviation of centered features
PEAK_DECAY = 0.5 / FRAME_RATE  # nats per frame: 2 dB per second


class SpeechConfig(PretrainedConfig, BackboneConfig):
    """The config of a CTC speech recognizer."""

    lowercase: bool = Field(True, description="Lowercase the transcripts.")
    punctuation: bool = Field(
        False, description="Keep punctuation in transcripts; apostrophes in words and `% & # @` are always kept."
    )
    mel_bins: Annotated[int, Field(ge=PATCH_BINS, le=128)] = Field(64, description="The number of mel bands.")
    highest_hz: Annotated[int, Field(ge=1000, le=SAMPLING_RATE // 2)] = Field(
        SAMPLING_RATE // 2, description="The upper frequency of the mel bands, in Hz."
    )
    stride: Annotated[int, Field(ge=1, le=8)] = Field(
        3, description="The number of 10 ms frames per step; a step emits at most one character."
    )
    channels: Annotated[int, Field(ge=1, le=1024)] = Field(32, description="The subsampling convolution's channels.")
    lookahead: Annotated[int, Field(ge=0, le=50)] = Field(
        4, description="The number of steps by which a causal model delays its output."
    )
    intermediate_weight: Rate = Field(0.3, description="The weight of the intermediate CTC loss, at half the depth.")

    num_layers: LayerCount = Field(3, description="The number of stacked layers.")
    bidirectional: bool = Field(True, description="If false, the model is causal and can stream.")
    residual: Literal[True] = Field(True, description="A speech model always has pre-norm residual blocks.")
    dropout: Rate = Field(0.1, description="The dropout probability after subsampling and after each layer.")
    locked_dropout: bool = Field(False, description="Use one dropout mask per sequence for all time steps.")
    norm: ClassVar[None] = None  # type: ignore[misc]
    norm_position: ClassVar[None] = None  # type: ignore[misc]


class StreamingState(NamedTuple):
    """The state that a causal model carries from one chunk of a recording to the next."""

    peak: Tensor  # (batch, 1)
    frames: Tensor  # the last step's normalized frames: (batch, stride, bins + 1)
    backbone_state: State


class SpeechModel(PreTrainedModel):
    """A step is `stride` feature frames. A causal model emits each step's output `lookahead` steps late."""

    task, hub_task, config_class = "speech", "automatic-speech-recognition", SpeechConfig
    task_description = "speech recognition"
    input_modality, example = "audio", "speech.wav"
    tokenizer_class = TranscriptTokenizer
    tokenizer: TranscriptTokenizer

    def __init__(self, config: SpeechConfig, tokenizer: TranscriptTokenizer) -> None:
        super().__init__(config, tokenizer)
        self.log_mel, self.alphabet = LogMel(config.mel_bins, config.highest_hz), Alphabet(tokenizer.tokens)
        self.delay = 0 if config.bidirectional else config.lookahead
        width, patch_count = config.hidden_size * (1 + config.bidirectional), (config.mel_bins - PATCH_BINS) // 4 + 1
        self.filters = Linear(2 * config.stride * PATCH_BINS, config.channels)
        self.projection = Linear(patch_count * config.channels + (0 if config.bidirectional else config.stride), width)
        norms = nn.ModuleList(nn.LayerNorm(width) for _ in range(config.num_layers + 1))
        self.layers = ResidualBackbone(config, width, "identity", norms)
        self.norms = norms
        self.head = Linear(width, tokenizer.size)
        # The upper layers are conditioned on the intermediate prediction (Nozaki and Komatsu 2021).
        self.guess = Linear(tokenizer.size, width, bias=False) if config.num_layers > 1 else None

    def forward(self, features: Tensor, lengths: Lengths = None) -> tuple[Tensor, Tensor]:
        """Compute the log-probabilities of whole recordings.

        Args:
            features: (batch, frames, bins)
            lengths: (batch,), in frames.

        Returns:
            Float32 log-probabilities (batch, steps, symbols), and their lengths (batch,).
        """
        outputs, steps = self._forward_unchunked(features, lengths)
        return outputs[-1], steps

    def compute_loss(self, features: Tensor, lengths: Tensor, targets: Tensor, target_lengths: Tensor) -> Tensor:
        """Sum the CTC loss over the batch. Every row needs `preprocessing.count_required_frames` frames."""
        outputs, steps = self._forward_unchunked(features, lengths)
        loss, weight = compute_ctc_loss(outputs[-1], steps, targets, target_lengths), self.config.intermediate_weight
        if len(outputs) == 1 or not weight:
            return loss
        return loss.lerp(compute_ctc_loss(outputs[0], steps, targets, target_lengths), weight)

    def forward_chunk(
        self, features: Tensor, state: StreamingState | None, is_last: bool | Tensor
    ) -> tuple[Tensor, StreamingState]:
        """Continue a causal model's recordings.

        Args:
            features: (batch, frames, bins). `frames` must be a multiple of `stride` unless `is_last`.
            state: from the previous chunk; None at the start.
            is_last: also emit the `delay` pending steps.

        Returns:
            Log-probabilities (batch, steps, symbols), delayed by `delay` steps, and the new state.
        """
        frames, peak = _subtract_running_peak(features, state.peak if state else None)
        frames = self._pad_last_chunk(frames, is_last)
        outputs, backbone_state = self._compute_log_probs(frames, None, state)
        return outputs[-1], StreamingState(peak, frames[:, -self.config.stride :], backbone_state)

    def _forward_unchunked(self, features: Tensor, lengths: Lengths) -> tuple[list[Tensor], Tensor]:
        lengths = resolve_lengths(features, lengths)
        valid_mask, steps = make_token_mask(lengths, features)[..., None], -(-lengths // self.config.stride)
        if self.config.bidirectional:
            frames = _subtract_band_means(features, valid_mask)
        else:
            frames, _ = _subtract_running_peak(features, None)
        frames = self._pad_last_chunk(frames.where(valid_mask, 0))
        outputs, _ = self._compute_log_probs(frames, steps + self.delay, None)
        return [output[:, self.delay :] for output in outputs], steps

    def _pad_last_chunk(self, frames: Tensor, is_last: Any = True) -> Tensor:
        stride = self.config.stride
        return F.pad(frames, (0, 0, 0, is_last * (-frames.shape[1] % stride + self.delay * stride)))

    def _compute_log_probs(
        self, frames: Tensor, steps: Tensor | None, state: StreamingState | None
    ) -> tuple[list[Tensor], State]:
        """Return the intermediate log-probabilities, if any, and the final ones; and the backbone's state."""
        config, outputs = self.config, []

        def condition_on_prediction(index: int, x: Tensor) -> Tensor:
            if self.guess is None or index != (config.num_layers - 1) // 2:
                return x
            outputs.append(self._apply_head(self.norms[-1](x)))
            return x + self.guess(outputs[0].exp().to(x.dtype))

        x = self._subsample_frames(frames, state.frames if state else None).to(self.head.weight.dtype)
        x = apply_dropout(x, config.dropout, self.training, config.locked_dropout)
        x, backbone_state = self.layers(x, steps, state and state.backbone_state, after_block=condition_on_prediction)
        return [*outputs, self._apply_head(x)], backbone_state

    def _subsample_frames(self, frames: Tensor, previous_frames: Tensor | None) -> Tensor:
        """Map (batch, steps * stride, ...) to (batch, steps, width), from the frames of two adjacent steps.

        The convolution is a matrix product over patches, which is much faster on a CPU. Pooling over adjacent patches
        tolerates the small shifts of formants between voices.
        """
        stride, bins = self.config.stride, self.config.mel_bins
        if previous_frames is None:
            padded = F.pad(frames, (0, 0, stride, 0))
        else:
            padded = torch.cat([previous_frames, frames], 1)
        patches = padded[..., :bins].unfold(1, 2 * stride, stride).unfold(2, PATCH_BINS, 2).flatten(3)
        feature_maps = F.max_pool2d(self.filters(patches).permute(0, 3, 1, 2), (1, 2), ceil_mode=True)
        peak_deltas = frames[..., bins:].unflatten(1, (-1, stride)).flatten(2) if frames.shape[2] > bins else None
        x = feature_maps.permute(0, 2, 3, 1).flatten(2).relu()
        return self.projection(x if peak_deltas is None else torch.cat([x, peak_deltas], 2))

    def _apply_head(self, x: Tensor) -> Tensor:
        return self.head(x).float().log_softmax(2)

    def get_resizable_axes(self) -> ResizableAxes:
        symbols = self.tokenizer.tokens
        return {"head.weight": {0: symbols}, "head.bias": {0: symbols}, "guess.weight": {1: symbols}}

    def describe_outputs(self) -> str:
        step = 1000 * self.config.stride // FRAME_RATE
        causality = "" if self.config.bidirectional else f" It is causal, and looks {self.delay * step} ms ahead."
        characters = "".join(self.alphabet.symbols).replace(" ", "")
        alphabet = f"the characters {characters}" if len(characters) <= 100 else f"{len(characters):,} characters"
        bandwidth = f"{self.config.highest_hz:,} Hz"
        return f"It hears up to {bandwidth}, and writes {alphabet} by CTC, in {step} ms steps.{causality}"


def _subtract_band_means(features: Tensor, valid_mask: Tensor) -> Tensor:
    """Subtract each band's level-weighted mean, which removes the gain and the microphone's response."""
    features = features.where(valid_mask, 0)
    weights = (features.mean(2, keepdim=True) / 2).exp() * valid_mask
    # Unlike `sum`, `cumsum` adds in an order that is independent of padding. int8 would amplify the difference.
    weighted, total = (tensor.cumsum(1)[:, -1:] for tensor in (features * weights, weights))
    return (features - weighted / total.clamp(min=1e-20)) / FEATURE_STD


def _subtract_running_peak(features: Tensor, peak: Tensor | None) -> tuple[Tensor, Tensor]:
    """Subtract the decaying peak level, and append its change as an extra bin. Also return the last peak.

    This removes only the gain: a per-band running mean would also remove the spectrum of an isolated word.
    """
    levels = features.mean(2)
    levels = torch.cat([levels[:, :1] if peak is None else peak, levels], 1)
    decay = torch.arange(levels.shape[1], device=levels.device) * PEAK_DECAY
    peaks = (levels + decay).cummax(1).values - decay
    return torch.cat([(features - peaks[:, 1:, None]) / FEATURE_STD, peaks.diff()[..., None]], 2), peaks[:, -1:]
