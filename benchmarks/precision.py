"""The speedup and the accuracy loss of int8, for bundled models on their validation data.

Run from the repository's root: python -m benchmarks.precision
"""

import functools
from collections.abc import Sequence
from typing import Any

import jiwer
import numpy as np
import sacrebleu
from seqeval.metrics import f1_score

import rnnhub
from benchmarks.timing import describe_machine, measure_min_times
from rnnhub.tasks import TASKS

PRECISIONS = ("float32", "int8")


def compute_accuracy(pipeline: Any, records: Sequence[Any]) -> float:
    predictions = pipeline([record.text for record in records])
    return 100 * np.mean([result["label"] == record.label for result, record in zip(predictions, records, strict=True)])


def compute_f1(pipeline: Any, records: Sequence[Any]) -> float:
    return 100 * f1_score([list(record.tags) for record in records], pipeline.tag([record.words for record in records]))


def compute_bleu(pipeline: Any, records: Sequence[Any]) -> float:
    predictions = [result["translation_text"] for result in pipeline([record.source for record in records])]
    return sacrebleu.corpus_bleu(predictions, [[record.target for record in records]]).score


def compute_wer(pipeline: Any, records: Sequence[Any]) -> float:
    predictions = [result["text"].lower() for result in pipeline([record.audio for record in records])]
    return 100 * jiwer.wer([record.transcript.lower() for record in records], predictions)


# Each model's corpus and metric, and how many inputs are timed.
MODELS = {
    "sentiment-en": ("sst2", compute_accuracy, 872),
    "ner-en": ("conll2003", compute_f1, 2000),
    "translate-de-en": ("multi30k", compute_bleu, 128),
    "translate-zh-en": ("tatoeba", compute_bleu, 256),
    "asr-an4-en": ("an4", compute_wer, 64),
}


def measure_model(name: str) -> str:
    (corpus, metric, count), model = MODELS[name], rnnhub.from_pretrained(name)
    languages = model.config.model_dump(include={"source_language", "target_language"})
    data = TASKS[model.task].load_class("DataModule")(corpus, **languages)
    records, scores, workloads = list(data.iter_records("validation")), [], {}
    inputs = [data.get_sample(record)[0] for record in records[:count]]
    for precision in PRECISIONS:
        pipeline = rnnhub.pipeline(model, precision=precision)
        scores.append(f"{metric(pipeline, records):.2f}")
        workloads[precision, "list"] = functools.partial(pipeline, inputs)
        workloads[precision, "each"] = lambda pipeline=pipeline: [*map(pipeline, inputs[: count // 8])]
    times = measure_min_times(workloads)
    speedups = [f"{times['float32', call_type] / times['int8', call_type]:.1f}" for call_type in ("list", "each")]
    return f"| `{name}` | {' | '.join([metric.__name__.removeprefix('compute_'), *scores, *speedups])} |"


def main() -> None:
    print(f"{describe_machine()}\n\n| model | metric | float32 | int8 | speedup: list | one input |\n{'| --- ' * 6}|")
    for name in MODELS:
        print(measure_model(name), flush=True)


if __name__ == "__main__":
    main()
