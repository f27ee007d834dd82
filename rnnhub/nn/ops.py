"""The CRF and the fused losses as `torch.library` operators. Like `rnnhub.kernels.ops`, it is imported on demand."""

from typing import Any

import torch
from torch import Tensor
from torch.library import custom_op

from rnnhub.kernels.crf import CRFParameters
from rnnhub.kernels.lengths import check_lengths
from rnnhub.kernels.ops import differentiate_function, insert_none, make_fake_gradients, restore_autocast
from rnnhub.kernels.ops import get_autocast_dtype as get_autocast_dtype
from rnnhub.nn.crf import run_crf_method
from rnnhub.nn.ctc_loss import compute_ctc_loss
from rnnhub.nn.output_loss import compute_output_loss

# torch infers no schema for a list of strings.
_CRF_ARGUMENTS = "Tensor allowed, Tensor lengths, Tensor? tags, Tensor? spans, str method, str backend, str[]? names"


@custom_op("rnnhub::crf", mutates_args=(), schema=f"(Tensor[] inputs, {_CRF_ARGUMENTS}) -> Tensor")
def crf(inputs: list[Tensor], *arguments: Any) -> Tensor:
    """Run `run_crf_method`. `inputs` holds the emissions and the transition, start and end scores."""
    return _run_crf(inputs, *arguments)


def _run_crf(
    inputs: list[Tensor],
    allowed: Tensor,
    lengths: Tensor,
    tags: Tensor | None,
    spans: Tensor | None,
    method: Any,
    backend: Any,
    tag_names: list[str] | None,
) -> Tensor:
    emissions, transitions, start, end = inputs
    parameters, lengths = CRFParameters(transitions, start, end, allowed), check_lengths(lengths, *emissions.shape[:2])
    return run_crf_method(method, backend, parameters, tag_names, emissions, lengths, tags, spans).contiguous()


@crf.register_fake
def _make_fake_crf_output(
    inputs: list[Tensor], allowed: Tensor, lengths: Tensor, tags: Tensor, spans: Tensor, method: str, *_: Any
) -> Tensor:
    emissions = inputs[0]
    if method == "viterbi":
        return emissions.new_empty(emissions.shape[:2], dtype=torch.int64)
    if method == "span_probabilities":
        return emissions.new_empty(spans.shape[0])
    return emissions.new_empty(emissions.shape[:1] if method == "nll" else emissions.shape)


@custom_op(
    "rnnhub::crf_backward",
    mutates_args=(),
    schema=f"(Tensor[] inputs, bool[] needs_grad, Tensor d_output, {_CRF_ARGUMENTS}) -> Tensor[]",
)
def crf_backward(inputs: list[Tensor], needs_grad: list[bool], d_output: Tensor, *arguments: Any) -> list[Tensor]:
    """Return the gradients of `inputs`. The forward pass is recomputed, since each backend saves other activations."""
    return differentiate_function(lambda *leaves: [_run_crf([*leaves], *arguments)], inputs, needs_grad, [d_output])[1]


crf_backward.register_fake(lambda inputs, needs_grad, *_: make_fake_gradients(inputs, needs_grad))


def _save_crf_context(ctx: Any, inputs: tuple, output: Tensor) -> None:
    scores, allowed, lengths, tags, spans, *ctx.options = inputs
    ctx.needs_grad = [tensor.requires_grad for tensor in scores]
    ctx.save_for_backward(*scores, allowed, lengths, tags, spans)
    if spans is not None:
        ctx.mark_non_differentiable(output)


def _run_crf_backward(ctx: Any, d_output: Tensor) -> tuple:
    saved = ctx.saved_tensors
    gradients = crf_backward(list(saved[:4]), ctx.needs_grad, d_output, *saved[4:], *ctx.options)
    return insert_none(gradients, ctx.needs_grad), *[None] * 7


crf.register_autograd(_run_crf_backward, setup_context=_save_crf_context)


@custom_op("rnnhub::ctc_loss", mutates_args=())
def ctc_loss(log_probs: Tensor, lengths: Tensor, targets: Tensor, target_lengths: Tensor) -> list[Tensor]:
    """Return the result of `compute_ctc_loss`, followed by its gradient with respect to `log_probs`."""
    with torch.inference_mode(False):  # autograd rejects inference tensors, but not their copies
        log_probs, *rest = (t.clone() if t.is_inference() else t for t in (log_probs, lengths, targets, target_lengths))
    losses, gradients = differentiate_function(lambda leaf: [compute_ctc_loss(leaf, *rest)], [log_probs], [True])
    return losses + gradients


ctc_loss.register_fake(lambda log_probs, *_: [log_probs.new_empty(()), log_probs.new_empty(log_probs.shape)])


@custom_op("rnnhub::output_loss", mutates_args=())
def output_loss(
    hidden: Tensor, weight: Tensor, bias: Tensor, targets: Tensor, smoothing: float, autocast_dtype: torch.dtype | None
) -> list[Tensor]:
    """Return the result of `compute_output_loss`, followed by its gradients for `hidden`, `weight` and `bias`."""
    with restore_autocast(hidden, autocast_dtype):
        losses, gradients = differentiate_function(
            lambda x, w, b: [compute_output_loss(x, w, b, targets, smoothing)], [hidden, weight, bias], [True] * 3
        )
    return losses + gradients


@output_loss.register_fake
def _make_fake_output_loss(hidden: Tensor, weight: Tensor, bias: Tensor, *_: Any) -> list[Tensor]:
    loss = weight.new_empty((), dtype=torch.promote_types(weight.dtype, torch.float32))
    return [loss, *make_fake_gradients([hidden, weight, bias], [True] * 3)]


def _save_loss_gradients(ctx: Any, inputs: tuple, output: list[Tensor]) -> None:
    ctx.constant_count = len(inputs) - len(output[1:])
    ctx.mark_non_differentiable(*output[1:])
    ctx.save_for_backward(*output[1:])


def _scale_loss_gradients(ctx: Any, d_outputs: list[Tensor]) -> tuple[Tensor | None, ...]:
    return *(gradient * d_outputs[0] for gradient in ctx.saved_tensors), *[None] * ctx.constant_count


ctc_loss.register_autograd(_scale_loss_gradients, setup_context=_save_loss_gradients)
output_loss.register_autograd(_scale_loss_gradients, setup_context=_save_loss_gradients)
