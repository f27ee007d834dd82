"""The functions of `rnnhub.kernels.crf` on CUDA in float32, for at least one sequence and step."""

from typing import Any

import torch
from torch import Tensor
from triton import JITFunction, next_power_of_2

from rnnhub.kernels import crf as reference
from rnnhub.kernels import crf_scan
from rnnhub.kernels.crf import CRFParameters
from rnnhub.kernels.cuda import crf_loops as loops
from rnnhub.kernels.cuda import device
from rnnhub.kernels.transfer import materialize_tensor, to_device

MAX_TAGS = 256  # one program holds all the transitions

compute_span_probabilities = crf_scan.compute_span_probabilities


def compute_nll(parameters: CRFParameters, emissions: Tensor, tags: Tensor, lengths: Tensor) -> Tensor:
    tags, lengths = materialize_tensor(to_device(tags, emissions.device)), to_device(lengths, emissions.device)
    return _NLLFunction.apply(emissions, tags, lengths, *parameters.to_device(emissions.device))


def decode_viterbi(parameters: CRFParameters, emissions: Tensor, lengths: Tensor) -> Tensor:
    tape, paths = emissions.new_empty(emissions.shape), emissions.new_zeros(emissions.shape[:2], dtype=torch.int64)
    _launch_kernel(
        loops.decode_viterbi, parameters.to_device(tape.device), emissions, to_device(lengths, tape.device), tape, paths
    )
    return paths


def compute_marginals(parameters: CRFParameters, emissions: Tensor, lengths: Tensor) -> Tensor:
    if parameters.requires_gradient(emissions):
        return crf_scan.compute_marginals(parameters, emissions, lengths)
    parameters, lengths = parameters.to_device(emissions.device), to_device(lengths, emissions.device)
    tape, result = emissions.new_empty(emissions.shape), emissions.new_zeros(emissions.shape)
    _launch_kernel(loops.run_forward, parameters, emissions, lengths, tape, None, None)
    _launch_kernel(loops.run_backward, parameters, result, lengths, tape, None, None, None)
    return result


def _launch_kernel(
    kernel: JITFunction,
    parameters: CRFParameters,
    scores: Tensor,
    lengths: Tensor,
    tape: Tensor,
    *extra_arguments: Tensor | None,
) -> None:
    """Launch one program per sequence. `scores` (batch, time, tags) holds the emissions, or receives the result."""
    batch, time, tags = scores.shape
    size = max(2, next_power_of_2(tags))
    shapes = [(tags, tags), (tags,), (tags,), (tags + 1, tags + 1)]
    operands = [device.prepare_operand(tensor, *shape) for tensor, shape in zip(parameters, shapes, strict=True)]
    arguments = materialize_tensor(scores), lengths, *operands, materialize_tensor(tape)
    warps = min(max(1, size * size // 1024), 16)  # up to 32 tags, one warp needs no barrier
    device.launch_kernel(
        kernel, scores.device, (batch,), *arguments, time, *extra_arguments, tags, size, num_warps=warps
    )


class _NLLFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, emissions: Tensor, tags: Tensor, lengths: Tensor, *parameters: Tensor) -> Tensor:
        tape, losses = emissions.new_empty(emissions.shape), emissions.new_empty(len(emissions))
        _launch_kernel(loops.run_forward, CRFParameters(*parameters), emissions, lengths, tape, tags, losses)
        ctx.save_for_backward(tape, emissions, tags, lengths, *parameters)
        return losses

    @staticmethod
    def backward(ctx: Any, d_losses: Tensor) -> tuple[Tensor | None, ...]:
        tape, emissions, tags, lengths, *saved = ctx.saved_tensors
        parameters, (batch, _, tag_count) = CRFParameters(*saved), tape.shape
        if torch.is_grad_enabled():
            gradient, *scores = reference.compute_nll_gradients(parameters, emissions, tags, lengths, d_losses)
            return gradient, None, None, *scores, None
        gradient, partial_gradients = tape.new_zeros(tape.shape), tape.new_empty(batch, tag_count + 2, tag_count)
        _launch_kernel(
            loops.run_backward,
            parameters,
            gradient,
            lengths,
            tape,
            materialize_tensor(tags),
            materialize_tensor(d_losses),
            partial_gradients,
        )
        total = partial_gradients.sum(0)  # deterministic, unlike atomic additions
        return gradient, None, None, total[:-2], total[-2], total[-1], None
