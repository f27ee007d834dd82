"""Training steps on the meta device, which simulates a GPU and raises on any device-to-host read."""

import pytest
import torch
import torch.nn.functional as F
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from rnnhub.nn import crf
from rnnhub.tasks import TASKS
from tests.helpers import TASK_DATA, get_tiny_model_directory, make_data_module, make_tiny_module
from tests.training.distillation.teachers import plan_distillation

pytestmark = pytest.mark.slow

META = torch.device("meta")
VARIANTS = [
    ("tagging", {"crf": False, "cell": "jordan", "feed_back_tags": True}),
    ("classification", {"segments": "sentences", "pooling": "attention", "class_weights": "balanced", "norm": "batch"}),
    ("language_modeling", {"weight_dropout": 0.1, "embedding_dropout": 0.1, "temporal_penalty": 1.0}),
    ("translation", {"attention": "additive", "teacher_forcing": 0.5}),
    ("autoencoding", {"drop_tokens": 0.1, "swap_tokens": 0.1, "mask_tokens": 0.1}),
    ("speech", {"bidirectional": False}),
    ("signals", {"segments": 4}),
    ("forecasting", {"kind": "latent"}),
    ("trees", {"composition": "child-sum"}),
]


class SingleDeviceMode(TorchDispatchMode):
    """Fails on mixed devices: on a GPU, a CPU operand raises, and a CPU index forces a blocking copy."""

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        tensors = [
            tensor for tensor in tree_leaves((args, kwargs)) if isinstance(tensor, torch.Tensor) and tensor.dim()
        ]
        assert len({tensor.device for tensor in tensors}) < 2, operation
        return operation(*args, **kwargs or {})


@pytest.fixture(autouse=True)
def mock_gpu(monkeypatch):
    monkeypatch.setattr(crf, "_is_device_resident", lambda tags, emissions: tags.is_meta)
    monkeypatch.setattr(F, "ctc_loss", lambda log_probs, *_, reduction: log_probs.sum())  # it has no meta kernel


def assert_step_stays_on_device(module, data):
    module.build_model(data)
    batch = data.transfer_batch_to_device(next(iter(data.create_loader("train", module.model, training=True))), META)
    if hasattr(module, "_target_vocabulary"):
        module._target_vocabulary = module.model.get_target_vocabulary().to(META)
    module.to(META).train()
    with SingleDeviceMode():
        loss = module.compute_loss(batch) * batch["weight"]
        loss.backward()
    assert (loss.device, loss.dtype) == (META, torch.float32)


@pytest.mark.parametrize(("task", "settings"), [*((task, {}) for task in TASKS), *VARIANTS], ids=str)
def test_training_step_stays_on_device(tmp_path, task, settings):
    assert_step_stays_on_device(
        make_tiny_module(task, **settings), make_data_module(task, TASK_DATA[task](tmp_path, 12, 0))
    )


@pytest.mark.parametrize("task", ["tagging", "classification", "embedding"])
def test_distillation_step_stays_on_device(tmp_path, task):
    assert_step_stays_on_device(*plan_distillation(get_tiny_model_directory(task), TASK_DATA[task](tmp_path, 12, 0)))
