"""Fine-tuning and describing models with residual blocks."""

import pytest
import torch

from rnnhub.tasks import TASKS
from tests import helpers
from tests.exporting.exported import make_random_model

BLOCKS = {"residual": True, "conv_kernel_size": 3, "ffn_size": 9}


@pytest.mark.parametrize(
    ("base_task", "task"),
    [("language_modeling", "classification"), ("language_modeling", "trees"), ("embedding", "tagging")],
)
def test_fine_tuning_starts_from_residual_base(base_task, task, tmp_path):
    base = make_random_model(base_task, num_layers=2, **BLOCKS)
    base.save_pretrained(tmp_path / "base")
    module = TASKS[task].load_class("Module").from_pretrained(tmp_path / "base", lr=1e-9)
    data = helpers.make_data_module(task, helpers.TASK_DATA[task](tmp_path, 24))
    helpers.make_quiet_trainer(max_steps=1).fit(module, data)
    torch.testing.assert_close(module.model.encoder.backbone.state_dict(), base.encoder.backbone.state_dict())


@pytest.mark.parametrize("task", ["classification", "forecasting"])
def test_architecture_description_names_blocks(task):
    assert ", residual, conv_kernel_size 3, ffn_size 9" in make_random_model(task, **BLOCKS).describe_architecture()
    assert "residual" not in make_random_model(task).describe_architecture()
