import lightning
import pytest
import torch
from torch.nn.utils import parameters_to_vector

import rnnhub
from rnnhub.tasks import TASKS
from rnnhub.training.module import TaskModule
from tests.helpers import TASK_DATA, TINY_SETTINGS, make_data_module, make_quiet_trainer, make_tiny_module


class WeightRecorder(lightning.Callback):
    def __init__(self):
        self.steps = []

    def on_train_batch_end(self, trainer, module, *_):
        self.steps.append(parameters_to_vector(module.parameters()).detach())


@pytest.mark.parametrize("validation_fraction", [0, 0.1])
@pytest.mark.parametrize("task", TASKS)
def test_averaging_returns_mean_weights_without_changing_steps(tmp_path, task, validation_fraction):
    def fit_module(**settings):
        torch.manual_seed(0)
        module, recorder = make_tiny_module(task, **settings), WeightRecorder()
        data = make_data_module(task, TASK_DATA[task](tmp_path, 60, 0), validation_fraction=validation_fraction)
        (trainer := make_quiet_trainer(max_epochs=3, callbacks=[recorder])).fit(module, data)
        if validation_fraction:
            assert trainer.callback_metrics["val_loss"] == pytest.approx(module.score(data, "validation")["loss"])
        return parameters_to_vector(module.parameters()), torch.stack(recorder.steps)

    (_, baseline_steps), (final, steps) = fit_module(), fit_module(average_from_epoch=2)
    assert torch.equal(steps, baseline_steps)
    torch.testing.assert_close(final, steps[len(steps) // 3 :].mean(0))


def test_averaging_keeps_best_mean_when_stopped_between_validations(tmp_path, monkeypatch):
    losses = []
    monkeypatch.setattr(
        TaskModule, "on_validation_end", lambda self: losses.append(self.trainer.callback_metrics["val_loss"])
    )
    recipe = {"task": "language_modeling", "data": {"source": (source := TASK_DATA["language_modeling"](tmp_path))}}
    settings = {"optim.average_from_epoch": 1, "optim.patience": 9, "trainer.max_steps": 10, "data.validation": source}
    rnnhub.train(recipe, tmp_path / "out", TINY_SETTINGS | settings | {"trainer.val_check_interval": 3})
    assert rnnhub.evaluate(tmp_path / "out", source)["loss"] == pytest.approx(min(losses).item())
