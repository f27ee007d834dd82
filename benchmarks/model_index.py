"""Times every bundled model through its pipeline, and writes their index, model_cards/README.md.

Run from the repository's root, on a quiet machine: python -m benchmarks.model_index
"""

from typing import Any

import numpy as np
import torch

import rnnhub
from benchmarks.timing import describe_machine, measure_min_times
from rnnhub.hub.manifest import CARD_NAME
from rnnhub.hub.resolve import ModelEntry
from rnnhub.tasks import TASKS
from rnnhub.utils.resources import get_bundled_directory

SECONDS = 0.6  # for each model
SAMPLING_RATE = 16_000
STEPS = 100  # for a model of numbers that has no window

PAGE = """\
# The bundled models

Each name leads to the model's card. `python -m benchmarks.model_index` measures the speeds and writes this page.

| model | task | language | MB | score | on | ms | for | terms |
| --- | --- | --- | ---: | ---: | --- | ---: | --- | --- |
{rows}

The time is for one input through the whole pipeline, in the quickest of many calls. A text is the example on the
model's card; audio and numbers are noise. The options are the defaults, so a language model's time includes the tokens
that it writes.

Measured on {machine}.

## Terms

The code is Apache-2.0. A model's terms follow what it learnt from.

{terms}
"""


def sample_input(model: Any) -> tuple[Any, str]:
    """Return an input for the model's pipeline, and a description of its size."""
    random = np.random.default_rng(0)
    if model.input_modality == "audio":
        return {
            "raw": random.normal(0, 0.1, SAMPLING_RATE).astype(np.float32),
            "sampling_rate": SAMPLING_RATE,
        }, "1 second"
    if model.input_modality == "numbers":
        steps = getattr(model.config, "window", STEPS)
        columns = [random.normal(scale.mean, scale.deviation, steps) for scale in model.config.columns]
        return np.stack(columns, 1), f"{steps} steps"
    text = model.about.example or model.example
    return text, f"{len(text)} characters"


def measure_latency(name: str) -> tuple[str, str]:
    """Return the milliseconds and the input size. A batch of copies would be unfair: translation deduplicates it."""
    pipeline = rnnhub.pipeline(name)
    sample, size = sample_input(pipeline.model)
    pipeline(sample)  # compiles the kernels, or reads them from the cache
    seconds = measure_min_times({name: lambda: pipeline(sample)}, SECONDS)[name]
    return f"{1e3 * seconds:.2f}", size


def format_row(entry: ModelEntry) -> str:
    score, plain_metrics = entry.about.scores[0], TASKS[entry.task].plain_metrics
    cells = (
        f"[{entry.name}]({entry.name}/{CARD_NAME})",
        entry.task,
        ", ".join(entry.languages),
        f"{entry.size / 1e6:.1f}",
        score.format_value(plain_metrics) + ("" if score.metric in plain_metrics else "%"),
        score.name,
        *measure_latency(entry.name),
        f"[{entry.about.license_label}](#{entry.name})",
    )
    return f"| {' | '.join(cells)} |"


def format_terms(entry: ModelEntry) -> str:
    return f"### {entry.name}\n\n" + "\n".join(f"- {term}" for term in entry.about.terms)


def main() -> None:
    torch.set_num_threads(1)
    entries = rnnhub.list_models()
    rows, machine = "\n".join(map(format_row, entries)), describe_machine().replace(" 1 threads", " one thread")
    page = PAGE.format(rows=rows, machine=machine, terms="\n\n".join(map(format_terms, entries)))
    (get_bundled_directory("model_cards") / CARD_NAME).write_text(page, "utf-8")
    print(rows)


if __name__ == "__main__":
    main()
