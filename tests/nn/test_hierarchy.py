from typing import get_args

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from rnnhub import RnnhubError
from rnnhub.nn import Recurrent, list_cells
from rnnhub.nn.hierarchy import Hierarchy, fixed_segments
from rnnhub.nn.pooling import Pooling, PoolingType

# The long segment and the many short ones fall into different groups.
ROWS = [[3, 1, 4], [], [150, 2], [1], [2, 5, 1, 1, 3, 2]]
SEGMENTS = torch.tensor([row + [0] * (6 - len(row)) for row in ROWS])


def make_modules(cell="gru", within="attention", across="attention", **settings):
    lower = Recurrent(cell, 3, 4, **{"bidirectional": True} | settings)
    return Hierarchy(lower, across), lower, Pooling(within, lower.output_size, lower.bidirectional)


def make_inputs():
    """Return random inputs with NaN at padding."""
    x = torch.randn(len(ROWS), 155, 3) / 10
    x[torch.arange(155) >= SEGMENTS.sum(1, keepdim=True)] = torch.nan
    return x.requires_grad_()


def pool_steps(pooling, steps):
    """Return the pooled vector of `steps` (time, size), and each step's attention weight."""
    if pooling.kind == "attention":
        attention_weights = pooling.scorer(steps)[:, 0].softmax(0)
        return attention_weights @ steps, attention_weights
    last = torch.cat([steps[-1, :4], steps[0, 4:]])
    return {"last": last, "max": steps.amax(0), "mean": steps.mean(0)}[pooling.kind], None


def run_reference(hierarchy, lower, pooling, sequence, lengths, convert_layer=lambda layer: layer):
    """Encode each segment separately. Return the vector, the segment attention and the attention within segments."""
    segments = sequence[: sum(lengths)].split(lengths)
    vectors, within = zip(
        *(pool_steps(pooling, convert_layer(lower)(segment[None])[0][0]) for segment in segments), strict=True
    )
    vectors = torch.stack(vectors)
    return *pool_steps(hierarchy.pooling, vectors + convert_layer(hierarchy.rnn)(vectors[None])[0][0]), within


@pytest.mark.parametrize("across", get_args(PoolingType))
@pytest.mark.parametrize("within", get_args(PoolingType))
def test_hierarchy_matches_torch_layers_per_segment(within, across):
    (hierarchy, *lower_modules), x = make_modules("lstm", within, across, num_layers=2), make_inputs()
    expected = torch.stack(
        [
            run_reference(hierarchy, *lower_modules, sequence, row, Recurrent.to_torch)[0] if row else torch.zeros(8)
            for sequence, row in zip(x, ROWS, strict=True)
        ]
    )
    result, upstream = hierarchy(*lower_modules, x, SEGMENTS), torch.randn(len(ROWS), 8)
    torch.testing.assert_close(result, expected)
    torch.testing.assert_close(*(torch.autograd.grad(output, x, upstream) for output in (result, expected)))


@pytest.mark.parametrize("cell", list_cells())
def test_hierarchy_matches_per_sequence_reference_for_each_cell(cell):
    modules, x = make_modules(cell, bidirectional=cell != "gru", norm="layer"), make_inputs()
    (hierarchy, *lower_modules), weights = modules, [weight for module in modules for weight in module.parameters()]
    result = hierarchy(*lower_modules, x, SEGMENTS.tolist())[[0, 2, 3, 4]]
    expected = torch.stack(
        [run_reference(*modules, sequence, row)[0] for sequence, row in zip(x, ROWS, strict=True) if row]
    )
    upstream = torch.randn_like(result)
    torch.testing.assert_close(
        *([output, *torch.autograd.grad(output, weights, upstream)] for output in (result, expected)),
        atol=1e-3,
        rtol=1e-3,
    )


@torch.no_grad()
def test_step_attention_is_scaled_by_segment_attention():
    (hierarchy, *lower_modules), x = make_modules(), make_inputs()
    steps, segments = torch.zeros(x.shape[:2]), torch.zeros(SEGMENTS.shape)
    for index, row in enumerate(ROWS):
        if row:
            _, segments[index, : len(row)], within = run_reference(hierarchy, *lower_modules, x[index], row)
            steps[index, : sum(row)] = torch.cat([*map(torch.mul, segments[index], within)])
    torch.testing.assert_close(hierarchy.segment_attention(*lower_modules, x, SEGMENTS), segments)
    torch.testing.assert_close(hierarchy.compute_step_attention(*lower_modules, x, SEGMENTS), steps)


def test_hierarchy_does_not_pad_to_longest_segment():
    (hierarchy, lower, pooling), call_sizes = make_modules(), []
    lower.register_forward_pre_hook(lambda _, inputs: call_sizes.append(inputs[0].shape[:2].numel()))
    hierarchy(lower, pooling, torch.randn(1, 8000, 3), [[2] * 1000 + [5000] + [10] * 100])
    assert len(call_sizes) <= 3
    assert sum(call_sizes) < 1.1 * 8000


@pytest.mark.parametrize("row_count", [0, 2])
def test_hierarchy_returns_zero_gradients_for_empty_input(row_count):
    modules = make_modules(dropout=0.5)
    result = modules[0](*modules[1:], torch.zeros(row_count, 1, 3), fixed_segments([0] * row_count, 4))
    result.sum().backward()
    assert torch.equal(result, torch.zeros(row_count, 8))
    assert all(torch.equal(w.grad, torch.zeros_like(w)) for module in modules for w in module.parameters())


def test_hierarchy_applies_dropout_only_in_training():
    (hierarchy, *lower_modules), x = make_modules(dropout=0.5, locked_dropout=True), make_inputs()
    assert 0.2 < (hierarchy(*lower_modules, x, SEGMENTS)[2:] == 0).float().mean() < 0.8
    assert hierarchy.eval()(*lower_modules, x, SEGMENTS)[2:].all()


def test_hierarchy_runs_under_autocast():
    (hierarchy, *lower_modules), x = make_modules(), make_inputs()
    with torch.autocast("cpu", torch.bfloat16):
        result, attention_weights = (
            hierarchy(*lower_modules, x, SEGMENTS),
            hierarchy.compute_step_attention(*lower_modules, x, SEGMENTS),
        )
    torch.testing.assert_close(result.float(), hierarchy(*lower_modules, x, SEGMENTS), atol=0.02, rtol=0)
    assert attention_weights.sum(1).tolist() == pytest.approx([1, 0, 1, 1, 1], abs=0.02)


@given(lengths=st.lists(st.integers(0, 30), max_size=4), size=st.integers(1, 40))
def test_fixed_segments_match_sequence_chunks(lengths, size):
    chunks = [[len(range(length)[start : start + size]) for start in range(0, length, size)] for length in lengths]
    assert [[*filter(None, row)] for row in fixed_segments(lengths, size).tolist()] == chunks


@pytest.mark.parametrize(
    ("segments", "message"),
    [
        ([2, 3], r"shape \(2, segments\).*got torch.int64 of shape \(2,\)"),
        ([[2, 3], [1]], r"shape \(2, segments\)"),
        ([[2.5], [1]], "must be integers"),
        ([[2, 0, 1], [1, 1, 1]], "zeros only at the end"),
        ([[3, -1], [1, 1]], "none negative"),
        ([[3, 3], [1, 1]], "add up to 6 steps, but 5 are given"),
    ],
)
def test_hierarchy_rejects_invalid_segments(segments, message):
    hierarchy, *lower_modules = make_modules()
    with pytest.raises(RnnhubError, match=message):
        hierarchy(*lower_modules, torch.zeros(2, 5, 3), segments)


def test_fixed_segments_rejects_zero_size():
    with pytest.raises(RnnhubError, match="positive integer; got 0"):
        fixed_segments([3], 0)
