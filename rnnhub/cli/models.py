"""`rnnhub list` and `rnnhub info`."""

from typing import TYPE_CHECKING, Annotated, Any

import typer

from rnnhub.cli.common import AsJson, Model, print_json, print_table, to_printable
from rnnhub.tasks import TASKS

if TYPE_CHECKING:
    from rnnhub.hub.resolve import ModelEntry


def list_models(
    task: Annotated[str | None, typer.Option(help="List only this task's models.")] = None,
    language: Annotated[str | None, typer.Option(help="List only this language's models, such as en.")] = None,
    as_json: AsJson = False,
) -> None:
    """List the bundled models. `rnnhub info` has the terms of each in full."""
    from rnnhub.workflows import load

    entries = load.list_models(task, language)
    if as_json:
        return print_json([_get_metadata(entry) for entry in entries])
    rows = [
        (e.name, e.task, ", ".join(e.languages), f"{e.size / 1e6:.1f}", *_get_primary_score(e), e.about.license_label)
        for e in entries
    ]
    return print_table(("name", "task", "language", "MB", "score", "on", "terms"), rows)


def show_info(model: Model, as_json: AsJson = False) -> None:
    """Show a model's architecture, scores and terms of use."""
    from rnnhub.hub.manifest import Manifest
    from rnnhub.hub.resolve import read_model_entry
    from rnnhub.workflows.load import resolve_task_and_directory

    directory = resolve_task_and_directory(model)[1]
    entry, config = read_model_entry(model, directory), Manifest.read(directory).model
    if as_json:
        return print_json(_get_metadata(entry) | {"model": config})
    fields = {
        "task": entry.task,
        "language": ", ".join(entry.languages),
        "size": f"{entry.size / 1e6:.1f} MB",
        "network": _describe_network(config),
        "n-grams": "ngram" in config and f"order {config['ngram']}, {config.get('smoothing')}",
        "labels": ", ".join(map(str, config.get("labels", ()))),
        "columns": ", ".join(column["name"] for column in config.get("columns", ())),
        "forecast": "horizon" in config and f"{config['horizon']} steps, from the last {config['window']}",
        "base": entry.about.base_model,
        **{score.name: score.format_value(TASKS[entry.task].plain_metrics) for score in entry.about.scores},
        "limits": entry.about.limits,
        "licence": entry.about.license_label,
        "terms": " ".join(entry.about.terms),
        "folder": directory,
    }
    print(to_printable(f"{model}: {entry.about.summary}".removesuffix(": ")), end="\n\n")
    return print("\n".join(to_printable(f"{name}: {value}") for name, value in fields.items() if value))


def _describe_network(config: dict[str, Any]) -> str:
    if config.get("kind") in ("linear", "mlp") or "cell" not in config:
        return config.get("kind", "")
    return f"{config['cell']}, {config.get('num_layers')} x {config.get('hidden_size')}"


def _get_primary_score(entry: "ModelEntry") -> tuple[str, str]:
    plain_metrics = TASKS[entry.task].plain_metrics
    return next(((score.format_value(plain_metrics), score.name) for score in entry.about.scores), ("", ""))


def _get_metadata(entry: "ModelEntry") -> dict[str, Any]:
    return {"name": entry.name, "task": entry.task, "size": entry.size, **entry.about.model_dump(mode="json")}
