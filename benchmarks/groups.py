"""The groups of rows that `python -m benchmarks` measures. Each gets a process, so none inherits threads or memory."""

import pkgutil
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from benchmarks.report import Section


class Group(NamedTuple):
    title: str
    function: str  # takes `quick` and a temporary directory, and yields rows
    variables: Mapping[str, str] = {}


AVX2_ONLY = {
    "NUMBA_CPU_NAME": "haswell",
    "NUMBA_CPU_FEATURES": "+sse2,+sse3,+ssse3,+sse4.1,+sse4.2,+avx,+avx2,+fma",
    "ATEN_CPU_CAPABILITY": "avx2",
    "ONEDNN_MAX_CPU_ISA": "AVX2",
    "MKL_ENABLE_INSTRUCTIONS": "AVX2",
}

# In order of duration.
GROUPS = {
    "inference": Group("A bidirectional LSTM, inference", "inference:measure_inference"),
    "layers": Group("A layer, forward and backward", "layers:measure_layers"),
    "avx2": Group("A layer, forward and backward, restricted to AVX2", "layers:measure_avx2", AVX2_ONLY),
    "contention": Group("Processes that share the CPUs", "contention:measure_contention"),
    "flair": Group("A BiLSTM-CRF tagger", "tagger:measure_tagger"),
    "scaling": Group("Ten times the input", "scaling:measure_scaling"),
    "predict": Group("`rnnhub predict ner-en`", "commands:measure_predict"),
    "finetune": Group("`rnnhub finetune ner-en`", "commands:measure_finetune"),
}


def run_group(name: str, quick: bool) -> Section:
    import torch

    from benchmarks.timing import describe_machine

    torch.manual_seed(0)
    measure = pkgutil.resolve_name(f"benchmarks.{GROUPS[name].function}")
    with tempfile.TemporaryDirectory() as directory:
        return Section(GROUPS[name].title, describe_machine(), list(measure(quick, Path(directory))))
