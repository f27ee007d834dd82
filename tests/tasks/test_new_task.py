"""A new task is one directory and one import."""

import importlib
import random
import sys
from pathlib import Path

import pytest
from starlette.testclient import TestClient

import rnnhub.tasks
from rnnhub.serve.app import create_app
from tests.helpers import TINY_SETTINGS, run_cli, write_csv

PACKAGE = "rnnhub.tasks.counting"


@pytest.fixture
def counting_task(monkeypatch):
    """Add tests/extra_tasks/counting as if it were in rnnhub/tasks, and import it as that package would."""
    monkeypatch.setattr(
        rnnhub.tasks, "__path__", [*rnnhub.tasks.__path__, str(Path(__file__).parents[1] / "extra_tasks")]
    )
    importlib.import_module(PACKAGE)
    yield
    del rnnhub.tasks.TASKS["counting"], rnnhub.tasks.counting
    for name in [name for name in sys.modules if name.startswith(PACKAGE)]:
        del sys.modules[name]


def test_new_task_trains_loads_predicts_and_serves(counting_task, tmp_path):
    rng = random.Random(0)
    sentences = [rng.choices(["cat", "dog", "hen"], k=rng.randint(1, 6)) for _ in range(200)]
    data = write_csv(tmp_path / "cats.csv", [(" ".join(s), s.count("cat")) for s in sentences], ("text", "count"))
    settings = TINY_SETTINGS | {"data.batch_size": 16, "trainer.max_epochs": 6}
    rnnhub.train({"task": "counting", "data": {"source": data}}, directory := tmp_path / "cats", settings)

    assert rnnhub.evaluate(directory, data)["count_error"] < 0.2
    assert "count_error" in (directory / "README.md").read_text("utf-8")
    assert isinstance(rnnhub.CountingModule.from_pretrained(directory).model, rnnhub.CountingModel)
    assert isinstance(rnnhub.from_pretrained(directory), rnnhub.CountingModel)

    texts, expected = ["cat dog cat", "hen"], [{"count": 20}, {"count": 0}]
    assert rnnhub.pipeline(directory)(texts, scale=10) == expected
    assert run_cli("predict", directory, *texts, "decoding.scale=10").out == "20\n0\n"
    with TestClient(create_app([directory]), "http://localhost") as client:
        assert client.post("/models/cats", json={"inputs": texts, "parameters": {"scale": 10}}).json() == expected
        assert client.get("/models/cats").json()["task"] == "counting"
        assert "A factor for the count." in client.get("/openapi.json").text
