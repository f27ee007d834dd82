"""`rnnhub inspect`, with a command for each figure."""

from pathlib import Path
from typing import Annotated, Any

import typer

from rnnhub.cli.common import Data, Model, Overrides, parse_settings, print_table

app = typer.Typer(help="Draw gradients, gates, attention and more, as PNG or SVG.", rich_markup_mode=None)

Out = Annotated[Path, typer.Option(help="The figure to write: a .png or .svg file.")]
Input = Annotated[str, typer.Argument(help="One input, as for predict: a text, an audio file or a table of numbers.")]
Seed = Annotated[int, typer.Option(help="The seed of the random weights, inputs or directions.")]


@app.callback(invoke_without_command=True)
def _print_help(context: typer.Context) -> None:
    if context.invoked_subcommand is None:
        print(context.get_help())


@app.command("gradients")
def plot_gradients(
    out: Out,
    cells: Annotated[list[str] | None, typer.Argument(help="The cells; by default all built-in ones.")] = None,
    steps: Annotated[int, typer.Option(help="The maximum distance in time steps.")] = 100,
    hidden_size: int = 64,
    scale: Annotated[
        list[float] | None, typer.Option(help="Recurrent weight scale, one panel each; by default 1 and 8.")
    ] = None,
    seed: Seed = 0,
) -> None:
    """Plot gradient norm against distance in time, for each cell."""
    scales = {"scales": scale} if scale else {}
    result = _plot_analysis(out, "gradients", cells or (), steps=steps, hidden_size=hidden_size, seed=seed, **scales)
    _print_decay_rates(result)


@app.command("model-gradients")
def plot_model_gradients(model: Model, input: Input, out: Out, seed: Seed = 0) -> None:
    """Plot gradient norms for each layer of a trained model, on an input."""
    _print_decay_rates(_plot_analysis(out, "model_gradients", model, input, seed=seed))


@app.command("surface")
def plot_surface(
    model: Model,
    data: Data,
    out: Out,
    settings: Overrides = None,
    split: Annotated[str | None, typer.Option(help="The split; by default validation, else the first.")] = None,
    points: Annotated[int, typer.Option(help="Grid points per axis. The time is quadratic in it.")] = 15,
    radius: Annotated[float, typer.Option(help="The perturbation, relative to the weights' norm.")] = 1.0,
    seed: Seed = 0,
) -> None:
    """Plot a model's loss in a random plane through its weights."""
    overrides = parse_settings(settings)
    _plot_analysis(out, "surface", model, data, overrides, split=split, points=points, radius=radius, seed=seed)


@app.command("cliff")
def plot_cliff(
    out: Out, steps: Annotated[int, typer.Option(help="Time steps; more give a steeper cliff.")] = 50
) -> None:
    """Plot the cliff in a one-unit network's loss, and clipping."""
    _plot_analysis(out, "cliff", steps=steps)


@app.command("gates")
def plot_gates(
    model: Model,
    input: Input,
    out: Out,
    layer: Annotated[int, typer.Option(help="The layer, counted from 1.")] = 1,
    backward: Annotated[bool, typer.Option("--backward", help="Show the backward direction.")] = False,
) -> None:
    """Plot a layer's gates and cell state at each step of an input."""
    _plot_analysis(out, "gates", model, input, layer=layer, backward=backward)


@app.command("attention")
def plot_attention(model: Model, input: Input, out: Out) -> None:
    """Plot the attention of a translator, or of attention pooling."""
    _plot_analysis(out, "attention", model, input)


@app.command("transitions")
def plot_transitions(
    model: Model,
    out: Out,
    labels: Annotated[list[str] | None, typer.Argument(help="Show only these labels' tags, such as PER.")] = None,
) -> None:
    """Plot the transition scores of a tagger's CRF."""
    _plot_analysis(out, "transitions", model, labels or ())


@app.command("zipf")
def plot_zipf(
    data: Data,
    out: Out,
    settings: Overrides = None,
    task: Annotated[str | None, typer.Option(help="Read the data as this task does, such as tagging.")] = None,
) -> None:
    """Plot frequency against rank for 1-, 2- and 3-grams."""
    rankings = _plot_analysis(out, "zipf", data, parse_settings(settings), task=task).rankings
    rows = [(n, f"{len(r.counts):,}", f"{r.fit.exponent:.3f}" if r.fit else "") for n, r in rankings.items()]
    print_table(("n", "distinct", "exponent"), rows)


def _plot_analysis(out: Path, analysis: str, *args: Any, **options: Any) -> Any:
    from rnnhub.utils.plotting import check_figure_path

    check_figure_path(out)
    from rnnhub import inspection

    inspection.draw(result := getattr(inspection, analysis)(*args, **options), out)
    return result


def _print_decay_rates(result: Any) -> None:
    from rnnhub.inspection.gradient_flow import fit_decay_rate

    panels = result.norms.values()
    rows = [(name, *(f"{fit_decay_rate(panel[name]):.3f}" for panel in panels)) for name in next(iter(panels))]
    print_table(("factor a step", *(title.lower() for title in result.norms)), rows)
