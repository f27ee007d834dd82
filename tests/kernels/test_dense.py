"""The compiled matrix product, cross-entropy and linear layer, against float64."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import example, given
from hypothesis import strategies as st

from rnnhub.kernels import dense as reference_dense
from rnnhub.kernels.cpu import dense
from rnnhub.kernels.cpu.gemm import bfloat16
from rnnhub.kernels.cpu.gemm.blocked_gemm import MAX_BLOCK_COLUMNS, MAX_BLOCK_DEPTH, MAX_BLOCK_ROWS
from rnnhub.nn import Recurrent
from rnnhub.nn.linear import Linear
from tests.kernels.parity import CELLS, assert_close, compute_outputs_and_gradients, make_batch, use_threads

sizes, flags = st.integers(0, 70), st.booleans()
MULTI_BLOCK_SHAPE = MAX_BLOCK_ROWS + 7, MAX_BLOCK_COLUMNS + 67, 2 * MAX_BLOCK_DEPTH + 3
NONSMOOTH_CELLS = (
    "elman-relu",
    "irnn",
    "slstm",
)  # rounding can switch the branch of a ReLU or maximum, and its gradient


def make_matrix(row_count, column_count, transposed=False):
    return torch.randn(column_count, row_count).T if transposed else torch.randn(row_count, column_count)


def round_operand(tensor, use_bfloat16):
    return (tensor.bfloat16() if use_bfloat16 and bfloat16.IS_SUPPORTED else tensor).double()


def use_autocast(enabled=True):
    return torch.autocast("cpu", torch.bfloat16, enabled=enabled)


@given(st.tuples(sizes, sizes, sizes), flags, flags, flags, flags)
@example(MULTI_BLOCK_SHAPE, False, True, True, True)
@example(MULTI_BLOCK_SHAPE, True, False, False, True)
@example(MULTI_BLOCK_SHAPE, True, True, True, False)
@example(MULTI_BLOCK_SHAPE, False, False, False, False)
def test_multiply_matrices_matches_float64(shape, left_transposed, right_transposed, with_bias, use_bfloat16):
    row_count, column_count, depth = shape
    left, right = make_matrix(row_count, depth, left_transposed), make_matrix(depth, column_count, right_transposed)
    bias = torch.randn(column_count) * with_bias
    with use_autocast(use_bfloat16), use_threads(3):
        actual = dense.multiply_matrices(left, right, bias if with_bias else None)
    assert_close(
        {"product": actual}, {"product": round_operand(left, use_bfloat16) @ round_operand(right, use_bfloat16) + bias}
    )


@given(st.tuples(sizes, sizes, sizes), flags)
@example(MULTI_BLOCK_SHAPE, True)
@example(MULTI_BLOCK_SHAPE, False)
@example((1, 0, 1), False)
def test_accumulate_gradients_adds_to_existing_values(shape, use_bfloat16):
    output_size, size, row_count = shape
    d_output, inputs = make_matrix(row_count, output_size), make_matrix(row_count, size)
    actual = {"weight": make_matrix(output_size, size), "bias": torch.randn(output_size)}
    expected = {
        "weight": actual["weight"] + round_operand(d_output.T, use_bfloat16) @ round_operand(inputs, use_bfloat16),
        "bias": actual["bias"] + d_output.double().sum(0),
    }
    with use_autocast(use_bfloat16), use_threads(2):
        dense.accumulate_gradients(*actual.values(), d_output, inputs)
    assert_close(actual, expected)


@pytest.mark.parametrize("use_bfloat16", [False, True])
def test_multiply_matrices_row_is_independent_of_batch_and_threads(use_bfloat16):
    left, right = make_matrix(200, 600), make_matrix(600, 300)
    with use_autocast(use_bfloat16):
        with use_threads(4):
            full_product = dense.multiply_matrices(left, right)
        with use_threads(1):
            assert torch.equal(dense.multiply_matrices(left[17:20], right), full_product[17:20])


@pytest.mark.parametrize("implementation", [reference_dense, dense])
@given(st.integers(0, 9), st.integers(1, 100), st.sampled_from([0.0, 0.2]), st.sampled_from([1, 100]))
def test_cross_entropy_matches_torch(implementation, row_count, class_count, smoothing, scale):
    logits = make_matrix(row_count, class_count) * scale
    targets = torch.randint(class_count, (row_count,))
    float64_logits = logits.double().requires_grad_()
    losses = F.cross_entropy(float64_logits, targets, reduction="none", label_smoothing=smoothing)
    expected = {"losses": losses.detach(), "gradient": torch.autograd.grad(losses.sum(), float64_logits)[0]}
    assert_close(
        {"losses": implementation.compute_cross_entropy(logits, targets, smoothing), "gradient": logits}, expected
    )


@pytest.mark.parametrize("index", [3, 36])
@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_cross_entropy_propagates_non_finite_logit(index, value):
    logits = make_matrix(2, 37)
    logits[1, index] = value
    assert dense.compute_cross_entropy(logits, torch.tensor([0, 0]), 0.0).isfinite().tolist() == [True, False]


@pytest.mark.parametrize("target", [-1, 5])
def test_cross_entropy_rejects_out_of_range_target(target):
    with pytest.raises(IndexError):
        dense.compute_cross_entropy(make_matrix(2, 5), torch.tensor([0, target]), 0.0)


@pytest.mark.parametrize("bias", [False, True])
@pytest.mark.parametrize("create_graph", [False, True])
def test_linear_equals_torch(bias, create_graph):
    layer, x, upstream = Linear(300, 200, bias), torch.randn(9, 20, 300, requires_grad=True), torch.randn(9, 20, 200)

    def compute_results(y):
        gradients = torch.autograd.grad(y, [x, *layer.parameters()], upstream, create_graph=create_graph)
        second_derivatives = torch.autograd.grad(gradients[0].square().sum(), layer.weight) if create_graph else ()
        return dict(enumerate([y, *gradients, *second_derivatives]))

    assert "_Linear" in layer(x).grad_fn.next_functions[0][0].name()
    assert_close(compute_results(layer(x)), compute_results(F.linear(x, layer.weight, layer.bias)))


@pytest.mark.skipif(not bfloat16.IS_SUPPORTED, reason="needs a processor with bfloat16")
@pytest.mark.parametrize("lengths", [[9, 4], [6, 0, 3] * 20])  # threads split each product, or the batch
@pytest.mark.parametrize("cell", [cell for cell in CELLS if cell not in NONSMOOTH_CELLS])
def test_layer_in_bfloat16_is_close_to_float32(cell, lengths):
    layer = Recurrent(cell, 77, 371)
    batch = make_batch(layer, lengths)
    with torch.no_grad():
        float32_output = layer(batch.x)[0]
    with use_autocast(), use_threads(2):
        actual = compute_outputs_and_gradients(layer, batch)
        with torch.no_grad():
            assert not torch.equal(layer(batch.x)[0], float32_output)
    assert_close(actual, compute_outputs_and_gradients(layer, batch), 0.02)
    with torch.no_grad():
        assert torch.equal(
            layer(batch.x)[0], float32_output
        )  # the packed weights of each precision are cached separately


@given(st.integers(0, 9), st.integers(1, 100), st.integers(1, 100))
def test_find_top_k_matches_reference(row_count, class_count, count):
    logits = make_matrix(row_count, class_count)
    torch.testing.assert_close(
        *(implementation.find_top_k(logits, min(count, class_count)) for implementation in (dense, reference_dense))
    )
