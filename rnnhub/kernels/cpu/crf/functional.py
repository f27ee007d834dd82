"""The functions of `rnnhub.kernels.crf` on the CPU in float32, by the compiled loops or the block algorithm."""

from typing import Any

import torch
from torch import Tensor

from rnnhub.kernels import crf as reference
from rnnhub.kernels.cpu.crf import blocks as crf_blocks
from rnnhub.kernels.cpu.crf import loops
from rnnhub.kernels.cpu.crf.job import TAPE_PARTS, CRFJob, get_workspace_size
from rnnhub.kernels.cpu.gemm.microkernel import round_up
from rnnhub.kernels.cpu.jobs import FLOAT_BYTES, Kernel, choose_thread_count, get_address
from rnnhub.kernels.cpu.memory import allocate_pooled_tensor, allocate_tensor
from rnnhub.kernels.cpu.simd import LANES
from rnnhub.kernels.crf import CRFParameters
from rnnhub.kernels.transfer import materialize_tensor

STEP_OVERHEAD = 500  # a step's fixed cost, in multiplications


def compute_nll(parameters: CRFParameters, emissions: Tensor, tags: Tensor, lengths: Tensor) -> Tensor:
    if blocks := crf_blocks.factorize_transitions(parameters, emissions):
        return crf_blocks.compute_nll(blocks, parameters, emissions, tags, lengths)
    if parameters.requires_gradient(emissions):
        return _NLLFunction.apply((parameters, tags, lengths), emissions, *parameters[:3])
    return _run_nll_forward(parameters, emissions, tags, lengths)[0]


def decode_viterbi(parameters: CRFParameters, emissions: Tensor, lengths: Tensor) -> Tensor:
    if blocks := crf_blocks.factorize_transitions(parameters, emissions):
        return crf_blocks.decode_viterbi(blocks, emissions, lengths)
    launcher = _BatchLauncher(parameters, emissions, lengths)
    paths = torch.empty(launcher.size, launcher.time, dtype=torch.int64, device="cpu")
    launcher.launch_kernel(loops.decode_viterbi, paths=paths.data_ptr())
    return paths


def compute_marginals(parameters: CRFParameters, emissions: Tensor, lengths: Tensor) -> Tensor:
    if parameters.requires_gradient(emissions):
        return reference.compute_marginals(parameters, emissions, lengths)
    if blocks := crf_blocks.factorize_transitions(parameters, emissions):
        return crf_blocks.compute_marginals(blocks, emissions, lengths)
    return _compute_posteriors(_BatchLauncher(parameters, emissions, lengths))


def compute_span_probabilities(
    parameters: CRFParameters, emissions: Tensor, tags: Tensor, lengths: Tensor, spans: Tensor
) -> Tensor:
    if blocks := crf_blocks.factorize_transitions(parameters, emissions):
        return crf_blocks.compute_span_probabilities(blocks, emissions, tags, lengths, spans)
    launcher, count = _BatchLauncher(parameters, emissions, lengths), spans.shape[0]
    probabilities = allocate_tensor(count)
    if count:
        _compute_posteriors(
            launcher,
            paths=launcher.get_tags_address(tags),
            span_count=count,
            spans=get_address(spans, count, 3, dtype=torch.int64),
            span_probabilities=probabilities.data_ptr(),
        )
    return probabilities


class _BatchLauncher:
    """The launcher of the CRF kernels for one batch. It keeps float32 inputs alive, and splits rows among threads."""

    def __init__(self, parameters: CRFParameters, emissions: Tensor, lengths: Tensor) -> None:
        self.size, self.time, self.tags = size, time, tags = emissions.shape
        self.pitch = round_up(tags, LANES)
        self.tape_size = size * TAPE_PARTS * time * self.pitch
        self.thread_count = max(1, min(size, choose_thread_count(size * time * (tags * self.pitch + STEP_OVERHEAD))))
        self._float_inputs = emissions, transitions, start, end = [
            _to_float32(tensor) for tensor in (emissions, *parameters[:3])
        ]
        self._inputs = (
            get_address(emissions, size, time, tags),
            get_address(lengths, size, dtype=torch.int64),
            get_address(transitions, tags, tags),
            get_address(start, tags),
            get_address(end, tags),
            get_address(parameters.allowed, tags + 1, tags + 1, dtype=torch.bool),
        )

    def get_tags_address(self, tags: Tensor) -> int:
        return get_address(tags, self.size, self.time, dtype=torch.int64)

    def launch_kernel(self, kernel: Kernel, **fields: int) -> None:
        workspace_size = get_workspace_size(self.time, self.pitch)
        workspace = allocate_pooled_tensor(self.thread_count * workspace_size)
        common = (self.thread_count, self.size, self.time, self.tags, self.pitch, *self._inputs)
        jobs = [
            CRFJob(i, workspace.data_ptr() + FLOAT_BYTES * i * workspace_size, *common, **fields)
            for i in range(self.thread_count)
        ]
        kernel(jobs, self.thread_count)


def _to_float32(tensor: Tensor) -> Tensor:
    return materialize_tensor(tensor if tensor.dtype is torch.float32 else tensor.float())


def _compute_posteriors(launcher: _BatchLauncher, **fields: int) -> Tensor:
    tape = allocate_pooled_tensor(launcher.tape_size)
    result = allocate_tensor(launcher.size, launcher.time, launcher.tags)
    launcher.launch_kernel(loops.compute_posteriors, tape=tape.data_ptr(), marginals=result.data_ptr(), **fields)
    return result


def _run_nll_forward(
    parameters: CRFParameters, emissions: Tensor, tags: Tensor, lengths: Tensor
) -> tuple[Tensor, Tensor]:
    """Return the losses (batch,) and the tape for the backward pass."""
    launcher = _BatchLauncher(parameters, emissions, lengths)
    losses, tape = allocate_tensor(launcher.size), allocate_pooled_tensor(launcher.tape_size)
    launcher.launch_kernel(
        loops.compute_nll, paths=launcher.get_tags_address(tags), tape=tape.data_ptr(), losses=losses.data_ptr()
    )
    return losses, tape


class _NLLFunction(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, validated_inputs: tuple[CRFParameters, Tensor, Tensor], emissions: Tensor, *scores: Tensor
    ) -> Tensor:
        parameters, tags, lengths = ctx.validated_inputs = validated_inputs  # no saved-tensor hook may change these
        losses, tape = _run_nll_forward(parameters, emissions, tags, lengths)
        ctx.save_for_backward(tape, emissions, *scores)
        return losses

    @staticmethod
    def backward(ctx: Any, d_losses: Tensor) -> tuple[Tensor | None, ...]:
        tape, emissions, transitions, start, end = ctx.saved_tensors
        parameters, tags, lengths = ctx.validated_inputs
        parameters = CRFParameters(transitions, start, end, parameters.allowed)
        if torch.is_grad_enabled():
            return None, *reference.compute_nll_gradients(parameters, emissions, tags, lengths, d_losses)
        launcher, d_losses = _BatchLauncher(parameters, emissions, lengths), _to_float32(d_losses)
        gradient = allocate_tensor(launcher.size, launcher.time, launcher.tags)
        partial_gradients = allocate_tensor(launcher.thread_count, launcher.tags + 2, launcher.tags)
        launcher.launch_kernel(
            loops.compute_nll_gradients,
            paths=launcher.get_tags_address(tags),
            tape=get_address(tape, launcher.tape_size),
            losses=get_address(d_losses, launcher.size),
            marginals=gradient.data_ptr(),
            parameter_gradients=partial_gradients.data_ptr(),
        )
        total = partial_gradients[0] if launcher.thread_count == 1 else partial_gradients.sum(0)
        return None, gradient, total[:-2], total[-2], total[-1]
