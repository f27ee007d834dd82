"""Whole commands, from a cold process: predicting for a large file, and fine-tuning."""

import collections
import functools
import re
from collections.abc import Iterator
from pathlib import Path

import rnnhub
from benchmarks.corpora import iter_texts, load_sentences, write_conll
from benchmarks.processes import create_kernel_only_cache, run_rnnhub
from benchmarks.report import Row
from benchmarks.timing import measure_min_times
from rnnhub.hub.manifest import Manifest

MODEL = "ner-en"
NEW_LABELS_CORPUS = "snips"  # shares no label and no training text with the model


def measure_predict(quick: bool, directory: Path) -> Iterator[Row]:
    lines = list(iter_texts(load_sentences("conll2003", count=1_000 if quick else 1_000_000)))
    tag, sample = rnnhub.pipeline(MODEL), lines[: len(lines) // 50]
    tag(sample[:100])  # compiles the kernels, for the command too
    interfaces = {"list": functools.partial(tag, sample), "iterator": lambda: collections.deque(tag(iter(sample)), 0)}
    pipeline_rate = len(sample) / min(measure_min_times(interfaces, rounds=2).values())

    costs, source, output = [], directory / "lines.txt", directory / "entities.txt"
    for count in (len(lines) // 10, len(lines)):
        source.write_text("\n".join(lines[:count]) + "\n", "utf-8")
        costs.append(run_rnnhub("predict", MODEL, "--input", source, output=output))
        output_lines = output.read_text("utf-8").splitlines()
        assert len(output_lines) == count
        # The last digit of a score may depend on the batch.
        expected = (tag.format_columns(entities)["entities"] for entities in tag(lines[count - 100 : count]))
        assert re.sub(r"[\d.]+]", "", "\n".join(output_lines[-100:])) == re.sub(r"[\d.]+]", "", "\n".join(expected))
    tenth, whole = costs
    work, rate = f"{len(lines):,} lines", len(lines) / whole.seconds
    detail = f"{rate:,.0f} lines a second against {pipeline_rate:,.0f}"
    yield Row(work, "the pipeline itself", rate / pipeline_rate, 0.8, detail, "x the throughput")
    detail, growth = f"{whole.megabytes:.0f} MB against {tenth.megabytes:.0f}", whole.megabytes / tenth.megabytes
    yield Row(work, "a tenth of the lines", growth, 1.1, detail, "x the memory", "at most")


def measure_finetune(quick: bool, directory: Path) -> Iterator[Row]:
    count = 32 if quick else 8_000
    write_conll(directory / "data" / "train.conll", load_sentences(NEW_LABELS_CORPUS, count=count))
    write_conll(
        directory / "data" / "validation.conll", load_sentences(NEW_LABELS_CORPUS, "validation", 16 if quick else None)
    )

    def run_finetune(name: str, *settings: str) -> tuple[float, float, int]:
        """Return the duration in seconds, the validation F1 in points and the epoch count."""
        out, variables = directory / name, create_kernel_only_cache(directory / f"{name}-cache")
        arguments = ("finetune", MODEL, directory / "data", *settings, "--out", out)
        cost = run_rnnhub(*arguments, output=directory / "printed.txt", **variables)
        [f1] = (s.value for s in Manifest.read(out).about.scores if (s.split, s.metric) == ("validation", "f1"))
        [epochs] = re.findall(r"^ +max_epochs: (\d+)$", (out / "README.md").read_text("utf-8"), re.MULTILINE)
        return cost.seconds, 100 * f1, int(epochs)

    run_finetune("compiling-the-kernels", "trainer.max_epochs=1", "trainer.limit_train_batches=1")
    seconds, f1, epochs = run_finetune("default", *["trainer.max_epochs=1"] * quick)
    work = f"{count:,} sentences with new labels"
    yield Row(work, "", seconds, 60, f"{epochs} epochs", " s", "at most")
    long_seconds, long_f1, _ = run_finetune("long", f"trainer.max_epochs={5 * epochs}", "optim.patience=null")
    peer, detail = f"{5 * epochs} epochs, in {long_seconds:.0f} s", f"{f1:.1f} against {long_f1:.1f}"
    yield Row("its validation F1", peer, long_f1 - f1, 1, detail, " point lower", "at most")
