"""Every built-in cell on SNIPS and on the adding problem, with and without clipping: docs/performance.md's tables.

Finished runs are cached, so the same command resumes.
Run from the repository's root: python -m benchmarks.choosing_a_cell [CELL...]
"""

import json
import sys
import time
from pathlib import Path
from typing import Any

import lightning
import torch
from lightning.pytorch.callbacks import LambdaCallback

from benchmarks.timing import describe_machine
from rnnhub.nn.cells import list_cells
from rnnhub.utils.cache import compute_digest, compute_source_digest, get_cache_entry
from rnnhub.utils.errors import RnnhubError
from rnnhub.workflows.plan import build_plan
from rnnhub.workflows.recipes import apply_overrides, read_recipe
from rnnhub.workflows.trainer import suppress_lightning_output

SLOTS = {
    "task": "tagging",
    "model": {"embedding_size": 64, "hidden_size": 64},
    "data": {"source": "snips", "batch_size": 32},
    "optim": {"lr": 0.005},
    "trainer": {"max_epochs": 3},
}
ADDING = apply_overrides(read_recipe("adding"), {"trainer.val_check_interval": 125})
UNGATED_CELLS, UNGATED_LEARNING_RATE = (
    ("elman", "elman-relu", "irnn", "jordan"),
    0.001,
)  # the recipe's rate suits gated cells
SOLVED_MSE = 0.01  # a mean squared error; predicting the mean gives about 0.17
WARMUP_STEPS, TIMED_STEPS = 20, 300  # updates

Run = dict[str, Any]


def train_recipe(recipe: dict[str, Any]) -> Run:
    """Return each validation's "scores" with its "update" number, and the "cpu_times" after each update."""
    plan, scores, times, diverged = build_plan(recipe), [], [], None

    def record_scores(trainer: lightning.Trainer, _: object) -> None:
        metrics = {name: value.item() for name, value in trainer.callback_metrics.items()}
        scores.append(metrics | {"update": trainer.global_step})

    callback = LambdaCallback(
        on_validation_end=record_scores, on_train_batch_end=lambda *_: times.append(time.process_time())
    )
    with suppress_lightning_output():
        trainer = lightning.Trainer(
            accelerator="cpu",
            logger=False,
            callbacks=[callback],
            enable_checkpointing=False,
            enable_progress_bar=False,
            enable_model_summary=False,
            num_sanity_val_steps=0,
            **plan.recipe.trainer,
        )
        try:
            trainer.fit(plan.module, plan.data)
        except RnnhubError as error:
            if "NaN or infinite" not in str(error):
                raise
            diverged = trainer.global_step
    return {
        "scores": scores,
        "diverged": diverged,
        "parameters": sum(p.numel() for name, p in plan.module.model.named_parameters() if "rnn." in name),
        "cpu_times": times,
    }


def get_cached_run(recipe: dict[str, Any]) -> Run:
    def write_run(directory: Path) -> None:
        (directory / "run.json").write_text(json.dumps(train_recipe(recipe)), "utf-8")

    directory = get_cache_entry(
        "benchmarks", compute_digest(compute_source_digest(), describe_machine(), recipe), write_run
    )
    return json.loads((directory / "run.json").read_bytes())


def run_with_and_without_clipping(recipe: dict[str, Any], settings: dict[str, Any]) -> list[Run]:
    return [get_cached_run(apply_overrides(recipe, settings | {"optim.clip_norm": norm})) for norm in (1.0, None)]


def format_final_score(run: Run, metric: str, format_spec: str) -> str:
    return f"NaN by {run['diverged']:,}" if run["diverged"] else format(run["scores"][-1][metric], format_spec)


def format_solved_step(run: Run) -> str:
    return next((f"{scores['update']:,}" for scores in run["scores"] if scores["val_mse"] < SOLVED_MSE), "no")


def measure_cost(recipe: dict[str, Any], cell: str) -> tuple[str, str]:
    """Return the parameter count and the ms per update: a mean, as the CPU clock may be coarser than an update."""
    settings = {"model.cell": cell, "trainer.max_steps": WARMUP_STEPS + TIMED_STEPS, "trainer.limit_val_batches": 0}
    run = get_cached_run(apply_overrides(recipe, settings))
    start, *ends = run["cpu_times"][WARMUP_STEPS - 1 :]
    return f"{run['parameters']:,}", f"{1e3 * (ends[-1] - start) / len(ends):.1f}"


def print_row(*cells: object) -> None:
    print(f"| {' | '.join(map(str, cells))} |", flush=True)


def print_header(*names: str) -> None:
    print()
    print_row(*names, "parameters", "ms an update")
    print_row(*["---"] * (len(names) + 2))


def main(*cells: str) -> None:
    cells = cells or tuple(list_cells())
    print(describe_machine())
    print_header("cell", "slot F1", "unclipped", "intent accuracy", "unclipped")
    for cell in cells:
        runs = run_with_and_without_clipping(SLOTS, {"model.cell": cell})
        scores = (
            format_final_score(run, metric, ".1%") for metric in ("val_f1", "val_intent_accuracy") for run in runs
        )
        print_row(f"`{cell}`", *scores, *measure_cost(SLOTS, cell))
    print_header("cell", "`optim.lr`", "final MSE", "unclipped", "solved by update", "unclipped")
    for cell in cells:
        for rate in (ADDING["optim"]["lr"], *[UNGATED_LEARNING_RATE] * (cell in UNGATED_CELLS)):
            runs = run_with_and_without_clipping(ADDING, {"model.cell": cell, "optim.lr": rate})
            errors = (format_final_score(run, "val_mse", ".2g") for run in runs)
            print_row(f"`{cell}`", rate, *errors, *map(format_solved_step, runs), *measure_cost(ADDING, cell))


if __name__ == "__main__":
    torch.set_num_threads(1)  # CPU time would count the other threads' waiting
    main(*sys.argv[1:])
