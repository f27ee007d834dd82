import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

from rnnhub.data.loading.dataset import pad_sequences
from rnnhub.nn.ctc_loss import compute_ctc_loss


def assert_matches_torch(logits, lengths, targets, compiled):
    logits, (targets, target_lengths) = logits.requires_grad_(), pad_sequences(targets)
    actual = compute_ctc_loss(logits.log_softmax(2), lengths, targets, target_lengths)
    float64_log_probs = logits.double().log_softmax(2).transpose(0, 1)
    expected = F.ctc_loss(float64_log_probs, targets, lengths, target_lengths, reduction="sum")
    assert ("PrecomputedLoss" in actual.grad_fn.name()) == compiled
    assert actual.item() == pytest.approx(expected.item(), rel=1e-5, abs=1e-5)
    gradients = (torch.autograd.grad(3 * loss, logits)[0] for loss in (actual, expected))
    torch.testing.assert_close(*gradients, rtol=0, atol=1e-5 if compiled else 1e-2)


@given(st.lists(st.tuples(st.lists(st.integers(1, 3), max_size=6), st.integers(0, 5)), min_size=1, max_size=4))
def test_ctc_loss_matches_torch_down_to_minimum_frame_count(rows):
    min_lengths = [len(ids) + sum(map(int.__eq__, ids, ids[1:])) for ids, _ in rows]
    lengths = torch.tensor(
        [max(1, min_length + extra_frames) for min_length, (_, extra_frames) in zip(min_lengths, rows, strict=True)]
    )
    assert_matches_torch(3 * torch.randn(len(rows), lengths.max(), 4), lengths, [ids for ids, _ in rows], compiled=True)


@pytest.mark.parametrize(("blank_bias", "compiled"), [(0, True), (15, False)])
def test_ctc_loss_matches_torch_beyond_float64_range(blank_bias, compiled):
    logits = torch.randn(1, 400, 29)
    logits[..., 0] += blank_bias
    assert_matches_torch(logits, torch.tensor([400]), [torch.randint(1, 29, (150,)).tolist()], compiled)
