"""Streamed speech recognition without torch, after `rnnhub export asr-commands-en --out asr-onnx`.

`features.onnx` gives a frame for each whole `window` of samples, a `hop` apart. A recording has a `margin` of zeros on
each side, and is filled up to a whole hop. Feed `stream.onnx` a multiple of `stride` frames at a time, and at least one
frame with `last`.
"""

import itertools
import json
import os
from pathlib import Path

os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # by default ONNX Runtime reports its use to Microsoft

import numpy as np
import onnxruntime

metadata = json.loads(Path("asr-onnx/export.json").read_bytes())
log_mel, stream = (onnxruntime.InferenceSession(f"asr-onnx/{name}.onnx") for name in ("features", "stream"))


def compute_log_probs(samples):
    """Return log-probabilities (steps, symbols) for float32 samples at 16 kHz, in chunks of ten steps."""
    hop, margin, states = metadata["hop"], metadata["margin"], stream.get_inputs()[2:]
    samples, size = np.pad(samples, (margin, margin + -len(samples) % hop)), 10 * metadata["stride"] * hop
    feed = {each.name: np.zeros([1 if n == "batch" else n for n in each.shape], np.float32) for each in states}
    starts, parts = range(0, len(samples) - 2 * margin, size), []
    for start in starts:
        (features,) = log_mel.run(None, {"samples": samples[None, start : start + size + 2 * margin]})
        log_probs, *states_out = stream.run(
            None, feed | {"features": features, "last": np.array(start == starts[-1], int)}
        )
        feed = dict(zip(feed, states_out, strict=True))
        parts.append(log_probs[0])
    return np.concatenate(parts)[metadata["delay"] :]


best = compute_log_probs(np.zeros(16_000, np.float32)).argmax(1)
print("".join(metadata["symbols"][symbol] for symbol, _ in itertools.groupby(best)))
