"""A pandas data frame is a source for every workflow and task."""

import logging

import pandas as pd
import pytest

import rnnhub
from rnnhub.training.distillation import comparison
from tests.helpers import (
    DATA_SETTINGS,
    TASK_DATA,
    get_tiny_model_directory,
    get_tiny_settings,
    make_reviews,
    make_sentences,
)

ROW_COUNT = 20
ONE_STEP = {"trainer.max_steps": 1, "logger": "none"}
READERS = {
    ".conll": lambda _: pd.DataFrame(make_sentences(ROW_COUNT), columns=["tokens", "tags"]),
    ".csv": lambda path: pd.read_csv(path, float_precision="round_trip"),
    ".jsonl": lambda path: pd.read_json(path, lines=True),
    ".parquet": pd.read_parquet,
    ".txt": lambda path: pd.DataFrame({"text": path.read_text("utf-8").splitlines()}),
}


@pytest.mark.parametrize("task", TASK_DATA)
def test_train_evaluate_and_finetune_accept_data_frame(tmp_path, task):
    path = TASK_DATA[task](tmp_path, ROW_COUNT, 0)
    frame, data_settings = (
        READERS[path.suffix](path),
        {f"data.{key}": value for key, value in DATA_SETTINGS[task].items()},
    )
    settings = get_tiny_settings(task) | data_settings | ONE_STEP
    rnnhub.train({"task": task, "data": {"source": frame}}, model := tmp_path / "trained", settings)
    assert rnnhub.evaluate(model, frame) == rnnhub.evaluate(model, path)
    assert rnnhub.finetune(model, frame, tmp_path / "tuned", data_settings | ONE_STEP).task == task


@pytest.mark.parametrize("workflow", [rnnhub.finetune, rnnhub.distill])
def test_run_identity_follows_data_frame_content(tmp_path, monkeypatch, caplog, workflow):
    monkeypatch.setattr(comparison, "TIMED_SECONDS", 0)
    caplog.set_level(logging.INFO, "rnnhub")
    model, frame = get_tiny_model_directory("classification"), pd.DataFrame(make_reviews(30), columns=["text", "label"])
    settings = ONE_STEP | {"data.test": frame.head(9)} | ({"distill.copies": 1} if workflow is rnnhub.distill else {})
    entry = workflow(model, frame, tmp_path / "out", settings)
    assert (entry.about.scores[0].split, entry.about.scores[0].rows) == ("test", 9)
    workflow(model, frame.copy(), tmp_path / "out", settings)
    assert "trained already" in caplog.text
    frame.loc[20, "text"] = "we saw the lovely"
    with pytest.raises(rnnhub.RnnhubError, match="the train data has changed"):
        workflow(model, frame, tmp_path / "out", settings)
