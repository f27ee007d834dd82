"""A loss's forward and backward passes as one CUDA graph, which removes their per-operator launch cost."""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from rnnhub.data.loading.dataset import Batch
from rnnhub.kernels.transfer import to_device

MIN_BUCKET_SIZE = 16
MAX_GRAPH_COUNT = 64  # further shapes run eagerly, so that capture time and memory are bounded

# Returns the scalar loss, then any outputs that need no gradient. It must depend only on `batch` and the module.
LossFunction = Callable[[Batch], tuple[Tensor, ...]]


def pad_to_bucket(batch: Batch, columns: Iterable[str]) -> Batch:
    """Return the `columns` that `batch` has, with their lengths, padded to one bucket size: 16, 24, 32, 48, 64..."""
    columns = [column for column in columns if column in batch]
    size = max(MIN_BUCKET_SIZE, *(batch[column].shape[1] for column in columns))
    step = 1 << (size.bit_length() - 2)
    size = -(-size // step) * step
    padded = {column: F.pad(batch[column], (0, size - batch[column].shape[1])) for column in columns}
    return padded | {key: batch[key] for column in columns if (key := f"{column}_lengths") in batch}


class _Graph(NamedTuple):
    graph: torch.cuda.CUDAGraph
    inputs: Batch
    outputs: list[Tensor]  # the flattened gradients, then the loss function's results
    parameters: list[Tensor]  # those that have a gradient, in its order


class GraphCache:
    """One graph for each batch shape. A graph holds the parameters' addresses, so a cache serves one call of fit."""

    def __init__(self, module: nn.Module) -> None:
        self._module = module
        self._graphs: dict[tuple, _Graph] = {}
        self._stream = torch.cuda.Stream()
        self._pool = torch.cuda.graph_pool_handle()

    def run(self, compute_loss: LossFunction, batch: Batch) -> tuple[Tensor, ...]:
        """Return `compute_loss(batch)`, with a loss that backpropagates to the module's parameters."""
        # A callback may freeze parameters or put a submodule in eval mode between steps.
        key = (
            *((name, value.shape) for name, value in batch.items()),
            *(parameter.requires_grad for parameter in self._module.parameters()),
            *(submodule.training for submodule in self._module.modules()),
        )
        if key not in self._graphs:
            if len(self._graphs) == MAX_GRAPH_COUNT or not len(batch["ids"]):  # a rank's shard may be empty
                return compute_loss(batch)
            self._graphs[key] = self._capture(compute_loss, batch)
        graph, inputs, outputs, parameters = self._graphs[key]
        for name, value in batch.items():
            inputs[name].copy_(value, non_blocking=True)
        graph.replay()
        gradients, loss, *results = (output.clone() for output in outputs)  # the next replay overwrites them
        return _AttachGradients.apply(loss, gradients, *parameters), *results

    def _capture(self, compute_loss: LossFunction, batch: Batch) -> _Graph:
        device = self._stream.device
        inputs = {name: to_device(value, device).clone() for name, value in batch.items()}
        wrapper = _FunctionModule(self._module, compute_loss)
        trainable = {name: parameter for name, parameter in wrapper.named_parameters() if parameter.requires_grad}

        def run_passes() -> tuple[list[Tensor], list[Tensor]]:
            # Aliases keep the parameters' own autograd nodes, which DDP binds to another stream, out of the graph.
            aliases = {name: parameter.detach().requires_grad_() for name, parameter in trainable.items()}
            enabled, dtype = torch.is_autocast_enabled("cuda"), torch.get_autocast_dtype("cuda")
            with torch.autocast("cuda", dtype, enabled, cache_enabled=False):
                results = torch.func.functional_call(wrapper, aliases, (inputs,))
            with torch.autocast("cuda", enabled=False):
                gradients = torch.autograd.grad(results[0], [*aliases.values()], allow_unused=True)
            used = [(p, g.flatten()) for p, g in zip(trainable.values(), gradients, strict=True) if g is not None]
            return [torch.cat([g for _, g in used]), *(result.detach() for result in results)], [p for p, _ in used]

        graph = torch.cuda.CUDAGraph()
        self._stream.wait_stream(torch.cuda.current_stream())
        # A step's dropout masks must not depend on whether it was the first of its shape, or resuming would be inexact.
        with torch.random.fork_rng([device]), torch.cuda.stream(self._stream):
            run_passes()  # initializes libraries and copies constants, which cannot be captured
            graph.capture_begin(self._pool, capture_error_mode="thread_local")  # NCCL's watchdog polls meanwhile
            try:
                outputs, parameters = run_passes()
            finally:
                graph.capture_end()
        torch.cuda.current_stream().wait_stream(self._stream)
        return _Graph(graph, inputs, outputs, parameters)


class _FunctionModule(nn.Module):
    """A wrapper that makes any function of `module` the `forward` that `functional_call` needs."""

    def __init__(self, module: nn.Module, function: LossFunction) -> None:
        super().__init__()
        self.module, self.forward = module, function


class _AttachGradients(torch.autograd.Function):
    """A node that returns precomputed gradients, so that DDP's hooks and gradient accumulation work as usual."""

    @staticmethod
    def forward(ctx: Any, loss: Tensor, gradients: Tensor, *parameters: Tensor) -> Tensor:
        ctx.gradients, ctx.shapes = gradients, [parameter.shape for parameter in parameters]
        return loss.view_as(loss)

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        chunks = (ctx.gradients * grad_output).split([shape.numel() for shape in ctx.shapes])
        return None, None, *(chunk.view(shape) for chunk, shape in zip(chunks, ctx.shapes, strict=True))
