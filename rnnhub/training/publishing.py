"""Saving a trained module as a model directory, with a card that describes its training and its scores."""

import itertools
import platform
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal

import pydantic
import torch
from pydantic import Field

from rnnhub.hub.card_metadata import get_language_id
from rnnhub.hub.licenses import combine_licenses
from rnnhub.hub.manifest import ModelCardData, Score, round_score
from rnnhub.hub.model_card import TrainingSummary
from rnnhub.training.datamodule import TaskDataModule
from rnnhub.utils.settings import Settings

_RECIPE_TRAINER_FIELDS = ("max_epochs", "max_steps", "accumulate_grad_batches", "precision")
_PRECISIONS = {"bf16": "bfloat16", "16": "float16", "64": "float64"}  # by the prefix of Lightning's name


class CardSettings(Settings):
    """A recipe's `card` section: the model card's fields that a run cannot infer."""

    summary: str = Field("", description="The model card's description of the model.")
    language: str | tuple[str, ...] | None = Field(
        None, description="An ISO 639 code or a list of them; by default a translator's two, or a built-in corpus's."
    )
    example: str = Field("", description="The input in the model card's usage example.")
    limits: str = Field("", description="The model card's description of the model's limitations.")
    license: str | None = Field(
        None,
        description="The model's license; by default derived from the base model and the data, where your own data "
        "and model.embeddings count as unknown.",
    )
    splits: tuple[Literal["train", "validation", "test"], ...] = Field(
        ("test", "validation"), description="The splits to evaluate for the card; use [validation] while tuning."
    )

    @pydantic.field_validator("language")
    @classmethod
    def _validate_language(cls, language: str | tuple[str, ...] | None) -> str | tuple[str, ...] | None:
        if language and not all(map(get_language_id, [language] if isinstance(language, str) else language)):
            raise ValueError("expected an ISO 639 code such as en or pt-BR, or a list such as [de, en]")
        return language


def save_trained_model(
    module: Any,
    data: TaskDataModule | None,
    directory: Path,
    card: CardSettings | None = None,
    recipe: dict[str, Any] | None = None,
    chosen_on_validation: bool = False,
) -> None:
    """Evaluate the weights as they will be loaded, after any quantization, and save them.

    Args:
        data: the training data; if None, the card has no scores and no recipe.
        recipe: additions to the recipe on the card.
        chosen_on_validation: whether the validation scores selected the checkpoint.
    """
    module.check_finite()
    card = card or CardSettings(splits=("validation",))
    model, summary = module.model.copy_with_storage_dtype(), None
    if data is not None:
        evaluator = module.copy_with_model(model)
        card_fields = {
            "scores": _compute_scores(evaluator, data, card.splits),
            "language": model.get_languages() or model.about.language,
        }
        # Resuming restores the checkpoint's license, which an earlier rnnhub derived without the user's data.
        card_fields["license"] = combine_licenses([model.about.license, *_list_data_licenses(data)])
        card_fields |= evaluator.get_card_metadata(data, card.splits)
        model.about = model.about.replace(**card_fields | card.model_dump(exclude={"splits"}, exclude_none=True))
        summary = TrainingSummary(
            tuple(member.describe_data() for member in data.members),
            _build_card_recipe(module, data) | (recipe or {}),
            _describe_hardware(module),
            _get_precision(module),
            module.seconds,
            chosen_on_validation,
        )
    model.save_pretrained(directory, run=summary)


def _compute_scores(evaluator: Any, data: TaskDataModule, splits: Sequence[str]) -> list[Score]:
    scores = []
    for split, member in itertools.product(splits, data.members):
        if split in member.splits:
            report, name = evaluator.score(member, split), member.get_split_name(split)
            scores += [
                Score(dataset=name, split=split, metric=metric, value=round_score(report[metric]), rows=report["rows"])
                for metric in evaluator.get_primary_metrics()
                if metric in report
            ]
    return scores


def reset_card_data(base: ModelCardData, data: TaskDataModule | None) -> ModelCardData:
    """Drop the scores and description of a model that will train on `data`, or on unknown data, but keep its terms."""
    corpora = data.corpora if data else []
    terms = [f"{corpus.title} ({corpus.credit}): {corpus.terms}" for corpus in corpora]
    licenses = _list_data_licenses(data) if data else ["unknown"]
    if "license" in base.model_fields_set:  # it is unset only in an untrained model
        licenses.append(base.license)
    return ModelCardData(
        language=data.corpus.language if data and data.corpus else None,
        license=combine_licenses(licenses),
        terms=tuple(dict.fromkeys([*terms, *base.terms])),
        base_model=base.base_model,
    )


def _list_data_licenses(data: TaskDataModule) -> list[str]:
    """List the data's licenses. Data that is not a built-in corpus has unknown terms."""
    return [corpus.license for corpus in data.corpora] + ["unknown" for member in data.members if not member.corpus]


def get_recipe_sections(module: Any, data: TaskDataModule) -> dict[str, dict[str, Any]]:
    """Return a recipe's `model`, `data` and `optim` sections, with every default filled in."""
    return {
        "model": module.config.model_dump(mode="json", exclude=module.config.inferred_fields),
        "data": data.settings.model_dump(mode="json"),
        "optim": module.optim.model_dump(mode="json"),
    }


def _build_card_recipe(module: Any, data: TaskDataModule) -> dict[str, Any]:
    """Reconstruct the recipe from the module. It has the data's name, but no local path."""
    settings = get_recipe_sections(module, data)
    is_named = isinstance(data.source, str) and re.fullmatch(r"[\w-]+", data.source)
    unused_fields = set() if module.requires_optimizer else data.settings.batching_fields
    data_settings = {
        key: value for key, value in settings["data"].items() if value is not None and key not in unused_fields
    }
    recipe = {
        "task": module.model.task,
        "seed": module.seed,
        **({"base": base} if (base := module.model.about.base_model) else {}),
        "model": settings["model"],
        "data": {"source": data.source if is_named else data.get_split_name("train"), **data_settings},
    }
    if not module.requires_optimizer:
        return recipe
    if "patience" not in module.optim.model_fields_set:  # an explicit value applies even with few validation rows
        del settings["optim"]["patience"]
    trainer = {name: getattr(module._trainer, name) for name in _RECIPE_TRAINER_FIELDS} if module._trainer else {}
    return recipe | {"optim": settings["optim"], "trainer": trainer}


def _get_precision(module: Any) -> str | None:
    trainer = module._trainer if module.requires_optimizer else None
    return _PRECISIONS.get(trainer.precision.partition("-")[0]) if trainer else None


def _describe_hardware(module: Any) -> str:
    trainer = module._trainer if module.requires_optimizer else None
    ranks = f"{trainer.world_size} x " if trainer and trainer.world_size > 1 else ""
    if trainer and trainer.strategy.root_device.type == "cuda":
        return ranks + torch.cuda.get_device_name(trainer.strategy.root_device)
    thread_count, capability = torch.get_num_threads(), torch.backends.cpu.get_cpu_capability()
    return f"{ranks}{thread_count} CPU thread{'s' * (thread_count > 1)} ({platform.machine()}, {capability})"
