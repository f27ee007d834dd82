"""The helpers that other tests' assertions depend on."""

import pytest

import rnnhub
from rnnhub.tasks import TASKS
from tests.helpers import TASK_DATA, has_converged, make_data_module, make_tiny_module


@pytest.mark.parametrize("task", TASKS)
def test_has_converged_is_false_for_untrained_model(tmp_path, task):
    module = make_tiny_module(task)
    module.build_model(make_data_module(task, source := TASK_DATA[task](tmp_path, 60, 0)))
    module.save_pretrained(tmp_path / "model")
    assert not has_converged(rnnhub.evaluate(tmp_path / "model", source))


def test_has_converged_reads_bleu_as_percentage():
    assert [has_converged({"bleu": bleu}) for bleu in (5, 95)] == [False, True]
