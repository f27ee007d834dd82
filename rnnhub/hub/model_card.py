"""The model card: README.md, with the metadata that the Hugging Face Hub reads."""

import re
from dataclasses import dataclass
from typing import Any

from rnnhub import __version__
from rnnhub.hub.card_metadata import build_metadata, dump_yaml
from rnnhub.hub.comparison import TeacherComparison
from rnnhub.hub.manifest import Score


@dataclass(frozen=True)
class TrainingSummary:
    """The facts about a training run that its model card reports."""

    data: tuple[str, ...]  # a paragraph for each corpus
    recipe: dict[str, Any]
    hardware: str
    precision: str | None  # such as bfloat16; None for float32
    seconds: float
    chosen_on_validation: bool


def render_model_card(model: Any, name: str, training_summary: TrainingSummary | None, size: int) -> str:
    """Render a model's README.md.

    Args:
        model: A `PreTrainedModel`.
        name: The card's title, and the model's name in its example.
        training_summary: The run that produced the weights, or None to omit the section on training.
        size: The total size of the directory's other files, in bytes.
    """
    about = model.about
    example = f"import rnnhub\n\nmodel = rnnhub.pipeline({name!r})\nmodel({about.example or model.example!r})\n"
    base_model = f" Fine-tuned from {about.base_model}." if about.base_model else ""
    architecture = f"{model.describe_architecture()}, stored as {model.config.storage}.{base_model}"
    data_descriptions = training_summary.data if training_summary else ()
    default_limits = f"Expect lower scores on {model.input_modality} unlike the training data."
    sections = {
        "Use": _format_code_block(example, "python"),
        "Model": f"{_escape_markdown(architecture)}\n\n{_escape_markdown(model.describe_outputs())}",
        "Scores": about.scores and _render_scores(about.scores, model.plain_metrics, training_summary),
        "Against its teacher": about.teacher and _render_teacher_comparison(about.teacher, size),
        "Limits": _escape_markdown(about.limits or default_limits),
        "Data and terms": "\n\n".join(map(_escape_markdown, [*data_descriptions, *about.terms])),
        "Training": training_summary and _render_training(training_summary),
    }
    body = "".join(f"\n## {title}\n\n{text.strip()}\n" for title, text in sections.items() if text)
    summary = f"\n{_escape_markdown(about.summary)}\n" if about.summary else ""
    metadata = dump_yaml(build_metadata(about, name, model.hub_task))
    return f"---\n{metadata}---\n\n# {_escape_markdown(name)}\n{summary}{body}"


def _render_scores(scores: tuple[Score, ...], plain_metrics: tuple[str, ...], summary: TrainingSummary | None) -> str:
    prefix = "Measured" if all(score.metric in plain_metrics for score in scores) else "In percent, measured"
    selection = " Validation data chose the checkpoint." if summary and summary.chosen_on_validation else ""
    rows = [
        (score.dataset, score.split, f"{score.rows:,}", score.metric, score.format_value(plain_metrics))
        for score in scores
    ]
    table = _format_table([("data", "split", "rows", "metric", "score"), *rows])
    return f"{prefix} on the weights in this directory.{selection}\n\n{table}"


def _render_training(summary: TrainingSummary) -> str:
    duration = f"{summary.seconds:.0f} seconds" if summary.seconds < 120 else f"{summary.seconds / 60:.0f} minutes"
    precision = f", in {summary.precision}" if summary.precision else ""
    return (
        f"{duration} on {_escape_markdown(summary.hardware)}{precision}, with rnnhub {__version__} and this recipe:"
        f"\n\n{_format_code_block(dump_yaml(summary.recipe), 'yaml')}"
    )


def _render_teacher_comparison(teacher: TeacherComparison, size: int) -> str:
    return (
        f"The teacher is {_escape_markdown(teacher.name)} (licence: {_escape_markdown(teacher.license)}). "
        "Agreement is the student's score when the teacher's answers are taken as true. "
        f"Both were timed on the same texts, in float32 on a CPU.\n\n{_format_table(teacher.build_table(size))}"
    )


def _format_table(rows: list[tuple[str, ...]]) -> str:
    """Format a header and its rows as a Markdown table."""
    header, *body = (f"| {' | '.join(map(_escape_markdown, row))} |\n" for row in rows)
    return f"{header}|{' --- |' * len(rows[0])}\n{''.join(body)}"


def _escape_markdown(text: str) -> str:
    """Escape user-supplied labels and file names, so that they cannot become links, images, HTML or table cells."""
    return re.sub(r"[\\`*\[\]<>|#~$]|&(?=\w+;)|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", " ".join(text.split()))


def _format_code_block(code: str, language: str) -> str:
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", code))])
    return f"{fence}{language}\n{code}{fence}"
