"""The ONNX graphs of a speech recognizer: features, whole recordings and, if it is causal, streaming."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from rnnhub.audio.features import ENERGY_FLOOR, HOP_LENGTH, WINDOW_LENGTH, WINDOW_MARGIN, LogMel, compute_spectra
from rnnhub.audio.samples import SAMPLING_RATE
from rnnhub.tasks.base.graphs import (
    Axes,
    ExportSpec,
    GraphSpec,
    SampleInputs,
    TensorSpec,
    make_lengths_input,
    make_state_inputs,
    make_state_outputs,
)
from rnnhub.tasks.speech.model import FEATURE_STD, SpeechModel, StreamingState

TYPICAL_FEATURE_MEAN = -12.0


def declare_graphs(model: SpeechModel) -> ExportSpec:
    config = model.config
    features = TensorSpec(("batch", "time", config.mel_bins), "from features.onnx", _sample_features)
    log_probs = TensorSpec(("batch", "steps", model.tokenizer.size), "by symbol; index 0 is the CTC blank")
    outputs = {"log_probs": log_probs, "step_counts": TensorSpec(("batch",), "the number of valid steps in each row")}
    graphs = {
        "features": _make_log_mel_graph(model.log_mel),
        "model": GraphSpec(model, {"features": features} | make_lengths_input("frames"), outputs),
    }
    if not config.bidirectional:
        graphs["stream"] = _make_stream_graph(model, features, log_probs)
    framing = {"sampling_rate": SAMPLING_RATE, "window": WINDOW_LENGTH, "hop": HOP_LENGTH, "margin": WINDOW_MARGIN}
    metadata = {"symbols": model.alphabet.symbols, **framing, "stride": config.stride, "delay": model.delay}
    return ExportSpec(graphs, metadata)


def _make_log_mel_graph(log_mel: LogMel) -> GraphSpec:
    """Compute all windows' spectra as one convolution, since a spectrum is linear in its samples."""
    basis = torch.from_numpy(compute_spectra(np.eye(WINDOW_LENGTH)).view(np.float64)).float().T[:, None].contiguous()
    filters = torch.from_numpy(log_mel.filters.T.repeat(2, 0))  # a real and an imaginary part for each frequency

    def run_graph(samples: Tensor) -> Tensor:
        parts = F.conv1d(samples[:, None], basis, stride=HOP_LENGTH).transpose(1, 2)
        return (parts * parts @ filters + ENERGY_FLOOR).log()

    def run_reference(samples: Tensor) -> Tensor:
        return torch.from_numpy(np.stack([log_mel.compute_full_windows(row) for row in samples.numpy()]))

    def sample_audio(sample: SampleInputs, _: Axes) -> Tensor:
        return sample.sample_normal(("batch", WINDOW_LENGTH + (HOP_LENGTH + 1) * (sample.sizes["time"] - 1))) / 10

    samples = TensorSpec(("batch", "samples"), "mono at sampling_rate, in [-1, 1]; at least a window", sample_audio)
    features = TensorSpec(("batch", "time", log_mel.bin_count), "a log-mel frame for each full window, a hop apart")
    return GraphSpec(run_graph, {"samples": samples}, {"features": features}, run_reference)


def _make_stream_graph(model: SpeechModel, features: TensorSpec, log_probs: TensorSpec) -> GraphSpec:
    stride, bins = model.config.stride, model.config.mel_bins

    def run_graph(
        features: Tensor, last: Tensor, started: Tensor, peak: Tensor, frames: Tensor, *states: Tensor
    ) -> tuple:
        # A stream starts from zero states, so the first peak is replaced by the first frame's level.
        peak = peak.where(started > 0, features[:, :1].mean(2))
        log_probs, state = model.forward_chunk(features, StreamingState(peak, frames, states), last)
        return log_probs, torch.ones_like(started), state.peak, state.frames, state.backbone_state

    def sample_is_last(sample: SampleInputs, _: Axes) -> Tensor:
        return torch.tensor(int(sample.sizes["time"] % stride > 0 or sample.sizes["batch"] == 1))

    state_description = "a state: initially zeros, then next_"
    states = {
        "started": TensorSpec(("batch", 1), f"{state_description}started"),
        "peak": TensorSpec(("batch", 1), f"{state_description}peak", _sample_features),
        "frames": TensorSpec(("batch", stride, bins + 1), f"{state_description}frames"),
    } | make_state_inputs(model.layers)
    inputs = {
        "features": features._replace(description="the next frames: a multiple of stride, unless they are the last"),
        "last": TensorSpec((), "1 for the last frames, which also emits the delayed steps; else 0", sample_is_last),
    }
    delayed_log_probs = log_probs._replace(description=f"{log_probs.description}. Drop a stream's first `delay` steps")
    return GraphSpec(run_graph, inputs | states, {"log_probs": delayed_log_probs} | make_state_outputs(states))


def _sample_features(sample: SampleInputs, axes: Axes) -> Tensor:
    return TYPICAL_FEATURE_MEAN + FEATURE_STD * sample.sample_normal(axes)
