"""Evaluation of a saved model."""

from collections.abc import Mapping
from typing import Any

from rnnhub.data.splits import SPLIT_NAMES
from rnnhub.hub.resolve import ModelName
from rnnhub.workflows.evaluation_data import create_evaluation_datamodule, extract_data_settings
from rnnhub.workflows.load import resolve_task_and_directory
from rnnhub.workflows.plan import check_keys
from rnnhub.workflows.recipes import apply_overrides


def evaluate(
    model: ModelName, data: Any, settings: Mapping[str, Any] | None = None, *, split: str | None = None
) -> dict[str, Any]:
    """Compute a model's metrics on one split of the data.

    Args:
        model: a bundled model's name, a model directory or a Hub id.
        data: a file, a directory, a corpus name, a Hub id, a `datasets` object or a pandas data frame.
        settings: data settings, such as `{"data.label_column": "topic"}`, and for a model that generates text,
            decoding options, such as `{"decoding.num_beams": 8}`.
        split: if None, the test split, or else the validation split, or else all of the data.

    Returns:
        The task's metrics, with rates from 0 to 1 and BLEU and chrF from 0 to 100. A task with labels adds "labels"
        and a "confusion" matrix; a numeric task adds each column's errors under "columns".
    """
    task, directory = resolve_task_and_directory(model)
    decoding = {key: value for key, value in (settings or {}).items() if key.startswith("decoding.")}
    data_overrides = {key: value for key, value in (settings or {}).items() if key not in decoding}
    check_keys(task, apply_overrides({}, data_overrides))
    source = create_evaluation_datamodule(task, data, extract_data_settings(data_overrides, "evaluate"))
    module = task.load_class("Module")().set_model(task.load_class("Model").from_pretrained(directory))
    if decoding:
        module.set_decoding_options({key.removeprefix("decoding."): value for key, value in decoding.items()})
    split = SPLIT_NAMES.get(split.lower(), split) if split else source.splits[-1]
    report = module.score(source, split)
    module.check_report(report, source.get_split_name(split), str(model))
    return report
