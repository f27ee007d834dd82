import pytest
import torch
import torch.nn.functional as F
from torch import nn

from rnnhub import RnnhubError
from rnnhub.kernels.compiler.cell import Cell
from rnnhub.kernels.lengths import make_token_mask
from rnnhub.nn import Recurrent
from rnnhub.nn.embedding import Embedding
from rnnhub.nn.regularizers import SequenceNorm, sample_dropout
from tests.kernels.parity import assert_close, assert_matches_reference, compute_outputs_and_gradients, make_batch

PASS_THROUGH = Cell("pass-through", lambda x, r, h: x[0], gates=1)


@pytest.mark.parametrize("locked", [False, True])
def test_dropout_applies_between_layers(locked):
    layer = Recurrent(PASS_THROUGH, 50, 50, 2, bias=False, dropout=0.25, locked_dropout=locked)
    for weight in layer.parameters():
        nn.init.eye_(weight)
    x = torch.ones(40, 6, 50)
    output, state = layer(x)
    assert (state[0] == 1).all()  # the first layer received its input without dropout
    assert output.unique().tolist() == pytest.approx([0, 1 / 0.75])
    assert output.mean().item() == pytest.approx(1, abs=0.05)
    assert (output == output[:, :1]).all() == locked
    assert not torch.equal(output[0], output[1])
    assert torch.equal(layer.eval()(x)[0], x)


def test_weight_dropout_applies_one_mask_to_recurrent_weights():
    layer = Recurrent("lstm", 5, 7, weight_dropout=0.5)
    reference, batch, weight = Recurrent("lstm", 5, 7), make_batch(layer), layer.weight_hh_l0
    reference.load_state_dict(layer.state_dict())
    assert_close(
        compute_outputs_and_gradients(layer.eval(), batch), compute_outputs_and_gradients(reference, batch), tolerance=0
    )

    actual = compute_outputs_and_gradients(layer.train(), batch)
    assert layer.weight_hh_l0 is weight
    assert torch.equal(weight, reference.weight_hh_l0)
    scale = 2 * (actual["gradient of weight_hh_l0"] != 0)
    assert scale.float().mean().item() == pytest.approx(1, abs=0.2)
    reference.weight_hh_l0.detach().mul_(scale)
    expected = compute_outputs_and_gradients(reference, batch)
    expected["gradient of weight_hh_l0"] *= scale
    assert_close(actual, expected)


@torch.no_grad()
def test_weight_dropout_samples_new_mask_per_call():
    layer, x = Recurrent("gru", 5, 7, weight_dropout=0.5), torch.randn(2, 4, 5)
    assert not torch.equal(layer(x)[0], layer(x)[0])


def test_weight_dropout_ignores_cell_without_recurrent_weights():
    assert_matches_reference(Recurrent("mingru", 5, 7, weight_dropout=0.5))


@pytest.mark.parametrize("rate", [0, 0.25, 1])
def test_embedding_dropout_zeroes_all_occurrences_of_token(rate):
    embedding, ids = Embedding(1000, 3, rate), torch.arange(1000).repeat(2, 1)
    vectors = embedding(ids)
    keep_mask = vectors[0].any(dim=-1)
    assert keep_mask.float().mean().item() == pytest.approx(1 - rate, abs=0.05)
    assert torch.equal(vectors[0], vectors[1])
    torch.testing.assert_close(vectors[0, keep_mask] * (1 - rate), embedding.weight[keep_mask])
    assert torch.equal(embedding.eval()(ids[0]), embedding.weight)


def test_embedding_rejects_dropout_above_one():
    with pytest.raises(RnnhubError, match="between 0 and 1"):
        Embedding(4, 3, dropout=2)


@pytest.mark.parametrize(("norm_type", "reference"), [("batch", nn.BatchNorm1d), ("layer", nn.LayerNorm)])
def test_sequence_norm_ignores_padding(norm_type, reference):
    norm, reference, lengths = SequenceNorm(norm_type, 5), reference(5), torch.tensor([4, 0, 2])
    x = torch.randn(3, 6, 5) + 3
    valid_mask = make_token_mask(lengths, x)
    x[~valid_mask] = torch.nan
    for training in (True, False):
        output = norm.train(training)(x, lengths)
        torch.testing.assert_close(output[valid_mask], reference.train(training)(x[valid_mask]))
        assert not output[~valid_mask].any()
    torch.testing.assert_close(norm.norm.state_dict(), reference.state_dict())


@pytest.mark.parametrize("lengths", [[0, 0], [0, 1]])
def test_batch_norm_uses_running_statistics_below_two_tokens(lengths):
    layer = Recurrent("gru", 5, 7, norm="batch")
    batch = make_batch(layer, lengths, time=2)
    assert_close(compute_outputs_and_gradients(layer, batch), compute_outputs_and_gradients(layer.eval(), batch))
    assert layer.norms[0].norm.num_batches_tracked == 0


@pytest.mark.parametrize("position", ["input", "output"])
def test_norm_position_selects_input_or_output(position):
    layer, reference, x = (
        Recurrent("gru", 5, 7, norm="layer", norm_position=position),
        Recurrent("gru", 5, 7),
        torch.randn(2, 4, 5),
    )
    reference.load_state_dict(layer.state_dict(), strict=False)
    output, state = reference(F.layer_norm(x, [5]) if position == "input" else x)
    torch.testing.assert_close(layer(x), (output if position == "input" else F.layer_norm(output, [7]), state))


@pytest.mark.parametrize("position", ["input", "output"])
@pytest.mark.parametrize("norm_type", ["batch", "layer"])
def test_normalized_stack_ignores_extra_padding(norm_type, position):
    layer = Recurrent("lstm", 5, 7, 2, bidirectional=True, norm=norm_type, norm_position=position)

    def run_padded(layer, x, state, lengths):
        output, state = layer(F.pad(x, (0, 0, 0, 3), value=torch.nan), state, lengths=lengths)
        return output[:, :-3], state

    assert_matches_reference(layer, run=run_padded)


@pytest.mark.parametrize("position", ["input", "output"])
@pytest.mark.parametrize("norm_type", ["batch", "layer"])
def test_normalization_runs_under_autocast(norm_type, position):
    layer, x = Recurrent("gru", 5, 7, norm=norm_type, norm_position=position), torch.randn(3, 4, 5)
    with torch.autocast("cpu", torch.bfloat16):
        actual = layer(x.bfloat16(), lengths=[4, 0, 3])
    torch.testing.assert_close(actual, layer(x, lengths=[4, 0, 3]), rtol=0, atol=0.05)


@pytest.mark.parametrize("rate", [0.0, 0.05, 0.5, 0.999, 1.0])
def test_sample_dropout_matches_rate_in_each_column(rate):
    dropped = sample_dropout(torch.ones(40_001, 4), rate)
    torch.testing.assert_close((dropped == 0).float().mean(0), torch.full((4,), rate), rtol=0, atol=0.01)
    torch.testing.assert_close(dropped[dropped != 0] * (1 - rate), torch.ones(dropped.count_nonzero()))
