"""`rnnhub evaluate`."""

from typing import Annotated, Any

import typer

from rnnhub.cli.common import AsJson, Data, Model, Overrides, parse_settings, print_json, print_table

MAX_MATRIX_LABELS = 12  # labels; with more, only the most frequent confusions are printed


def evaluate(
    model: Model,
    data: Data,
    settings: Overrides = None,
    split: Annotated[
        str | None, typer.Option(help="The split; by default test, else validation, else all data.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Score a model on data."""
    from rnnhub.hub.resolve import ResolvedModel
    from rnnhub.workflows import evaluate as workflow
    from rnnhub.workflows.load import resolve_task_and_directory

    task, directory = resolve_task_and_directory(model)
    report = workflow.evaluate(ResolvedModel(model, directory), data, parse_settings(settings), split=split)
    if as_json:
        print_json(report)
    else:
        _print_report(task.plain_metrics, **report)


def _print_report(
    plain_metrics: tuple[str, ...],
    loss: float,
    rows: int,
    columns: Any = None,
    labels: Any = None,
    confusion: Any = None,
    **scores: float,
) -> None:
    from rnnhub.hub.manifest import format_score

    formatted = (f"{name} {format_score(name, value, plain_metrics)}" for name, value in scores.items())
    print(*formatted, f"loss {loss:.4f}", f"rows {rows:,}", sep="   ")
    if columns:
        print("\nIn each column's own unit:")
        errors = [(name, f"{s['rmse']:.4g}", f"{s['mae']:.4g}", s["support"]) for name, s in columns.items()]
        print_table(("column", "rmse", "mae", "support"), errors)
    if labels is not None:
        rates = ("precision", "recall", "f1")
        cells = [
            (name, *(format_score(rate, s[rate], ()) for rate in rates), s["support"]) for name, s in labels.items()
        ]
        print()
        print_table(("label", *rates, "support"), cells)
        print()
        _print_confusion(**confusion)


def _print_confusion(labels: list[str], counts: list[list[Any]]) -> None:
    if len(labels) <= MAX_MATRIX_LABELS:
        return print_table(("true \\ predicted", *labels), [(n, *row) for n, row in zip(labels, counts, strict=True)])
    errors = [(labels[i], labels[j], n) for i, row in enumerate(counts) for j, n in enumerate(row) if n and i != j]
    print("The commonest confusions; --json has the whole matrix.")
    return print_table(("true", "predicted", "count"), sorted(errors, key=lambda error: -error[2])[:20])
