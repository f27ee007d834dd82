"""Checks and benchmarks a GPU in at most ten minutes, with the most valuable stage first and a timeout on each.

Run from the repository's root: python -m benchmarks.gpu [STAGE ...]
"""

import argparse
import contextlib
import os
import signal
import subprocess
import sys

import torch

PYTEST = f"pytest -q --tb=short -n {min(12, os.cpu_count() or 1)}"
# Each stage's arguments for `python -m`, and its timeout in seconds.
STAGES = {
    "kernels": (f"{PYTEST} tests/kernels/test_cuda.py tests/gpu/test_cudnn.py", 120),
    "training": (f"{PYTEST} tests/gpu/test_training.py", 180),
    "pipelines": (f"{PYTEST} tests/gpu/test_pipelines.py", 80),
    "layers": ("benchmarks.gpu_layers", 140),
    "steps": ("benchmarks.gpu_training", 80),
}


def run_stage(arguments: str, timeout: float) -> str:
    """Returns "passed", "failed" or "timed out". No process of the stage outlives it, so none disturbs a benchmark."""
    environment = os.environ | {"OMP_NUM_THREADS": "1"}
    process = subprocess.Popen([sys.executable, "-um", *arguments.split()], env=environment, start_new_session=True)
    try:
        return "failed" if process.wait(timeout) else "passed"
    except subprocess.TimeoutExpired:
        return "timed out"
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("stages", nargs="*", metavar="STAGE", help=f"any of {', '.join(STAGES)}; all by default")
    names = parser.parse_args().stages or list(STAGES)
    if unknown_names := set(names) - STAGES.keys():
        parser.error(f"unknown stage {min(unknown_names)}")
    if not torch.cuda.is_available():
        sys.exit("PyTorch finds no CUDA GPU, so nothing was run.")
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}", flush=True)
    results = {name: run_stage(*STAGES[name]) for name in names}  # a failure stops nothing: GPU time is scarce
    print(*(f"{name}: {result}" for name, result in results.items()), sep="\n")
    sys.exit(set(results.values()) != {"passed"})


if __name__ == "__main__":
    main()
