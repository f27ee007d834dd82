"""Throughput of two processes that share the CPUs, and of a single process, at the default thread count.

To compare with another checkout, run from the repository's root: python -m benchmarks.contention CHECKOUT
"""

import argparse
import contextlib
import os
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

from benchmarks.corpora import iter_texts, load_sentences
from benchmarks.report import Row, Section, format_table

REPOSITORY = Path(__file__).parent.parent
THREAD_VARIABLES = {"OMP_NUM_THREADS", "MKL_NUM_THREADS", "OMP_WAIT_POLICY", "GOMP_SPINCOUNT"}
WORKLOADS = {
    "sentence": "tagging one sentence",
    "list": "tagging a list",
    "generation": "generating text",
    "training": "training a tagger",
}
UNIT = "x the throughput"


def start_worker(checkout: Path, text_path: Path, **variables: str) -> subprocess.Popen:
    environment = {name: value for name, value in os.environ.items() if name not in THREAD_VARIABLES}
    environment |= {"PYTHONPATH": str(checkout.resolve()), **variables}
    command = [sys.executable, "-P", Path(__file__).with_name("contention_worker.py"), text_path]
    return subprocess.Popen(command, env=environment, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)


def measure_throughput(workers: Sequence[subprocess.Popen], workload: str, seconds: float) -> float:
    """The total calls per second of `workers`, which run `workload` concurrently."""
    for worker in workers:
        print(workload, seconds, file=worker.stdin, flush=True)
    return sum(float(worker.stdout.readline()) for worker in workers)


def compare_throughputs(
    text_path: Path, seconds: float, round_count: int, baseline: Path | None = None, workloads: Sequence[str] = ()
) -> Iterator[Row]:
    """Each figure is the median of `round_count` interleaved rounds, so that a change in load affects all alike."""
    with contextlib.ExitStack() as stack:

        def start_pair(checkout: Path, **variables: str) -> list[subprocess.Popen]:
            return [stack.enter_context(start_worker(checkout, text_path, **variables)) for _ in range(2)]

        default, serial = start_pair(REPOSITORY), start_pair(REPOSITORY, OMP_NUM_THREADS="1")
        single = stack.enter_context(
            start_worker(REPOSITORY, text_path)
        )  # a pair's backoff would persist into this run
        groups = {"pair": default, "single": [single], "serial pair": serial, "serial single": serial[:1]}
        comparisons = [
            ("two processes", "pair", "one thread each", "serial pair", 0.8),
            ("one process", "single", "one thread", "serial single", None),
        ]
        if baseline:
            previous = start_pair(baseline)
            groups |= {"baseline single": previous[:1], "baseline pair": previous}
            comparisons += [
                ("one process", "single", "the baseline", "baseline single", 1),
                ("two baseline processes", "baseline pair", "one thread each", "serial pair", None),
            ]

        for workload in workloads or WORKLOADS:
            for workers in groups.values():
                measure_throughput(workers, workload, 0)  # loads the kernels
            rounds = [
                {name: measure_throughput(workers, workload, seconds) for name, workers in groups.items()}
                for _ in range(round_count)
            ]
            rates = {name: statistics.median(each[name] for each in rounds) for name in groups}
            for label, name, peer, peer_name, target in comparisons:
                detail = f"{rates[name]:,.1f} calls a second against {rates[peer_name]:,.1f}"
                yield Row(f"{WORKLOADS[workload]}, {label}", peer, rates[name] / rates[peer_name], target, detail, UNIT)


def write_texts(directory: Path) -> Path:
    path = directory / "sentences.txt"
    path.write_text("\n".join(iter_texts(load_sentences("conll2003", count=100))), "utf-8")
    return path


def measure_contention(quick: bool, directory: Path) -> Iterator[Row]:
    return compare_throughputs(write_texts(directory), 0.05 if quick else 1.0, 1 if quick else 3)


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.contention", description=__doc__.splitlines()[0])
    parser.add_argument("baseline", type=Path, nargs="?", metavar="CHECKOUT", help="a checkout to compare with")
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=())
    parser.add_argument("--seconds", type=float, default=1.0, help="the duration of each measurement")
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    if options.baseline and not (options.baseline / "rnnhub").is_dir():
        parser.error(f"{options.baseline} contains no rnnhub package")
    with tempfile.TemporaryDirectory() as directory:
        text_path = write_texts(Path(directory))
        rows = compare_throughputs(text_path, options.seconds, options.rounds, options.baseline, options.workloads)
        print(format_table([Section("Processes that share the CPUs", "", list(rows))], with_targets=True))


if __name__ == "__main__":
    main()
