"""The distilled models' pipelines against their teachers': raw sentences in, and Python objects out.

Run from the repository's root: python -m benchmarks.distillation
"""

import random

import torch
import transformers

import rnnhub
from benchmarks.timing import describe_machine, measure_min_times

# The teacher runs on a sample, as the whole split would take minutes.
SAMPLE_SIZE, BATCH_SIZE = 256, 32
TEACHERS = {
    "sentiment-en": ("sst2", rnnhub.ClassificationDataModule, {"task": "text-classification"}),
    "ner-en": (
        "conll2003",
        rnnhub.TaggingDataModule,
        {"task": "token-classification", "aggregation_strategy": "first"},
    ),
}


def measure_model(name: str) -> tuple[float, float, float, float]:
    """Return the teacher's and the student's sentences per second, then their latencies in milliseconds."""
    corpus, data_class, options = TEACHERS[name]
    data, student = data_class(corpus), rnnhub.pipeline(name)
    texts = [data.get_text(record) for record in data.iter_records("validation")]
    random.Random(0).shuffle(texts)
    # Each batch is contiguous in the length-sorted split, so the sample has no more padding than the split.
    ordered = sorted(texts, key=len)
    step = len(texts) * BATCH_SIZE // SAMPLE_SIZE
    starts = range((step - BATCH_SIZE) // 2, len(texts) - BATCH_SIZE, step)
    sample = [text for start in starts for text in ordered[start : start + BATCH_SIZE]]
    teacher = transformers.pipeline(model=student.model.about.teacher.name, dtype=torch.float32, **options)
    typical = ordered[len(texts) // 2]
    times = measure_min_times(
        {
            "teacher": lambda: teacher(sample, batch_size=BATCH_SIZE),
            "student": lambda: student(texts),
            "teacher, one": lambda: teacher(typical),
            "student, one": lambda: student(typical),
        },
        seconds=1.5,
    )
    rates = len(sample) / times["teacher"], len(texts) / times["student"]
    return *rates, 1e3 * times["teacher, one"], 1e3 * times["student, one"]


def main() -> None:
    print(describe_machine(), f"transformers {transformers.__version__}\n")
    print(
        "| model | teacher, a second | student | ratio | teacher, ms for one | student | ratio |\n" + "| --- " * 7 + "|"
    )
    for name in TEACHERS:
        teacher_rate, student_rate, teacher_ms, student_ms = measure_model(name)
        row = f"{teacher_rate:,.0f} | {student_rate:,.0f} | {student_rate / teacher_rate:.0f}"
        row += f" | {teacher_ms:.1f} | {student_ms:.2f} | {teacher_ms / student_ms:.0f}"
        print(f"| `{name}` | {row} |", flush=True)


if __name__ == "__main__":
    main()
