"""Recipes: YAML descriptions of training runs, with `key=value` overrides."""

import contextlib
import copy
import os
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, Literal

import yaml
from pydantic import Field, NonNegativeFloat, NonNegativeInt

from rnnhub.data.formats.files import open_bytes
from rnnhub.utils.errors import RnnhubError, make_unknown_name_error
from rnnhub.utils.paths import expand_user_path
from rnnhub.utils.resources import get_bundled_directory
from rnnhub.utils.settings import Settings

Section = dict[str, Any]
SECTIONS = ("model", "data", "distill", "optim", "trainer", "card")


class Recipe(Settings):
    """A recipe's top level. The sections are validated separately, since their keys depend on the task."""

    task: str | None = Field(None, description="Name of the task; if null, inferred from `base` or `teacher`.")
    base: str | None = Field(None, description="Pretrained model to fine-tune.")
    teacher: str | None = Field(
        None, description="Model to distill, in place of `base`; enables the `distill` section."
    )
    seed: int = Field(0, ge=0, lt=2**32, description="Seed of the weights and dropout, and the default of `data.seed`.")
    logger: Literal["csv", "wandb", "none"] = Field(
        "csv", description="Metrics logger; `wandb` also writes the CSV files."
    )
    log_samples: NonNegativeInt = Field(
        0, description="Number of validation rows, with their text, that `logger=wandb` uploads."
    )
    checkpoint_seconds: NonNegativeFloat = Field(60, description="Interval between checkpoints, in seconds.")
    model: Section = Field(default_factory=dict, description="Settings of the model.")
    data: Section = Field(default_factory=dict, description="Sources of the data, and how to read and batch them.")
    distill: Section = Field(default_factory=dict, description="Settings of distillation; requires `teacher`.")
    optim: Section = Field(default_factory=dict, description="Settings of the optimizer and its schedule.")
    trainer: Section = Field(default_factory=dict, description="Arguments of Lightning's Trainer.")
    card: Section = Field(default_factory=dict, description="Metadata for the model card.")


class _Loader(yaml.SafeLoader):
    """A safe loader with YAML 1.2-style scalars: 1e-3 is a float, and "no" (Norwegian's code) is a string."""

    yaml_implicit_resolvers = {}  # noqa: RUF012

    def get_single_data(self) -> Any:
        try:
            return super().get_single_data()
        except (
            ValueError,
            LookupError,
            AttributeError,
            RecursionError,
        ):  # PyYAML raises these for input such as "!!int a"
            raise yaml.MarkedYAMLError(problem="a value does not fit its tag, or is too long or too deep") from None

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        """Reject duplicate keys. PyYAML keeps the last, which would silently drop a whole section."""
        mapping, seen = super().construct_mapping(node, deep), set()
        for key, _ in node.value:
            if key.value in seen:
                raise yaml.MarkedYAMLError(problem=f"{key.value!r} is given twice", problem_mark=key.start_mark)
            seen.add(key.value)
        return mapping


for _tag, _pattern in {
    "bool": "true|True|TRUE|false|False|FALSE",
    "null": "null|Null|NULL|None|~|",
    "int": "[-+]?(0|[1-9][0-9_]*)",
    "float": r"[-+]?([0-9]+\.[0-9]*|\.[0-9]+|[0-9]+(?=[eE]))([eE][-+]?[0-9]+)?",
}.items():
    _Loader.add_implicit_resolver(f"tag:yaml.org,2002:{_tag}", re.compile(f"^({_pattern})$"), None)


def list_bundled_recipes() -> dict[str, Path]:
    paths = sorted(get_bundled_directory("recipes").glob("*/*.yaml"))
    return {path.stem: path for path in paths if path.parent.name != "clusters"}


def read_recipe(recipe: str | os.PathLike[str] | Mapping[str, Any]) -> dict[str, Any]:
    """Return the values of a bundled recipe, a YAML file or a mapping. A bundled name takes precedence over a path."""
    if isinstance(recipe, Mapping):
        return dict(recipe)
    names = list_bundled_recipes()
    path = (names.get(recipe) if isinstance(recipe, str) else None) or expand_user_path(recipe)
    if not path.is_file() and re.fullmatch(r"[\w-]*", str(recipe)):
        raise make_unknown_name_error("recipe", recipe, names, "A recipe can also be a YAML file.")
    try:
        with open_bytes(path) as stream:  # PyYAML detects the encoding from a byte order mark
            values = yaml.load(stream, _Loader)
    except yaml.reader.ReaderError as error:
        raise RnnhubError(f"{path} is not valid UTF-8 YAML: {error.reason} at offset {error.position}.") from None
    except yaml.MarkedYAMLError as error:
        line = f" line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise RnnhubError(f"{path}{line} is not valid YAML: {error.problem}.") from None
    if not isinstance(values, dict):
        raise RnnhubError(f"{path} is not a recipe: it should have keys such as task, model and data.")
    return {key: value for key, value in values.items() if value is not None}


def parse_overrides(pairs: Iterable[str]) -> dict[str, Any]:
    """Parse `key=value` pairs. A value stays a string unless it is a YAML number, boolean, null, list or mapping."""
    overrides = {}
    for pair in pairs:
        key, equals, text = pair.partition("=")
        if not equals or not key.strip():
            raise RnnhubError(f"A setting is written key=value, such as optim.lr=0.001; got {pair!r}.")
        overrides[key.strip()] = text
        if re.fullmatch(r"[\w.+-]+|\[.*\]|\{.*\}|'.*'|\".*\"", text) and text != "-":
            with contextlib.suppress(yaml.YAMLError):
                overrides[key.strip()] = yaml.load(text, _Loader)
    return overrides


def apply_overrides(values: Mapping[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    values = {key: copy.copy(value) if key in SECTIONS else value for key, value in values.items()}
    for key, value in overrides.items():
        section, dot, name = key.partition(".")
        if not dot:
            values[key] = value
        elif section not in SECTIONS:
            raise make_unknown_name_error("setting", key, [f"{known}.{name}" for known in SECTIONS])
        elif isinstance(values.setdefault(section, {}), dict):
            values[section][name] = value
    return values
