"""The compiled loop against the reference loop in float64, and both against torch.nn."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from rnnhub.kernels import cudnn
from rnnhub.kernels.cpu.gemm.microkernel import BLOCK_ROWS
from rnnhub.kernels.lengths import check_lengths, make_token_mask
from rnnhub.nn import Recurrent
from tests.kernels.parity import (
    CELLS,
    assert_close,
    assert_matches_reference,
    compute_outputs_and_gradients,
    make_batch,
    make_reference_layer,
    pack_states,
    run_packed,
    unpack_states,
)

SETTINGS = {
    "ones": {"input_size": 1, "hidden_size": 1, "readout_size": 1},
    "deep": {"input_size": 5, "hidden_size": 17, "num_layers": 3, "bidirectional": True, "readout_size": 3},
    "no bias": {"input_size": 33, "hidden_size": 7, "bidirectional": True, "bias": False, "readout_size": 35},
    "multiple of vector width": {"input_size": 16, "hidden_size": 64, "num_layers": 2},
    "wider than a panel": {"input_size": 67, "hidden_size": 65},
}
BATCHES = {  # lengths, time
    "no sequences": ([], 4),
    "no steps": ([0, 0], 0),
    "all empty": ([0, 0, 0], 3),
    "one token": ([1], 1),
    "all padded": ([2, 1], 6),
    "longer than a chunk": ([2 * BLOCK_ROWS + 1, 3], None),
    "wider than a chunk": ([4, 1, 0, 3] * BLOCK_ROWS, None),
}


@pytest.mark.parametrize("settings", SETTINGS)
@pytest.mark.parametrize("cell", CELLS)
def test_layer_matches_reference_at_unaligned_sizes(cell, settings):
    assert_matches_reference(Recurrent(cell, **SETTINGS[settings]))


@pytest.mark.parametrize("shape", BATCHES)
@pytest.mark.parametrize("cell", CELLS)
def test_layer_matches_reference_for_edge_case_batches(cell, shape):
    layer = Recurrent(cell, 3, 10, bidirectional=True)
    assert_matches_reference(layer, make_batch(layer, *BATCHES[shape]))


def test_layer_uses_compiled_kernels():
    output, _ = Recurrent("lstm", 2, 3)(torch.randn(1, 4, 2))
    assert output.grad_fn.name() == "_LayerFunctionBackward"


@pytest.mark.parametrize("settings", SETTINGS)
@pytest.mark.parametrize("cell", cudnn.MODES)
def test_layer_matches_torch(cell, settings):
    layer = Recurrent(cell, **SETTINGS[settings])
    batch = make_batch(layer, [5, 1, 7, 7, 2], time=8)
    expected = compute_outputs_and_gradients(layer.to_torch().double(), batch, run_packed)
    assert_close(compute_outputs_and_gradients(layer, batch), expected)
    assert_close(compute_outputs_and_gradients(make_reference_layer(layer), batch), expected, 1e-12)


def run_on_torch_operators(layer, x, state, lengths):
    lengths = check_lengths(lengths, *x.shape[:2])
    output, final_states = cudnn.run_layer(layer.cell, x, lengths, unpack_states(state), layer.get_weights(0))
    return output, pack_states(final_states)


@pytest.mark.parametrize("bias", [True, False])
@pytest.mark.parametrize("bidirectional", [True, False])
@pytest.mark.parametrize("cell", cudnn.MODES)
def test_cudnn_path_matches_reference_on_cpu_tensors(cell, bidirectional, bias):
    layer = Recurrent(cell, 5, 7, bidirectional=bidirectional, bias=bias)
    assert_matches_reference(layer, fill_padding_with_nan(make_batch(layer, time=9)), run=run_on_torch_operators)


@pytest.mark.parametrize("cell", cudnn.MODES)
def test_cudnn_path_uses_float32_under_bfloat16_autocast(cell):
    layer = Recurrent(cell, 5, 7, bidirectional=True)
    batch = make_batch(layer)
    batch = batch._replace(x=batch.x.bfloat16())  # as from a dense layer

    def run_layer(layer, x, state, lengths):
        with torch.autocast("cpu", torch.bfloat16):
            return run_on_torch_operators(layer, x.bfloat16(), state, lengths)

    actual, expected = (
        compute_outputs_and_gradients(layer, batch, run_layer),
        compute_outputs_and_gradients(make_reference_layer(layer), batch),
    )
    assert actual["output"].dtype == torch.float32
    del actual["gradient of input"], expected["gradient of input"]  # it is rounded to bfloat16, like the input
    assert_close(actual, expected)


def fill_padding_with_nan(batch):
    valid_mask = make_token_mask(torch.tensor(batch.lengths), batch.x)
    return batch._replace(x=batch.x.where(valid_mask[..., None], torch.nan))


@st.composite
def layers_and_batches(draw, bidirectional=None):
    torch.manual_seed(draw(st.integers(0, 1000)))
    layer = Recurrent(
        draw(st.sampled_from(CELLS)),
        draw(st.integers(1, 20)),
        draw(st.integers(1, 70)),
        draw(st.integers(1, 2)),
        bidirectional=draw(st.booleans()) if bidirectional is None else bidirectional,
        bias=draw(st.booleans()),
        readout_size=draw(st.integers(1, 40)),
        backend=draw(st.sampled_from(["auto", "auto", "reference"])),
    )
    lengths = draw(st.lists(st.integers(0, 9), min_size=1, max_size=14))
    return layer, make_batch(layer, lengths, max(lengths) + draw(st.integers(0, 2)))


@given(layers_and_batches())
def test_layer_matches_reference_for_random_shapes(case):
    assert_matches_reference(*case)


@given(layers_and_batches(), st.data())
def test_layer_row_is_independent_of_batch_and_order(case, data):
    layer, (x, states, lengths) = case
    rows = data.draw(st.lists(st.sampled_from(range(len(x))), min_size=1, unique=True))
    output, final_state = layer(x, pack_states(states), lengths=lengths)
    subset_result = layer(
        x[rows], pack_states([state[:, rows] for state in states]), lengths=[lengths[row] for row in rows]
    )
    torch.testing.assert_close(
        subset_result, (output[rows], pack_states([state[:, rows] for state in unpack_states(final_state)]))
    )


@given(layers_and_batches())
def test_layer_ignores_padding_and_outputs_zeros(case):
    layer, batch = case
    actual = compute_outputs_and_gradients(layer, fill_padding_with_nan(batch))
    assert_close(actual, compute_outputs_and_gradients(layer, batch), tolerance=0)
    padding = ~make_token_mask(torch.tensor(batch.lengths), batch.x)
    assert not actual["output"][padding].any()
    assert not actual["gradient of input"][padding].any()


@given(layers_and_batches(bidirectional=False), st.integers(1, 4))
def test_layer_chunks_with_state_equal_whole_sequence(case, chunk_size):
    layer, (x, states, lengths) = case
    state, outputs = pack_states(states), []
    expected = layer(x, state, lengths=lengths)
    for index, chunk in enumerate(x.split(chunk_size, dim=1)):
        chunk_lengths = (torch.tensor(lengths) - index * chunk_size).clamp(0, chunk.shape[1])
        output, state = layer(chunk, state, lengths=chunk_lengths)
        outputs.append(output)
    torch.testing.assert_close((torch.cat(outputs, dim=1), state), expected)


@pytest.mark.parametrize("cell", CELLS)
def test_layer_confines_nan_to_its_sequence(cell):
    x = torch.randn(3, 4, 5)
    x[1, 2, 0] = torch.nan
    expected_nan_mask = torch.zeros(3, 4, 7, dtype=torch.bool)
    expected_nan_mask[1, 2:] = True
    assert torch.equal(Recurrent(cell, 5, 7)(x)[0].isnan(), expected_nan_mask)


@pytest.mark.parametrize("cell", CELLS)
def test_layer_matches_reference_with_saturated_gates(cell):
    layer = Recurrent(cell, 5, 7)
    batch = make_batch(layer)
    batch = batch._replace(x=batch.x * 300, states=[state * 0 for state in batch.states])
    assert_matches_reference(layer, batch, 2e-3)
