"""The built-in cells against their equations, and custom cells."""

import copy
import pickle
import re
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from rnnhub import RnnhubError
from rnnhub.kernels.compiler.cell import Cell
from rnnhub.nn import Recurrent, cells, list_cells, register_cell
from tests.kernels.parity import (
    assert_close,
    assert_matches_reference,
    compute_outputs_and_gradients,
    make_batch,
    pack_states,
    unpack_states,
)

PAGE = Path(__file__).parents[2] / "docs" / "layers.md"


@pytest.fixture(autouse=True)
def isolated_cell_registry(monkeypatch):
    monkeypatch.setattr(cells, "_CELLS", dict(cells._CELLS))


def apply_affine(layer, matrix, value):
    return getattr(layer, f"weight_{matrix}_l0") @ value + getattr(layer, f"bias_{matrix}_l0")


def jordan(layer, x, h, y):
    h = torch.tanh(apply_affine(layer, "ih", x) + apply_affine(layer, "hh", y))
    return h, torch.softmax(apply_affine(layer, "readout", h), 0)


def gru_classic(layer, x, h):
    r, z, _ = torch.sigmoid(apply_affine(layer, "ih", x) + apply_affine(layer, "hh", h)).chunk(3)
    *_, n = torch.tanh(apply_affine(layer, "ih", x) + apply_affine(layer, "hh", r * h)).chunk(3)
    return ((1 - z) * h + z * n,)


def mingru(layer, x, h):
    z, candidate = apply_affine(layer, "ih", x).chunk(2)
    return (torch.lerp(h, candidate, torch.sigmoid(z)),)


def slstm(layer, x, h, c, n, m):
    """The sLSTM step without the stabilizer: the unscaled memory and normalizer are c and n times exp(m)."""
    i, f, z, o = (apply_affine(layer, "ih", x) + apply_affine(layer, "hh", h)).chunk(4)
    c = torch.sigmoid(f) * c * m.exp() + i.exp() * torch.tanh(z)
    n = torch.sigmoid(f) * n * m.exp() + i.exp()
    m = torch.maximum(torch.sigmoid(f).log() + m, i)
    return torch.sigmoid(o) * c / n, c / m.exp(), n / m.exp(), m


def make_token_loop(step):
    def run_layer(layer, x, state, lengths):
        outputs, final_states = x.new_zeros(*x.shape[:2], layer.hidden_size), []
        for row, length in enumerate(lengths):
            states = [tensor[0, row] for tensor in unpack_states(state)]
            for t in range(length):
                states = step(layer, x[row, t], *states)
                outputs[row, t] = states[0]
            final_states.append(states)
        return outputs, pack_states([torch.stack(tensor)[None] for tensor in zip(*final_states, strict=True)])

    return run_layer


@pytest.mark.parametrize("step", [jordan, gru_classic, mingru, slstm])
def test_non_torch_cells_match_equations(step):
    layer = Recurrent(step.__name__.replace("_", "-"), 5, 19, readout_size=4)
    batch = make_batch(layer)
    assert_close(
        compute_outputs_and_gradients(layer, batch),
        compute_outputs_and_gradients(copy.deepcopy(layer).double(), batch, make_token_loop(step)),
    )


def test_slstm_matches_equations_from_zero_state():
    layer, x = Recurrent("slstm", 5, 19), torch.randn(2, 6, 5)
    expected, _ = make_token_loop(slstm)(layer, x, (torch.zeros(1, 2, 19),) * 4, [6, 6])
    torch.testing.assert_close(layer(x)[0], expected)


def test_irnn_preserves_state_at_initialization():
    state = torch.rand(2, 3, 7)
    layer = Recurrent("irnn", 5, 7, bidirectional=True)
    assert torch.equal(layer(torch.zeros(3, 50, 5), state)[1], state)


def test_documented_cells_compute_documented_values():
    names = {"__name__": "examples"}
    for example in re.findall(r"```python\n(.*?)```", PAGE.read_text("utf-8"), re.DOTALL):
        if "@register_cell" in example:  # tests/test_docs.py runs the other examples
            exec(example, names)
    assert names["memories"] == [3, 7, 7, 7]
    assert names["outputs"] == [0, 0, 0, 7]
    assert_matches_reference(Recurrent("ugrnn", 5, 19))


def arithmetic(x, r, h):
    a, b = x[0] + r[0], x[1] - r[1]
    sums = a.add(1).sub(b).mul(0.5).div(2 + b.square()) + (1 - a) / 3 + 1 / (2 + abs(-b)) + np.float32(0.5) * h
    powers = (1 + a**2) ** -1.5 + (2 + h.abs()).pow(0.5) + b**3 + a**0 + (1 + b * b).rsqrt() + (a.relu()) ** 2.5
    return 0.1 * (sums + powers + (1 + a * a).sqrt().log() + (-a.square()).exp() + h.lerp(b, 0.3)).tanh()


def activations(x, r, h):
    a, b = x[0] + r[0], x[1] * r[1]
    smooth = F.softplus(a) + F.logsigmoid(b) + F.silu(a) + torch.sigmoid(b) + torch.lerp(a, h, torch.tanh(b))
    piecewise = F.relu(a) + F.leaky_relu(b, 0.2) + torch.minimum(a, b) + a.maximum(h) + torch.maximum(b, b)
    chosen = torch.where(a >= b, a, 0.5) + b.where(a < 0.1, h) + torch.where(b <= 0, input=h, other=a)
    masked = (a > 0) * (b > 0) * h + (a > b) * 1.0 + (b > h)
    return 0.1 * (smooth + piecewise + chosen + masked + a.clamp(-0.2, 0.3) + torch.clamp(b, max=0.1) + a.detach() * b)


def normalized(x, r, h, c, epsilon=1e-2):
    """Reductions before, between and after products."""

    def normalize(value):
        centered = value - value.mean(-1, keepdim=True)
        return centered / (torch.mean(centered.square(), dim=1, keepdim=True) + epsilon).sqrt()

    c = F.softmax(x[0] + r(0, normalize(h)), dim=-1) * c + normalize(x[1] + r[1])
    return c.tanh() * x[0].sum(-1, keepdim=True).sum(-1, keepdim=True).sigmoid(), c


def stages(x, r, h):
    """Each product depends on another, in an order that differs from the gate order."""
    first = (x[2] + r[2]).tanh()
    second = (r(0, first) * x[0]).sigmoid()
    return r(-1, second + r(1, x[1])).tanh() + first * x[3]


def partly_used(x, r, h):
    """Gate 1 has no recurrent weights, gate 2 no input, and gate 4 is unused."""
    products = r[:]
    return (x[0] + products[0]).sigmoid() * x[1] + (products[2] * (x[3] + products[3])).tanh()


def moved_states(x, r, h, previous, constant, unread):
    """States that are swapped, unchanged, or an unmodified input projection."""
    return previous, (x[0] + r[0] + constant).tanh(), constant, x[0]


def delayed_readout(x, r, h, y, older, oldest):
    """The readout's width reaches the last state only through the others."""
    h = (x[0] + r(0, oldest) + x[1] * r(1, oldest)).tanh()
    return h, r.readout(h).softmax(-1), y, older


def singular_on_padding(x, r, h):
    """0 / 0 where the input is zero, as padding is without biases."""
    return (x[0] / x[0].square().sum(-1, keepdim=True).sqrt() * r[0]).tanh()


GATES = {
    arithmetic: 2,
    activations: 2,
    normalized: 2,
    stages: 4,
    partly_used: 5,
    moved_states: 1,
    delayed_readout: 2,
    singular_on_padding: 1,
}


each_custom_cell = pytest.mark.parametrize(
    "cell", [Cell(function.__name__, function, gates) for function, gates in GATES.items()], ids=lambda cell: cell.name
)


@each_custom_cell
def test_custom_cell_runs_in_reference_loop_under_autocast(cell):
    layer = Recurrent(cell, 6, 9, backend="reference")
    x = make_batch(layer, [3, 3]).x
    with torch.autocast("cpu", torch.bfloat16):
        autocast_output = layer(x)[0]
    torch.testing.assert_close(autocast_output, layer(x)[0], rtol=0.05, atol=0.05)


@each_custom_cell
@pytest.mark.parametrize(("hidden_size", "readout_size", "bias"), [(5, 37, True), (32, 3, False), (67, 16, True)])
def test_custom_cell_kernels_match_reference(cell, hidden_size, readout_size, bias):
    cell.check_function()
    assert_matches_reference(Recurrent(cell, 6, hidden_size, bidirectional=True, readout_size=readout_size, bias=bias))


def test_gradients_match_torch_at_nondifferentiable_points():
    def kinks(x, r, h):
        return x[0] + h.relu() + 2 * h.abs() + 4 * h.maximum(0 * h) + 8 * F.leaky_relu(h) + h**1.5

    layer = Recurrent(register_cell("kinks", gates=1)(kinks), 2, 3)
    batch = make_batch(layer, [1])
    assert_matches_reference(layer, batch._replace(states=[torch.zeros(1, 1, 3)]))


def test_only_used_gates_have_recurrent_weights():
    assert Recurrent(Cell("partly", partly_used, 5), 2, 3).weight_hh_l0.shape == (9, 3)
    assert [name for name, _ in Recurrent("mingru", 2, 3).named_parameters()] == ["weight_ih_l0", "bias_ih_l0"]


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x, r: x[0], "at least one state"),
        (lambda x, r, h: None, "must return 1 state"),
        (lambda x, r, h: (h, h), "must return 1 state"),
        (lambda x, r, h: h > 0, "must return 1 state"),
        (lambda x, r, h: h.sum(-1, keepdim=True), "must return 1 state"),
        (lambda x, r, h: h.sin(), "uses 'sin'.*sigmoid"),
        (lambda x, r, h: F.gelu(h), "uses 'gelu'"),
        (lambda x, r, h: torch.cat([h, h]), "uses 'cat'"),
        (lambda x, r, h: h * torch.ones(3), "not a Tensor"),
        (lambda x, r, h: torch.ones(3) * h, "not a Tensor"),
        (lambda x, r, h: h if h > 0 else x[0], "use torch.where"),
        (lambda x, r, h: (h == 0) * x[0], "compare only with"),
        (lambda x, r, h: (h != x[0]) * x[0], "compare only with"),
        (lambda x, r, h: ((h > 0) + (h > 1)) * h, "adds two comparisons"),
        (lambda x, r, h: (1 - (h > 0)) * h, "bool"),
        (lambda x, r, h: torch.where(h, h, x[0]), "bool"),
        (lambda x, r, h: h.maximum(0.5), "must be Tensor"),
        (lambda x, r, h: F.softplus(h, 2), "argument"),
        (lambda x, r, h: h**0.3, "multiple of 0.5"),
        (lambda x, r, h: h.softmax(0), "dim=-1"),
        (lambda x, r, h: h * h.sum(-1), "keepdim=True"),
        (lambda x, r, h: h[:, :1], "subscriptable"),
        (lambda x, r, h: x[2], "out of range"),
        (lambda x, r, h: r[2], "out of range"),
        (lambda x, r, h: r(0, 1.0), "value must have shape"),
        (lambda x, r, h: r(0, h.mean(-1, keepdim=True)), "value must have shape"),
        (lambda x, r, h: r[0] + r(0, x[0]), "same weights"),
        (lambda x, r, h: r.readout(h), "must be hidden-sized"),
        (lambda x, r, h: x[0] + r.readout(h), "mixes"),
        (lambda x, r, h: r[0] + r(1, r.readout(h)), "differ in size"),
    ],
)
def test_register_cell_rejects_uncompilable_function_in_one_line(function, message):
    with pytest.raises(RnnhubError, match=rf"\AThe cell 'faulty' cannot be compiled: .*{message}.*\Z"):
        register_cell("faulty", gates=2)(function)
    assert "faulty" not in list_cells()


def test_register_cell_rejects_built_in_name():
    with pytest.raises(RnnhubError, match="built-in"):
        register_cell("lstm", gates=1)(lambda x, r, h: h)


def test_register_cell_redefinition_keeps_existing_layers():
    first = register_cell("mine", gates=1)(cells.elman.function)
    layer = Recurrent("mine", 2, 3)
    second = register_cell("mine", gates=1)(lambda x, r, h: x[0] + r[0])
    assert copy.deepcopy(layer).cell is first
    assert Recurrent("mine", 2, 3).cell is pickle.loads(pickle.dumps(layer)).cell is second


def test_unknown_cell_error_names_entry_point():
    with pytest.raises(RnnhubError, match="Unknown cell 'ltsm'. Did you mean 'lstm'.*'rnnhub.cells' entry point"):
        Recurrent("ltsm", 2, 3)


def test_entry_point_registers_cell(tmp_path, monkeypatch):
    (tmp_path / "leaky_cells.py").write_text(
        "from rnnhub.nn import register_cell\nleaky = register_cell('leaky', gates=1)(lambda x, r, h: h / 2 + x[0])"
    )
    (info := tmp_path / "leaky_cells-1.dist-info").mkdir()
    (info / "METADATA").write_text("Name: leaky-cells\nVersion: 1\n")
    (info / "entry_points.txt").write_text("[rnnhub.cells]\nleaky = leaky_cells:leaky\nbroken = no_such_module:cell")
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(RnnhubError, match="Did you mean 'leaky'"):
        Recurrent("leeky", 2, 3)
    assert Recurrent("leaky", 2, 3).cell.name == "leaky"
    with pytest.raises(RnnhubError, match="'broken' cannot be loaded.*no_such_module"):
        Recurrent("broken", 2, 3)
