"""One layer, forward and backward: rnnhub against torch.nn, and against the time of its matrix products alone."""

import copy
import functools
import itertools
import statistics
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pack_padded_sequence

from benchmarks.report import Row, summarize_speedups
from benchmarks.timing import measure_min_times
from rnnhub.kernels.cpu.simd import LANES
from rnnhub.kernels.dispatch import is_cpu_bfloat16_supported
from rnnhub.nn import Recurrent, register_cell

Step = Callable[[], Sequence[Tensor]]


class Shape(NamedTuple):
    hidden: int
    batch: int
    steps: int


PEERS = {"LSTM": nn.LSTM, "GRU": nn.GRU, "Elman": nn.RNN}
SIZES = (64, 128, 256, 512)
# Larger batches of long sequences would favor rnnhub, as page faults dominate torch's packed backward pass.
RAGGED_SHAPES = [Shape(hidden, *rest) for hidden in SIZES for rest in ((8, 20), (8, 100), (32, 50), (128, 20))]
EQUAL_LENGTH_SHAPES = [Shape(hidden, *rest) for hidden in SIZES for rest in ((1, 50), (8, 100), (32, 50))]
QUICK_SHAPES = [Shape(256, 32, 3)]
TOLERANCE = {torch.float32: 1e-4, torch.bfloat16: 5e-2}
SECONDS = 0.06  # the minimum measuring time for each implementation and shape


@register_cell("softsign-lstm", gates=4)
def softsign_lstm(x: Sequence[Tensor], r: Sequence[Tensor], h: Tensor, c: Tensor) -> tuple[Tensor, Tensor]:
    """A custom cell with an LSTM's matrix products and different element-wise operations."""
    input_gate, forget_gate, candidate, output_gate = (a + b for a, b in zip(x, r, strict=True))
    c = (forget_gate + 1).sigmoid() * c + input_gate.sigmoid() * candidate.tanh()
    return output_gate.sigmoid() * c / (1 + c.abs()), c


def sample_lengths(batch: int, steps: int) -> Tensor:
    lengths = torch.randint(max(1, steps // 5), steps + 1, (batch,))
    lengths[0] = steps
    return lengths


def check_close(actual: Tensor, expected: Tensor, tolerance: float) -> None:
    error = ((actual.float() - expected).norm() / expected.norm()).item()
    assert error < tolerance, f"The implementations differ by {error:.1e} of the result's norm."


class LayerInputs:
    """One batch. Each of its steps returns the gradients of the input and of the weights."""

    def __init__(self, shape: Shape, ragged: bool) -> None:
        hidden, batch, steps = self.shape = shape
        self.x = torch.randn(batch, steps, hidden, requires_grad=True)
        self.lengths = sample_lengths(batch, steps) if ragged else torch.full((batch,), steps)
        # With no gradient at padding, a layer of one direction that ignores the lengths gets the same result.
        self.upstream = torch.randn(batch, steps, hidden) * (torch.arange(steps) < self.lengths[:, None])[..., None]

    def build_rnnhub_step(self, layer: Recurrent, dtype: torch.dtype = torch.float32) -> Step:
        def step() -> Sequence[Tensor]:
            with torch.autocast("cpu", torch.bfloat16, enabled=dtype == torch.bfloat16):
                output, _ = layer(self.x, lengths=self.lengths)
            return torch.autograd.grad(output, [self.x, *layer.parameters()], self.upstream)

        return step

    def build_torch_step(self, layer: nn.RNNBase, packed: bool, dtype: torch.dtype = torch.float32) -> Step:
        """Build torch's step. Converting the layout and dtype, and unpacking the output, are not timed."""
        layer = copy.deepcopy(layer).to(dtype)
        x, upstream = (each.detach().transpose(0, 1).contiguous().to(dtype) for each in (self.x, self.upstream))
        x.requires_grad_()
        pack = functools.partial(pack_padded_sequence, lengths=self.lengths, enforce_sorted=False)
        upstream = pack(upstream).data if packed else upstream

        def step() -> Sequence[Tensor]:
            output = layer(pack(x))[0].data if packed else layer(x)[0]
            input_gradient, *weight_gradients = torch.autograd.grad(output, [x, *layer.parameters()], upstream)
            return input_gradient.transpose(0, 1), *weight_gradients

        return step

    def time_steps(self, label: str, steps: dict[str, Step], expected: Step) -> dict[str, float]:
        """Verify each step's gradients against `expected`, and return its time in seconds."""
        gradients = expected()
        for name, step in steps.items():
            for pair in zip(step(), gradients, strict=True):
                check_close(*pair, TOLERANCE[torch.bfloat16 if "bfloat16" in name else torch.float32])
        times = measure_min_times(steps, SECONDS)
        print(label, *self.shape, *(f"{name} {1e3 * time:.2f} ms" for name, time in times.items()), sep=", ")
        return times


def measure_gemm_flops(size: int) -> float:
    """Return the float32 FLOP/s of a large GEMM: the faster of oneDNN with packed weights and torch.mm."""
    x, weight = torch.randn(2 * size, size), torch.randn(size, size)
    packed = torch.ops.mkldnn._reorder_linear_weight(weight, len(x))
    implementations = {
        "oneDNN": lambda: torch.ops.mkldnn._linear_pointwise(x, packed, None, "none", [], ""),
        "mm": lambda: x @ weight,
    }
    return 4 * size**3 / min(measure_min_times(implementations, 0.5).values())


def convert_to_batch_first(peer: nn.RNNBase) -> Recurrent:
    """Each implementation is measured in its native layout."""
    layer = Recurrent.from_torch(peer)
    layer.batch_first = True
    return layer


def measure_ragged_batches(cell: str, shapes: list[Shape], flops: float) -> Iterator[Row]:
    results, gemm_time_ratios = [], []
    for shape in shapes:
        inputs, peer = LayerInputs(shape, ragged=True), PEERS[cell](shape.hidden, shape.hidden)
        layer = convert_to_batch_first(peer)
        steps = {"rnnhub": inputs.build_rnnhub_step(layer), "packed": inputs.build_torch_step(peer, packed=True)}
        if is_cpu_bfloat16_supported():
            steps |= {
                "rnnhub bfloat16": inputs.build_rnnhub_step(layer, torch.bfloat16),
                "packed bfloat16": inputs.build_torch_step(peer, True, torch.bfloat16),
                "padded": inputs.build_torch_step(peer, packed=False),
                "padded bfloat16": inputs.build_torch_step(peer, False, torch.bfloat16),
            }
        results.append(times := inputs.time_steps(f"ragged {cell}", steps, steps["packed"]))
        if shape.hidden >= 256 and shape.batch >= 32:
            # A weight is multiplied and added once per token in the forward pass, and twice in the backward pass.
            operations = 6 * int(inputs.lengths.sum()) * (peer.weight_ih_l0.numel() + peer.weight_hh_l0.numel())
            gemm_time_ratios.append(times["rnnhub"] / (operations / flops))

    yield summarize_speedups(
        f"ragged {cell}, float32", "packed torch.nn", [t["packed"] / t["rnnhub"] for t in results], 5
    )
    yield Row(
        f"ragged {cell}, float32, from hidden 256 and batch 32 up",
        f"its GEMMs alone, at {flops / 1e9:.0f} GFLOP/s",
        max(gemm_time_ratios),
        1.25,
        f"the worst shape; mean {statistics.geometric_mean(gemm_time_ratios):.2f}",
        "x the time",
        "at most",
    )
    if is_cpu_bfloat16_supported():
        work, bfloat16_name = f"ragged {cell}, bfloat16", "rnnhub bfloat16"
        yield summarize_speedups(work, "packed float32", [t["packed"] / t[bfloat16_name] for t in results], 8)
        speedups = [min(time for name, time in t.items() if "rnnhub" not in name) / t[bfloat16_name] for t in results]
        yield summarize_speedups(work, "torch's fastest configuration", speedups, 2)


def measure_equal_lengths(cell: str, shapes: list[Shape]) -> Row:
    speedups = []
    for shape in shapes:
        inputs, peer = LayerInputs(shape, ragged=False), PEERS[cell](shape.hidden, shape.hidden)
        steps = {
            "rnnhub": inputs.build_rnnhub_step(convert_to_batch_first(peer)),
            "torch": inputs.build_torch_step(peer, packed=False),
        }
        times = inputs.time_steps(f"equal {cell}", steps, steps["torch"])
        speedups.append(times["torch"] / times["rnnhub"])
    if cell == "LSTM":
        mean = statistics.geometric_mean(speedups)
        return Row("equal-length LSTM, the worst shape", "torch.nn on oneDNN", min(speedups), 1, f"mean {mean:.2f}")
    return summarize_speedups(f"equal-length {cell}", "torch.nn", speedups, 2.5)


def measure_custom_cell(shapes: list[Shape]) -> Row:
    ratios = []
    for shape in shapes:
        inputs, custom = LayerInputs(shape, ragged=True), Recurrent(softsign_lstm, shape.hidden, shape.hidden)
        reference = copy.deepcopy(custom)
        reference.backend = "reference"
        steps = {
            "own": inputs.build_rnnhub_step(custom),
            "built-in": inputs.build_rnnhub_step(Recurrent("lstm", shape.hidden, shape.hidden)),
        }
        for pair in zip(steps["own"](), inputs.build_rnnhub_step(reference)(), strict=True):
            check_close(*pair, TOLERANCE[torch.float32])
        times = measure_min_times(steps, 2 * SECONDS)
        ratios.append(times["own"] / times["built-in"])
    detail = f"the worst shape; mean {statistics.geometric_mean(ratios):.2f}"
    return Row("a user's cell with four gates", "the built-in LSTM", max(ratios), 1.2, detail, "x the time", "at most")


def measure_layers(quick: bool, _: Path) -> Iterator[Row]:
    flops = measure_gemm_flops(256 if quick else 1024)
    yield from itertools.chain.from_iterable(
        measure_ragged_batches(cell, QUICK_SHAPES if quick else RAGGED_SHAPES, flops) for cell in PEERS
    )
    yield from (measure_equal_lengths(cell, QUICK_SHAPES if quick else EQUAL_LENGTH_SHAPES) for cell in PEERS)
    yield measure_custom_cell(QUICK_SHAPES if quick else [shape for shape in RAGGED_SHAPES if shape.batch == 32])


def measure_avx2(quick: bool, directory: Path) -> Iterator[Row]:
    """Yield no rows on a processor without AVX2."""
    if torch.cpu._is_avx2_supported():
        assert (LANES, torch.backends.cpu.get_cpu_capability()) == (8, "AVX2")
        yield from measure_layers(quick, directory)
