"""How time and memory grow with ten times the input. Each workload runs in a new process."""

import collections
import functools
import itertools
import os
import re
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np

import rnnhub
from benchmarks.corpora import iter_texts, load_sentences, write_conll
from benchmarks.processes import Cost, run_in_new_process
from benchmarks.report import Row
from benchmarks.timing import measure_min_times
from rnnhub.audio.reading import read_audio
from rnnhub.audio.samples import SAMPLING_RATE

Workload = Callable[[int], Callable[[], object]]  # builds an input of the given size, and returns the call to time
WorkloadFactory = Callable[[Path], Workload]


def build_long_text_workload(model: str, _: Path) -> Workload:
    pipeline, words = rnnhub.pipeline(model), [word for record in load_sentences("conll2003") for word in record.words]
    return lambda count: functools.partial(pipeline, " ".join(words[:count]))


def build_many_texts_workload(model: str, _: Path) -> Workload:
    return _build_streaming_workload(rnnhub.pipeline(model), list(iter_texts(load_sentences("conll2003"))))


def build_long_recording_workload(model: str, _: Path) -> Workload:
    pipeline, speech = rnnhub.pipeline(model), np.concatenate([clip["raw"] for clip in _load_clips()])
    return lambda seconds: functools.partial(
        pipeline, {"raw": np.resize(speech, seconds * SAMPLING_RATE), "sampling_rate": SAMPLING_RATE}
    )


def build_many_recordings_workload(model: str, _: Path) -> Workload:
    return _build_streaming_workload(rnnhub.pipeline(model), _load_clips())


def build_prepare_workload(directory: Path) -> Workload:
    def prepare_data(path: Path) -> None:
        with mock.patch.dict(os.environ, RNNHUB_CACHE=tempfile.mkdtemp(dir=directory)):
            rnnhub.prepare({"task": "tagging", "data": {"source": str(path)}})

    records = load_sentences("conll2003")
    return lambda count: functools.partial(
        prepare_data, write_conll(directory / "train.conll", _repeat_items(records, count))
    )


def _load_clips() -> list[dict[str, Any]]:
    records = itertools.islice(rnnhub.SpeechDataModule("librispeech").iter_records("validation"), 10)
    return [{"raw": read_audio(record.audio), "sampling_rate": SAMPLING_RATE} for record in records]


def _repeat_items(items: list, count: int) -> Iterator:
    return itertools.islice(itertools.cycle(items), count)


def _build_streaming_workload(pipeline: Any, inputs: list) -> Workload:
    return lambda count: lambda: collections.deque(pipeline(_repeat_items(inputs, count)), 0)


# Each workload's factory, smaller size and unit.
WORKLOADS: dict[str, tuple[WorkloadFactory, int, str]] = {
    "tagging one text": (functools.partial(build_long_text_workload, "ner-en"), 10_000, "words"),
    "classifying one text": (functools.partial(build_long_text_workload, "sentiment-en"), 10_000, "words"),
    "transcribing one recording": (functools.partial(build_long_recording_workload, "asr-commands-en"), 120, "seconds"),
    "tagging": (functools.partial(build_many_texts_workload, "ner-en"), 3_000, "sentences"),
    "classifying": (functools.partial(build_many_texts_workload, "sentiment-en"), 3_000, "sentences"),
    "transcribing": (functools.partial(build_many_recordings_workload, "asr-commands-en"), 20, "clips"),
    "`prepare_data` for a tagger": (build_prepare_workload, 4_000, "sentences"),
}


def measure_costs(build_workload: WorkloadFactory, size: int, directory: Path) -> list[Cost]:
    """Return the costs at `size` and at ten times that. Memory is the peak minus that of the idle process."""
    workload = build_workload(directory)
    workload(max(2, size // 100))()  # compiles the kernels
    calls = (workload(count) for count in (size, 10 * size))
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak resident size on Linux
    idle_megabytes = _read_peak_megabytes()
    return [
        Cost(measure_min_times({"": call}, seconds=0, rounds=2)[""], _read_peak_megabytes() - idle_megabytes)
        for call in calls
    ]


def _read_peak_megabytes() -> float:
    [kilobytes] = re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())
    return int(kilobytes) * 1024 / 1e6


def measure_scaling(quick: bool, directory: Path) -> Iterator[Row]:
    for name, (build_workload, size, unit) in WORKLOADS.items():
        size = max(2, size // 100) if quick else size
        small, large = run_in_new_process(measure_costs, build_workload, size, directory)
        detail = f"{large.seconds:.2f} s and {large.megabytes:.0f} MB, against {small.megabytes:.0f} MB"
        ratio = large.seconds / small.seconds
        yield Row(f"{name}, {10 * size:,} {unit}", f"{size:,} {unit}", ratio, 12, detail, "x the time", "at most")
