"""How long `rnnhub predict` takes from a cold process, against merely importing torch.

Run from the repository's root: python -m benchmarks.startup
"""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.timing import describe_machine

PREDICT = [str(Path(sys.executable).with_name("rnnhub")), "predict", "ner-en", "Angela Merkel visited Paris."]
IMPORT_TORCH = [sys.executable, "-c", "import torch"]
ROUNDS = 9


def time_command(command: list[str], cache: str) -> float:
    start = time.perf_counter()
    subprocess.run(command, env=os.environ | {"RNNHUB_CACHE": cache}, check=True, stdout=subprocess.DEVNULL)
    return time.perf_counter() - start


def main() -> None:
    with tempfile.TemporaryDirectory() as cache:
        first = time_command(PREDICT, cache)
        rounds = [(time_command(IMPORT_TORCH, cache), time_command(PREDICT, cache)) for _ in range(ROUNDS)]
    torch_time, our_time = map(statistics.median, zip(*rounds, strict=True))
    print(describe_machine())
    print(f"first prediction, compiling the kernels: {first:.1f} s")
    print(f"later predictions: {our_time:.2f} s; import torch: {torch_time:.2f} s; ratio {our_time / torch_time:.2f}")


if __name__ == "__main__":
    main()
