"""Real processes over gloo, under a stock Trainer."""

import functools
import json
import shutil
import sys

import pytest

import rnnhub
from rnnhub.tasks import TASKS
from tests.helpers import LABELING_TASKS, TASK_DATA, get_tiny_model_directory
from tests.processes import TESTS_DIRECTORY, assert_same_weights, assert_succeeded, posix_only, run_process

pytestmark = [pytest.mark.slow, posix_only, pytest.mark.xdist_group("ranks")]
ROW_COUNTS = {"train": 47, "odd": 601, "few": 1}  # 601 is prime, and more than two batches


@pytest.fixture(scope="module")
def launch_training(tmp_path_factory):
    directory = tmp_path_factory.mktemp("ranks")
    for task in TASKS:
        shutil.copytree(get_tiny_model_directory(task), directory / f"{task}-model")
        for seed, (name, rows) in enumerate(ROW_COUNTS.items()):
            (directory / task / name).mkdir(parents=True)
            path = TASK_DATA[task](directory / task / name, rows, seed)
            if name == "odd" and task in LABELING_TASKS:  # misleading words, so that the model makes mistakes
                text = path.read_text("utf-8")
                path.write_text(text.replace("Oslo", "the").replace("great", "dull"), "utf-8")

    @functools.cache
    def launch_training(rank_count, strategy="auto"):
        assert_succeeded(
            run_process(
                sys.executable, TESTS_DIRECTORY / "training" / "stock_trainer.py", directory, rank_count, strategy
            )
        )
        return directory, json.loads((directory / f"scores-{rank_count}-{strategy}.json").read_text())

    return launch_training


@pytest.mark.parametrize("accumulation", [1, 3])
@pytest.mark.parametrize("rank_count", [2, pytest.param(3, marks=pytest.mark.exhaustive)])
@pytest.mark.parametrize("task", TASKS)
def test_ddp_weights_match_single_process(launch_training, task, rank_count, accumulation):
    launch_training(1)
    directory, _ = launch_training(rank_count)
    assert_same_weights(*(directory / f"{task}-{n}-auto-{accumulation}" for n in (1, rank_count)), tolerance=2e-5)
    with pytest.raises(AssertionError):  # the comparison detects different training runs
        assert_same_weights(directory / f"{task}-1-auto-1", directory / f"{task}-1-auto-3", tolerance=1e-2)


@pytest.mark.parametrize("data", ["odd", "few"])
@pytest.mark.parametrize("rank_count", [1, 2, pytest.param(3, marks=pytest.mark.exhaustive)])
@pytest.mark.parametrize("task", TASKS)
def test_scores_are_independent_of_rank_count(launch_training, task, rank_count, data):
    directory, scores = launch_training(rank_count)
    expected = rnnhub.evaluate(directory / f"{task}-model", next((directory / task / data).iterdir()))
    assert expected["rows"] == ROW_COUNTS[data]
    assert data == "few" or task not in LABELING_TASKS or 0.5 < next(iter(expected.values())) < 1
    for name, value in scores[f"{task} {data}"].items():
        assert value == pytest.approx(expected[name.removeprefix("test_")], rel=1e-6, abs=1e-6)


@pytest.mark.exhaustive
@pytest.mark.parametrize("strategy", ["ddp_spawn", "ddp_fork"])
def test_spawn_and_fork_strategies_return_trained_module(launch_training, strategy):
    launch_training(1)
    directory, _ = launch_training(2, strategy)
    for task in TASKS:
        assert_same_weights(directory / f"{task}-1-auto-1", directory / f"{task}-2-{strategy}-1", tolerance=2e-5)
