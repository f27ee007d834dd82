"""The fused losses under `torch.compile` in inference mode, which Lightning uses for validation."""

import torch
import torch.nn.functional as F

from rnnhub.nn.ctc_loss import compute_ctc_loss
from rnnhub.nn.output_loss import compute_output_loss


@torch.inference_mode()
def test_compiled_ctc_loss_matches_torch_in_inference_mode():
    log_probs, targets = torch.randn(2, 5, 3).log_softmax(2), torch.tensor([[1, 2], [2, 0]])
    lengths, target_lengths = torch.tensor([5, 3]), torch.tensor([2, 1])
    compiled = torch.compile(compute_ctc_loss, fullgraph=True, backend="aot_eager")
    expected = F.ctc_loss(log_probs.transpose(0, 1), targets, lengths, target_lengths, reduction="sum")
    torch.testing.assert_close(compiled(log_probs, lengths, targets, target_lengths), expected)


@torch.inference_mode()
def test_compiled_output_loss_matches_torch_in_inference_mode():
    hidden, weight, bias, targets = torch.randn(4, 5), torch.randn(7, 5), torch.randn(7), torch.tensor([1, 6, 0, 1])
    compiled = torch.compile(compute_output_loss, fullgraph=True, backend="aot_eager")
    expected = F.cross_entropy(F.linear(hidden, weight, bias), targets, reduction="sum")
    torch.testing.assert_close(compiled(hidden, weight, bias, targets), expected)
