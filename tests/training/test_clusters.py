"""The launch scripts in recipes/clusters, with CPU processes in place of GPUs."""

import pytest

import rnnhub
from rnnhub.tasks import TASKS
from rnnhub.utils.resources import get_bundled_directory
from tests.grids import sample_grid
from tests.helpers import TASK_DATA, has_converged, run_cli
from tests.processes import (
    assert_same_weights,
    assert_succeeded,
    find_free_port,
    posix_only,
    run_process,
    start_process,
    wait_for_process,
    write_recipe,
)

pytestmark = [pytest.mark.slow, posix_only]
SCRIPTS = get_bundled_directory("recipes") / "clusters"


@pytest.mark.parametrize("task", sample_grid(TASKS, "tagging"))
def test_two_torchrun_nodes_match_one_node(tmp_path, task):
    # Under dropout, the tiny autoencoder lacks the capacity to reconstruct every word.
    overrides = {"model.hidden_size": 48, "optim.lr": 0.01, "trainer.max_epochs": 12} if task == "autoencoding" else {}
    recipe = write_recipe(tmp_path, task, source := TASK_DATA[task](tmp_path, 200, 0), **overrides)
    cluster = {"NODES": 2, "MAIN": "127.0.0.1", "PORT": find_free_port(), "DEVICES": 1, "ACCELERATOR": "cpu"}
    command = ("bash", SCRIPTS / "torchrun.sh", *recipe, "--out", tmp_path / "nodes")
    nodes = [start_process(*command, NODE_RANK=rank, **cluster) for rank in (0, 1)]
    first, second = map(assert_succeeded, [wait_for_process(node) for node in nodes])
    assert "The model is in" in first.stdout
    assert second.stdout == ""
    assert has_converged(rnnhub.evaluate(tmp_path / "nodes", source))

    assert_succeeded(
        run_process("bash", SCRIPTS / "one-node.sh", *recipe, "--out", tmp_path / "node", DEVICES=2, ACCELERATOR="cpu")
    )
    assert_same_weights(tmp_path / "nodes", tmp_path / "node")


@pytest.mark.parametrize("task", TASKS)
def test_training_after_prepare_does_not_read_or_encode_data(tmp_path, monkeypatch, task):
    recipe = write_recipe(tmp_path, task, TASK_DATA[task](tmp_path, 60, 0))
    assert run_cli("prepare", *recipe).out.startswith("train: 54 rows\nvalidation: 6 rows\n")
    tokenizer_factory = (
        TASKS[task].load_class("Model").tokenizer_class,
        "from_transcripts" if task == "speech" else "train",
    )
    for owner, name in (TASKS[task].load_class("DataModule"), "read_records"), tokenizer_factory:
        if owner:  # not every model has a tokenizer
            monkeypatch.setattr(owner, name, lambda *_: pytest.fail("prepare should have cached this"))
    assert run_cli("train", *recipe, "data.batch_size=4", "--out", tmp_path / "out").status == 0


def test_concurrent_ranks_prepare_data_once(tmp_path):
    """Each process that builds a tokenizer from the vectors logs a message."""
    (vectors := tmp_path / "vectors.txt").write_text("the 1 0\nOslo 0 1\nAda 1 1\n")
    recipe = write_recipe(tmp_path, "tagging", TASK_DATA["tagging"](tmp_path, 3000, 0), **{"model.embeddings": vectors})
    ranks = [start_process("rnnhub", "prepare", *recipe) for _ in range(3)]
    results = [assert_succeeded(wait_for_process(rank)) for rank in ranks]
    assert sum(result.stderr.count("Starting the embeddings") for result in results) == 1
    assert len({result.stdout for result in results}) == 1


def test_recipes_command_prints_launch_script():
    assert run_cli("recipes", "slurm").out == (SCRIPTS / "slurm.sbatch").read_text()
