"""From audio files to text: rnnhub against real time, and against whisper-tiny if transformers is installed.

Run from the repository's root: python -m benchmarks.speech [MODEL]
"""

import functools
import importlib
import importlib.util
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

import jiwer
import numpy as np
import soundfile
import torch

import rnnhub
from benchmarks.timing import describe_machine, measure_min_times
from rnnhub.audio.reading import read_audio
from rnnhub.audio.samples import SAMPLING_RATE

CLIP_COUNT = 24
FORMATS = {"wav": {}, "flac": {}, "opus": {"format": "OGG", "subtype": "OPUS"}}


def load_validation_clips() -> list[tuple[np.ndarray, str]]:
    """Return LibriSpeech samples and transcripts of many speakers, within Whisper's limit of 30 seconds."""
    records = list(rnnhub.SpeechDataModule("librispeech").iter_records("validation"))
    clips = [(read_audio(each.audio), each.transcript) for each in records[:: len(records) // CLIP_COUNT]]
    return [(samples, text) for samples, text in clips if len(samples) <= 30 * SAMPLING_RATE]


def load_whisper() -> Callable[[list[Path]], list[str]]:
    transformers, name = importlib.import_module("transformers"), "openai/whisper-tiny"
    processor = transformers.WhisperProcessor.from_pretrained(name)
    model = transformers.WhisperForConditionalGeneration.from_pretrained(name)

    @torch.inference_mode()
    def transcribe(paths: list[Path]) -> list[str]:
        features = processor(
            [soundfile.read(path)[0] for path in paths], sampling_rate=SAMPLING_RATE, return_tensors="pt"
        )
        return processor.batch_decode(model.generate(**features, language="en"), skip_special_tokens=True)

    return transcribe


def main(directory: Path) -> None:
    asr, (clips, references) = (
        rnnhub.pipeline(sys.argv[1] if sys.argv[1:] else "asr-en"),
        zip(*load_validation_clips(), strict=True),
    )
    seconds = sum(map(len, clips)) / SAMPLING_RATE
    print(describe_machine(), f"\n{len(clips)} clips, {seconds:.0f} seconds\n")
    print("| times real time | a call for each clip | one call | joined in one file |\n" + "| --- " * 4 + "|")
    for suffix, options in FORMATS.items():
        *paths, joined = (directory / f"{index}.{suffix}" for index in range(len(clips) + 1))
        for path, samples in zip([*paths, joined], [*clips, np.concatenate(clips)], strict=True):
            soundfile.write(path, samples, SAMPLING_RATE, **options)
        workloads = {
            "each": lambda paths=paths: [asr(path) for path in paths],
            "all": functools.partial(asr, paths),
            "joined": functools.partial(asr, joined),
        }
        print(
            f"| {suffix} |", *(f"{seconds / time:,.0f} |" for time in measure_min_times(workloads).values()), flush=True
        )

    if importlib.util.find_spec("transformers"):
        paths = [directory / f"{index}.wav" for index in range(len(clips))]
        workloads = {
            "rnnhub": lambda: [each["text"] for each in asr(paths)],
            "whisper": functools.partial(load_whisper(), paths),
        }
        texts, times = {name: run() for name, run in workloads.items()}, measure_min_times(workloads, rounds=1)
        print()
        for name, time in times.items():
            wer = jiwer.wer(list(references), [*map(asr.model.tokenizer.normalize_text, texts[name])])
            print(
                f"{name}: {seconds / time:,.0f}x real time, {time / times['rnnhub']:.0f}x the time, WER {100 * wer:.1f}"
            )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        main(Path(name))
