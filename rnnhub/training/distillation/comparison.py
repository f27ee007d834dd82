"""Comparison of a student with its teacher: their scores, agreement and throughput."""

import itertools
import time
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING

from rnnhub.data.labels import LabelIndex
from rnnhub.data.readers.annotation import AnnotationProbe
from rnnhub.hub.comparison import TeacherComparison, TeacherEvaluation
from rnnhub.hub.manifest import round_score
from rnnhub.training.datamodule import TaskDataModule
from rnnhub.training.distillation.data import (
    MAX_PSEUDO_LABELED_ROWS,
    PSEUDO_LABEL_SUFFIX,
    DistillationDataModule,
    get_source_name,
)
from rnnhub.training.distillation.text_store import shuffle_texts, take_characters

if TYPE_CHECKING:
    from rnnhub.training.distillation.module import DistillationModule


MAX_COMPARED_CHARACTERS = 400_000  # of each source in `distill.compare`
TIMED_CHARACTERS, TIMED_SECONDS = 20_000, 1.0


def compare_with_teacher(
    student: "DistillationModule", data: DistillationDataModule, splits: Sequence[str]
) -> TeacherComparison:
    """Measure both models' scores, agreement and throughput. `student` holds the weights as they will be saved."""
    held_out_splits = [split for split in splits if split != "train" and split in data.splits]
    evaluations = []
    for split in held_out_splits:
        name = data.get_split_name(split).removesuffix(PSEUDO_LABEL_SUFFIX)
        gold = data.gold if data.has_gold(split) else None
        evaluations.append(_evaluate_texts(student, data, name, split, data.evaluation_texts[split], gold))
    evaluations += _evaluate_extra_sources(student, data, splits)
    all_texts = data.evaluation_texts[held_out_splits[-1]] if held_out_splits else data.transfer_text
    texts, teacher = take_characters(shuffle_texts(all_texts, 0), TIMED_CHARACTERS), data.teacher
    return TeacherComparison(
        name=teacher.name,
        license=teacher.license,
        size=teacher.size,
        metric=next(iter(student.get_primary_metrics())),
        trials=tuple(evaluations),
        texts_per_second=_measure_throughput(teacher.predict_texts, texts),
        students_texts_per_second=_measure_throughput(student.pipeline_class(student.model), texts),
    )


def _evaluate_extra_sources(
    student: "DistillationModule", data: DistillationDataModule, splits: Sequence[str]
) -> Iterator[TeacherEvaluation]:
    """Evaluate each of `distill.compare` on the first of `splits` that it has, or whole if it has no splits."""
    label_count = len(labels := getattr(student.config, "labels", ()))
    for name in data.distill.compare:
        sources = data.extra_sources[name]
        held_out_splits = [split for split in splits if split in sources and split != "train"]
        for split in sources if len(sources) == 1 else held_out_splits[:1]:
            probe, gold = AnnotationProbe(sources[split], {}), None
            if gold_source := data.select_gold_rows(probe):
                gold, index = data.task_data_class({split: gold_source}, validation_fraction=0), LabelIndex(labels)
                if any(index[label] >= label_count for label in student.list_gold_labels(gold, split)):
                    gold = None
            sample = itertools.islice(shuffle_texts(probe.iter_texts(), 0), MAX_PSEUDO_LABELED_ROWS)
            texts = take_characters(sample, MAX_COMPARED_CHARACTERS)
            yield _evaluate_texts(student, data, get_source_name(name), split, texts, gold)


def _evaluate_texts(
    student: "DistillationModule",
    data: DistillationDataModule,
    name: str,
    split: str,
    texts: list[str],
    gold: TaskDataModule | None,
) -> TeacherEvaluation:
    metric = next(iter(student.get_primary_metrics()))
    scores = {"agreement": student.score(data.create_pseudo_labeled_data(name, texts), "test")[metric]}
    if gold is not None:
        stripped_texts = {*map(str.strip, texts)}
        records = [record for record in gold.iter_records(split) if gold.get_text(record).strip() in stripped_texts]
        gold_texts = [*map(gold.get_text, records)]
        unstripped_texts = sorted({*gold_texts} - {*texts})  # leading whitespace shifts their spans
        outputs = data.teacher_cache.iter_outputs([texts, unstripped_texts], name)
        output_by_text = dict(zip(texts + unstripped_texts, outputs, strict=True))
        annotations = {
            "teacher": [data.student.annotate_output(output_by_text[text]) for text in gold_texts],
            "student": [*map(student.annotate_prediction, student.pipeline_class(student.model)(gold_texts))],
        }
        for role, predicted in annotations.items():
            pairs = [student.get_label_sets(*pair) for pair in zip(predicted, records, strict=True)]
            scores[role] = 2 * sum(len(a & b) for a, b in pairs) / max(1, sum(len(a) + len(b) for a, b in pairs))
    rounded_scores = {key: round_score(value) for key, value in scores.items()}
    return TeacherEvaluation(dataset=name, split=split, rows=len(texts), **rounded_scores)


def _measure_throughput(predict: Callable[[Sequence[str]], object], texts: Sequence[str]) -> float:
    """Return the number of texts per second."""
    predict(texts[:2])  # loads the weights and kernels
    start, text_count, seconds = time.perf_counter(), 0, 0.0
    while seconds <= TIMED_SECONDS:
        predict(texts)
        text_count, seconds = text_count + len(texts), time.perf_counter() - start
    return round(text_count / seconds, 1)
