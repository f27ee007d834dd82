"""CTC beam search on a speech model's output: rnnhub against a plain Python search, and against pyctcdecode.

Run from the repository's root: python -m benchmarks.ctc [MODEL]
"""

import collections
import functools
import importlib
import math
import sys

import numpy as np
import torch

import rnnhub
from benchmarks.environments import get_environment
from benchmarks.speech import load_validation_clips
from benchmarks.timing import describe_machine, measure_min_times
from rnnhub.decoding.ctc import Alphabet, CtcConfig, CtcDecoder

CLIP_COUNT = 6
MARGIN = CtcConfig().beam_margin


def search_in_python(log_probs: np.ndarray, alphabet: Alphabet, width: int) -> str:
    """Run prefix beam search with rnnhub's margin, on probabilities that are rescaled at each frame."""
    beam, floor = {"": [1.0, 0.0]}, math.exp(-MARGIN)
    for frame in np.exp(log_probs).tolist():
        threshold = floor * max(frame)
        candidates = [
            (symbol, p) for symbol, p in zip(alphabet.symbols, frame, strict=True) if symbol and p >= threshold
        ]
        extended: dict[str, list[float]] = collections.defaultdict(lambda: [0.0, 0.0])
        for text, (blank_probability, symbol_probability) in beam.items():
            extended[text][0] += (blank_probability + symbol_probability) * frame[alphabet.blank]
            for symbol, p in candidates:
                repeats = text.endswith(symbol)
                extended[text][1] += symbol_probability * p * repeats
                extended[text + symbol][1] += (
                    blank_probability if repeats else blank_probability + symbol_probability
                ) * p
        ranked = sorted(extended.items(), key=lambda item: -sum(item[1]))[:width]
        best = sum(ranked[0][1])
        beam = {
            text: [p / best for p in probabilities]
            for text, probabilities in ranked
            if sum(probabilities) >= floor * best
        }
    return " ".join(next(iter(beam)).split())


def measure_searches(clips: list[np.ndarray], alphabet: Alphabet, width: int) -> list[str]:
    decoder = CtcDecoder(alphabet, CtcConfig(num_beams=width))
    searches = {
        "rnnhub": lambda clip: decoder(clip).text,
        "Python": lambda clip: search_in_python(clip, alphabet, width),
    }
    peer = importlib.import_module("pyctcdecode").build_ctcdecoder(alphabet.symbols)
    searches["pyctcdecode"] = functools.partial(peer.decode, beam_width=width)
    # By default it tries only symbols above -5, which is far less work.
    searches["pyctcdecode, same margin"] = functools.partial(searches["pyctcdecode"], token_min_logp=-MARGIN)
    workloads = {name: lambda search=search: [*map(search, clips)] for name, search in searches.items()}
    texts, times = {name: run() for name, run in workloads.items()}, measure_min_times(workloads)
    return [
        f"{name}: {1e6 * seconds / sum(map(len, clips)):.1f} µs a step, {seconds / times['rnnhub']:.1f}x, "
        f"{sum(map(str.__eq__, texts[name], texts['rnnhub']))} of {len(clips)} texts the same"
        for name, seconds in times.items()
    ]


@torch.inference_mode()
def main() -> None:
    print(describe_machine())
    # pyctcdecode pins NumPy 1, but runs on 2.
    sys.path.append(str(get_environment("--no-deps", "pyctcdecode==0.5.0", "pygtrie").packages))
    model = rnnhub.from_pretrained(sys.argv[1] if sys.argv[1:] else "asr-en")
    features = [torch.from_numpy(model.log_mel(samples)) for samples, _ in load_validation_clips()[:CLIP_COUNT]]
    clips = [model(each[None])[0][0].numpy() for each in features]
    for width in (4, 16, 100):
        print(f"\n{width} beams", *measure_searches(clips, model.alphabet, width), sep="\n  ", flush=True)


if __name__ == "__main__":
    main()
