"""`rnnhub recipes`, `rnnhub prepare`, `rnnhub train`, `rnnhub finetune` and `rnnhub distill`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from rnnhub.cli.common import Data, Model, Overrides, parse_settings, print_table, to_printable
from rnnhub.tasks import TASKS

if TYPE_CHECKING:
    from rnnhub.hub.resolve import ModelEntry

RecipeName = Annotated[str, typer.Argument(help="A bundled recipe's name, or a YAML file.")]
Teacher = Annotated[str, typer.Argument(help="A transformer or an rnnhub model: a name, a directory or owner/repo.")]
Out = Annotated[
    Path, typer.Option(help="The model directory to write. The same command on the same directory resumes.")
]
Overwrite = Annotated[bool, typer.Option("--overwrite", help="Start again, and replace the model that is in --out.")]


def show_recipes(name: Annotated[str | None, typer.Argument(help="The recipe to print.")] = None) -> None:
    """List the bundled recipes, or print one to start your own from."""
    from rnnhub.utils.errors import make_unknown_name_error
    from rnnhub.utils.resources import get_bundled_directory
    from rnnhub.workflows.recipes import list_bundled_recipes, read_recipe

    paths = list_bundled_recipes()
    launchers = {path.stem: path for path in sorted(get_bundled_directory("recipes").glob("clusters/*"))}
    if name is None:
        recipes = {name: read_recipe(name) for name in paths}
        rows = [(name, r["task"], r["data"]["source"], r["card"]["summary"]) for name, r in recipes.items()]
        print_table(("name", "task", "corpus", "summary"), rows)
        return print(f"\nFor clusters: {', '.join(launchers)}. `rnnhub recipes NAME` prints any of these.")
    paths |= launchers
    if name not in paths:
        raise make_unknown_name_error("recipe", name, paths)
    return print(paths[name].read_text("utf-8"), end="")


def prepare(recipe: RecipeName, settings: Overrides = None) -> None:
    """Download and encode a recipe's data into the cache, for nodes without internet."""
    from rnnhub.utils.cache import get_cache_directory
    from rnnhub.workflows import train as workflow

    for split, rows in workflow.prepare(recipe, parse_settings(settings)).items():
        print(f"{split}: {rows:,} rows")
    print(f"The data is ready in {get_cache_directory('data').parent}.")


def train(recipe: RecipeName, out: Out, settings: Overrides = None, overwrite: Overwrite = False) -> None:
    """Train a model from a recipe."""
    from rnnhub.workflows import train as workflow

    _print_summary(workflow.train(recipe, out, parse_settings(settings), overwrite=overwrite))


def finetune(model: Model, data: Data, out: Out, settings: Overrides = None, overwrite: Overwrite = False) -> None:
    """Adapt a pretrained model to your data, which may have new labels and words."""
    from rnnhub.workflows import train as workflow

    _print_summary(workflow.finetune(model, data, out, parse_settings(settings), overwrite=overwrite))


def distill(teacher: Teacher, data: Data, out: Out, settings: Overrides = None, overwrite: Overwrite = False) -> None:
    """Distill a large model into a small one, on your text with or without labels."""
    from rnnhub.workflows import train as workflow

    _print_summary(workflow.distill(teacher, data, out, parse_settings(settings), overwrite=overwrite))


def _print_summary(entry: "ModelEntry | None") -> None:
    if entry is not None:  # None on all ranks but 0
        for score in entry.about.scores:
            value = score.format_value(TASKS[entry.task].plain_metrics)
            print(to_printable(f"{score.name}: {value} on {score.rows:,} rows"))
        if entry.about.teacher:
            header, *rows = entry.about.teacher.build_table(entry.size)
            print_table(header, rows)
        print(to_printable(f"The model is in {entry.name} ({entry.size / 1e6:.1f} MB)."))
