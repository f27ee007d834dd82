"""Graph capture and replay on the CPU, with a mock that enforces the constraints in torch's CUDA graph manual."""

import copy
import types
from unittest import mock

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import rnnhub
from rnnhub.training.cuda_graphs import GraphCache, pad_to_bucket
from tests.helpers import TASK_DATA, make_data_module, make_tiny_module


class MockCUDAGraph(TorchDispatchMode):
    """Replay runs no Python of the model: only the captured operators, on the same memory with the same shapes."""

    active = False

    def capture_begin(self, *_, **__):
        self.calls, MockCUDAGraph.active = [], True
        self.__enter__()

    def capture_end(self):
        self.__exit__(None, None, None)
        MockCUDAGraph.active = False

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        assert not {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & {*operator.tags} or (
            operator is torch.ops.aten.index.Tensor
        ), f"{operator} synchronises"
        result = operator(*args, **kwargs or {})
        self.calls.append((operator, args, kwargs or {}, result))
        return result

    @torch.no_grad()
    def replay(self):
        for operator, args, kwargs, result in self.calls:
            if not operator.is_view and torch.Tag.inplace_view not in operator.tags:
                for old, new in zip(tree_leaves(result), tree_leaves(operator(*args, **kwargs)), strict=True):
                    if isinstance(old, torch.Tensor):
                        old.data.copy_(new)


@pytest.fixture(autouse=True)
def mock_gpu(monkeypatch):
    stream = types.SimpleNamespace(device=torch.device("cpu"), wait_stream=lambda _: None)
    for module in ("kernels.lengths", "nn.output_loss"):
        monkeypatch.setattr(f"rnnhub.{module}.is_capturing_graph", lambda _: MockCUDAGraph.active)
    monkeypatch.setattr("rnnhub.nn.crf._is_device_resident", lambda *_: MockCUDAGraph.active)
    monkeypatch.setattr("rnnhub.kernels.dispatch._CAN_COMPILE", False)
    monkeypatch.setattr(torch.random, "fork_rng", mock.MagicMock())
    streams = dict.fromkeys(["Stream", "current_stream"], lambda: stream) | {"stream": mock.MagicMock()}
    with mock.patch.multiple(torch.cuda, CUDAGraph=MockCUDAGraph, graph_pool_handle=lambda: None, **streams):
        yield


@pytest.mark.parametrize("task", ["tagging", "classification", "language_modeling", "translation", "autoencoding"])
def test_replay_loss_matches_the_eager_loss_and_gradients(tmp_path, task):
    eager = make_tiny_module(task, norm=None, cuda_graphs=True)
    data = make_data_module(task, TASK_DATA[task](tmp_path, 21, 0), batch_size=4, validation_fraction=0)
    eager.build_model(data)
    graphed = copy.deepcopy(eager)
    graphs, batches = GraphCache(graphed), list(data.create_loader("train", eager.model, training=True))
    for batch in batches:
        losses = [eager.compute_loss(batch), graphed.replay_loss(graphs, batch)]
        torch.testing.assert_close(*losses)
        (0.1 * sum(losses)).backward()  # gradients accumulate over the batches
        gradients = [[parameter.grad for parameter in module.parameters()] for module in (eager, graphed)]
        torch.testing.assert_close(*gradients, rtol=1e-4, atol=1e-4)
        for parameter in (*eager.parameters(), *graphed.parameters()):
            parameter.data *= 0.9  # a graph must read the current weights
    assert len(graphs._graphs) < len(batches)


@pytest.mark.parametrize(("size", "expected"), [(1, 16), (16, 16), (17, 24), (32, 32), (33, 48), (100, 128)])
def test_pad_to_bucket_rounds_up_the_longest_column(size, expected):
    batch = {"ids": torch.ones(2, size), "ids_lengths": torch.ones(2), "tags": torch.ones(2, 1), "unused": None}
    padded = pad_to_bucket(batch, ["ids", "tags", "intent"])
    assert {name: value.shape[-1] for name, value in padded.items()} == {
        "ids": expected,
        "tags": expected,
        "ids_lengths": 2,
    }
    assert padded["ids"].sum() == 2 * size


@pytest.mark.parametrize(
    ("task", "settings"), [("speech", {}), ("classification", {"segments": 4}), ("tagging", {"norm": "batch"})]
)
def test_cuda_graphs_setting_rejects_unsupported_models(task, settings):
    with pytest.raises(rnnhub.RnnhubError, match="optim.cuda_graphs supports"):
        make_tiny_module(task, cuda_graphs=True, **settings)
