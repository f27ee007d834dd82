"""The log-depth linear scan, the default on a GPU, on CPU tensors."""

import pytest
import torch

from rnnhub.kernels import linear_scan
from rnnhub.kernels.compiler.cell import Cell
from rnnhub.nn import Recurrent, recurrent
from rnnhub.nn.cells import find_cell
from tests.kernels.operator_log import OperatorLog
from tests.kernels.parity import CELLS, assert_matches_reference, make_batch
from tests.kernels.test_layer import fill_padding_with_nan

INTERPOLATING = Cell("interpolating", lambda x, r, h: h + x[0].sigmoid() * (x[1] - h) - 0.1 * h, gates=2)


@pytest.fixture(autouse=True)
def scan_as_default_path(monkeypatch):
    run_default_path = recurrent.run_layer

    def run_layer(backend, *args):
        return linear_scan.run_layer(*args[:-1]) if backend == "auto" else run_default_path(backend, *args)

    monkeypatch.setattr(recurrent, "run_layer", run_layer)


@pytest.mark.parametrize("lengths", [[1], [5, 0, 7, 1], [300, 129]], ids=str)
@pytest.mark.parametrize("cell", [find_cell("mingru"), INTERPOLATING], ids=lambda cell: cell.name)
def test_run_layer_matches_the_reference_loop(cell, lengths):
    layer = Recurrent(cell, 3, 5, num_layers=2, bidirectional=True)
    assert linear_scan.is_affine(cell)
    assert_matches_reference(layer, fill_padding_with_nan(make_batch(layer, lengths)))


@pytest.mark.parametrize("reverse", [False, True])
def test_linear_scan_has_first_and_second_derivatives(reverse):
    inputs = [torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in [(2, 5, 2), (2, 5, 2), (2, 2)]]
    for check in (torch.autograd.gradcheck, torch.autograd.gradgradcheck):
        assert check(lambda *args: linear_scan.linear_scan(*args, torch.tensor([5, 2]), reverse), inputs)


def test_is_affine_rejects_nonlinear_cells():
    steps = [lambda x, r, h: h * h + x[0], lambda x, r, h: torch.tanh(h + x[0]), lambda x, r, h: (h + x[0]).relu()]
    assert not any(linear_scan.is_affine(Cell("nonlinear", step, gates=1)) for step in steps)
    assert [name for name in CELLS if linear_scan.is_affine(find_cell(name))] == ["mingru"]


def test_mingru_dispatches_at_most_500_operators_for_200_steps():
    layer, x = Recurrent("mingru", 4, 4), torch.randn(32, 200, 4, requires_grad=True)
    with OperatorLog() as log:
        layer(x, lengths=[200, 150] * 16)[0].sum().backward()
    assert len(log.sizes) <= 500
