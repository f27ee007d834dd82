"""Every bundled recipe lowers its loss, with its own layers and optimizer, on the first rows of its own corpus."""

import itertools

import lightning
import pytest
import torch

import rnnhub
from rnnhub.tasks import TASKS
from rnnhub.training.distillation import comparison
from rnnhub.training.distillation.data import DistillationDataModule
from rnnhub.training.module import TaskModule
from rnnhub.workflows.recipes import list_bundled_recipes, read_recipe
from tests.grids import sample_grid
from tests.helpers import filter_settings

ROW_COUNT = 16
SHORT_RUN_SETTINGS = {
    "data.batch_size": 8,
    "trainer.max_epochs": -1,
    "trainer.max_steps": 12,
    "trainer.limit_val_batches": 0,
    "card.splits": [],
    "logger": "none",
}
# These tasks need more steps, since they start from a baseline: unigram frequencies or the naive forecast.
TASK_SETTINGS = {"language_modeling": {"trainer.max_steps": 60}, "forecasting": {"trainer.max_steps": 100}}
RECIPE_SETTINGS = {
    "asr-en-960": {"data.source": "librispeech", "model.hidden_size": 64, "data.batch_size": 2},  # a cluster recipe
    "asr-en": {"data.batch_size": 2},
}


class FirstBatchLoss(lightning.Callback):
    """A callback that records the first batch's loss before and after training, without dropout."""

    def __init__(self):
        self.losses = []

    @torch.no_grad()
    def on_train_end(self, trainer, module):
        batch = next(iter(trainer.datamodule.create_loader("train", module.model, training=True)))
        self.losses.append(module.eval().compute_loss(batch).item())
        module.train()

    on_train_start = on_train_end


def keep_first_rows(monkeypatch, data_class):
    read_records = data_class.read_records
    monkeypatch.setattr(
        data_class, "read_records", lambda self, source: itertools.islice(read_records(self, source), ROW_COUNT)
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", sample_grid(list_bundled_recipes(), "ner-en", "slots-en", "sentiment-zh", "forecast-sunspots")
)
def test_recipe_decreases_loss(corpora, tmp_path, monkeypatch, name):
    recipe, callback = read_recipe(name), FirstBatchLoss()
    for data_class in (TASKS[recipe["task"]].load_class("DataModule"), DistillationDataModule):
        keep_first_rows(monkeypatch, data_class)
    monkeypatch.setattr(
        "rnnhub.training.preprocessing.splits.compute_code_digest", lambda _: str(tmp_path)
    )  # otherwise the truncated data would be cached as the full corpus
    monkeypatch.setattr(TaskModule, "configure_callbacks", lambda _: [callback])
    monkeypatch.setattr(comparison, "TIMED_SECONDS", 0)
    settings = SHORT_RUN_SETTINGS | TASK_SETTINGS.get(recipe["task"], {}) | RECIPE_SETTINGS.get(name, {})
    if "teacher" in recipe:  # the recipe's bundled model replaces the teacher, so nothing is downloaded
        settings |= {"teacher": name, "distill.texts": {}, "distill.compare": [], "model.lowercase": True}
    if "base" not in recipe:
        settings |= filter_settings(recipe["task"], {"model.embeddings": None})
    rnnhub.train(name, tmp_path / "out", settings)
    before, after = callback.losses
    assert after < 0.9 * before
