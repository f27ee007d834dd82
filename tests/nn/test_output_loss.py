import pytest
import torch
import torch.nn.functional as F
from torch.utils._python_dispatch import TorchDispatchMode

from rnnhub.nn import output_loss as module
from rnnhub.nn.output_loss import compute_output_loss, compute_token_losses


@pytest.fixture(autouse=True)
def small_chunks(monkeypatch):
    monkeypatch.setattr(module, "CHUNK_LOGITS", 4 * 50)


def make_inputs(batch_size=3, time=7, dtype=torch.float64):
    operands = [
        torch.randn(shape, dtype=dtype, requires_grad=True) for shape in [(batch_size, time, 5), (50, 5), (50,)]
    ]
    return operands, torch.randint(50, (batch_size, time))


def compute_reference_loss(operands, targets, smoothing, reduction="sum"):
    logits = F.linear(*operands).flatten(0, 1)
    return F.cross_entropy(logits, targets.flatten(), reduction=reduction, label_smoothing=smoothing)


def compute_gradients(loss, operands):
    return loss, *torch.autograd.grad(0.3 * loss, [tensor for tensor in operands if tensor.requires_grad])


@pytest.mark.parametrize("frozen", [False, True])
@pytest.mark.parametrize("smoothing", [0.0, 0.1])
@pytest.mark.parametrize("batch_size", [0, 1, 3])
def test_output_loss_matches_cross_entropy(batch_size, smoothing, frozen):
    operands, targets = make_inputs(batch_size)
    operands[1].requires_grad_(not frozen)
    expected = compute_gradients(compute_reference_loss(operands, targets, smoothing), operands)
    torch.testing.assert_close(
        compute_gradients(compute_output_loss(*operands, targets, smoothing), operands), expected
    )
    token_losses = compute_reference_loss(operands, targets, smoothing, "none").view_as(targets)
    torch.testing.assert_close(compute_token_losses(*operands, targets, smoothing), token_losses)
    with torch.no_grad():
        torch.testing.assert_close(compute_output_loss(*operands, targets, smoothing), expected[0])


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_output_loss_and_gradients_are_float32_under_autocast(dtype):
    operands, targets = make_inputs(dtype=torch.float32)
    with torch.autocast("cpu", dtype):
        loss = compute_output_loss(*operands, targets, 0.1)
    expected = compute_gradients(compute_reference_loss(operands, targets, 0.1), operands)
    torch.testing.assert_close(compute_gradients(loss, operands), expected, rtol=0.02, atol=0.02)


def test_output_loss_never_allocates_full_logits():
    sizes = []

    class SizeRecorder(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            result = function(*args, **kwargs or {})
            sizes.append(result.numel() if isinstance(result, torch.Tensor) else 0)
            return result

    operands, targets = make_inputs(8, 20)
    with SizeRecorder():
        compute_output_loss(*operands, targets).backward()
    assert max(sizes) == operands[0].numel()
