"""A layer's and the CRF's forward and backward passes on a GPU, against cuDNN, a Python loop and pytorch-crf.

Run from the repository's root: python -m benchmarks.gpu_layers
"""

import contextlib
import functools
import itertools
import multiprocessing
import os
import sys
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.utils.rnn import pack_padded_sequence

from benchmarks.timing import measure_min_times
from rnnhub.kernels import cudnn
from rnnhub.kernels.compiler.cell import READOUT, Cell
from rnnhub.nn import CRF, Recurrent, list_cells

PRECISIONS = {"float32": torch.float32, "tf32": torch.float32, "float16": torch.float16, "bfloat16": torch.bfloat16}
TOLERANCES = {"float32": 1e-3, "tf32": 2e-2, "float16": 3e-2, "bfloat16": 2e-1}  # of a gradient's largest value
COLUMNS = {"auto": "default", "triton": "triton", "graph": "triton in a CUDA graph"}


def _ugrnn(x: Any, r: Any, h: Tensor) -> Tensor:
    keep = (x[0] + r[0]).sigmoid()
    return keep * h + (1 - keep) * (x[1] + r[1]).tanh()


USER_CELLS = {"ugrnn": Cell("ugrnn", _ugrnn, gates=2)}


class Case(NamedTuple):
    name: str  # of a cell, or "CRF"
    size: int  # of the input and the state, or the number of tags
    batch: int
    steps: int
    precision: str
    ragged: bool = True

    @property
    def peer(self) -> str:
        return "cuDNN" if self.name in cudnn.MODES else "pytorch-crf" if self.name == "CRF" else "Python loop"

    def __str__(self) -> str:
        layout = "ragged" if self.ragged else "dense"
        return f"{self.name} {self.size}, {layout} {self.batch} x {self.steps}, {self.precision}"

    def sample_lengths(self) -> Tensor:
        lengths = torch.randint(self.steps // 5 + 1 if self.ragged else self.steps, self.steps + 1, (self.batch,))
        return lengths.index_fill(0, torch.tensor(0), self.steps)


def iter_cases() -> Iterator[Case]:
    for cell, name in itertools.product(("lstm", "gru"), ("tf32", "float16", "float32")):
        for size, shape in itertools.product((64, 128, 256, 512), ((32, 50), (128, 200))):
            yield Case(cell, size, *shape, name)
        yield Case(cell, 1024, 64, 100, name)
        for shape in ((128, 1, 30), (256, 32, 50), (768, 16, 1024)):
            yield Case(cell, *shape, name, ragged=False)
    others = [cell for cell in (*list_cells(), *USER_CELLS) if cell not in cudnn.MODES]
    for cell, name, steps in itertools.product(others, ("tf32", "bfloat16"), (50, 200)):
        yield Case(cell, 256, 32, steps, name)
    for count, steps in itertools.product((9, 72), (40, 200)):
        yield Case("CRF", count, 32, steps, "float32")


@contextlib.contextmanager
def use_precision(name: str) -> Iterator[torch.dtype]:
    """cuDNN has a switch of its own for TF32, which is on by default."""
    before = torch.get_float32_matmul_precision(), torch.backends.cudnn.allow_tf32
    torch.set_float32_matmul_precision("high" if name == "tf32" else "highest")
    torch.backends.cudnn.allow_tf32 = name == "tf32"
    try:
        yield PRECISIONS[name]
    finally:
        torch.set_float32_matmul_precision(before[0])
        torch.backends.cudnn.allow_tf32 = before[1]


class CapturedGraph:
    """`run` as a CUDA graph, which writes its results to the same tensors each time."""

    def __init__(self, run: Callable[[], Any]) -> None:
        self.run, self.graph = run, torch.cuda.CUDAGraph()  # `run` keeps alive the tensors that the graph reads
        stream = torch.cuda.Stream()
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            run()  # compiles the kernels
        with torch.cuda.graph(self.graph, stream=stream):
            self.results = run()

    def __call__(self) -> Any:
        self.graph.replay()
        return self.results


def build_implementations(case: Case, device: str, dtype: torch.dtype) -> dict[str, Callable[[], tuple[Tensor, ...]]]:
    """Each computes the same gradients, of the input and of the parameters."""
    x = torch.randn(case.batch, case.steps, case.size, device=device, dtype=dtype, requires_grad=True)
    lengths = case.sample_lengths()
    valid_mask = (torch.arange(case.steps) < lengths[:, None]).to(device)
    module, gradients, peer = (_build_crf_steps if case.name == "CRF" else _build_layer_steps)(
        case, x, lengths, valid_mask
    )

    def run(backend: str, lengths: Tensor) -> tuple[Tensor, ...]:
        module.backend = backend
        return gradients(lengths)

    found = {"peer": peer} | {backend: functools.partial(run, backend, lengths) for backend in ("auto", "triton")}
    if x.is_cuda:
        found["graph"] = CapturedGraph(functools.partial(run, "triton", lengths.cuda()))
    return found


def _build_layer_steps(case: Case, x: Tensor, lengths: Tensor, valid_mask: Tensor) -> tuple[Any, Callable, Callable]:
    layer = Recurrent(USER_CELLS.get(case.name, case.name), case.size, case.size).to(x)
    upstream, inputs = torch.randn_like(x) * valid_mask[..., None], [x, *layer.parameters()]

    def run_rnnhub(lengths: Tensor) -> tuple[Tensor, ...]:
        return torch.autograd.grad(layer(x, lengths=lengths)[0], inputs, upstream)

    if case.name not in cudnn.MODES:
        return layer, run_rnnhub, lambda: torch.autograd.grad(_run_python_loop(layer, x), inputs, upstream)

    def pack(padded: Tensor) -> Any:
        return pack_padded_sequence(padded, lengths, batch_first=True, enforce_sorted=False)

    module, packed_upstream = layer.to_torch(), pack(upstream).data
    module.flatten_parameters()

    def run_peer() -> tuple[Tensor, ...]:  # unpacking the output is not timed
        output, seed = (module(pack(x))[0].data, packed_upstream) if case.ragged else (module(x)[0], upstream)
        return torch.autograd.grad(output, [x, *module.parameters()], seed)

    return layer, run_rnnhub, run_peer


def _run_python_loop(layer: Recurrent, x: Tensor) -> Tensor:
    """Leaner than the reference loop: it ignores the lengths, and gates that project one value share a product."""
    (weights,), cell, outputs = layer.get_weights(0), layer.cell, []
    states = [x.new_zeros(len(x), size) for size in layer.state_sizes]

    @functools.cache
    def split_gates(value: Tensor) -> tuple[Tensor, ...]:
        return F.linear(value, weights.weight_hh, weights.bias_hh).chunk(len(cell.recurrent_gates), -1)

    def project(gate: int, value: Tensor) -> Tensor:
        if gate == READOUT:
            return F.linear(value, weights.weight_readout, weights.bias_readout)
        return split_gates(value)[cell.recurrent_gates.index(gate)]

    for projected in F.linear(x, weights.weight_ih, weights.bias_ih).unbind(1):
        states = cell(projected.chunk(cell.gates, -1), project, states)
        outputs.append(states[0])
    return torch.stack(outputs, 1)


def _build_crf_steps(case: Case, x: Tensor, lengths: Tensor, valid_mask: Tensor) -> tuple[Any, Callable, Callable]:
    import torchcrf

    crf, module = CRF(case.size).to(x), torchcrf.CRF(case.size, batch_first=True).to(x)
    module.load_state_dict(crf.state_dict())
    tags = torch.randint(case.size, valid_mask.shape, device=x.device)

    def run_rnnhub(lengths: Tensor) -> tuple[Tensor, ...]:
        return torch.autograd.grad(crf.nll(x, tags, lengths=lengths).sum(), [x, *crf.parameters()])

    return crf, run_rnnhub, lambda: torch.autograd.grad(-module(x, tags, valid_mask), [x, *module.parameters()])


def check_gradients(runs: dict[str, Callable[[], tuple[Tensor, ...]]], tolerance: float) -> None:
    expected = runs["peer"]()
    for name, run in runs.items():
        for actual, reference in zip(run(), expected, strict=True):
            if not (actual - reference).abs().max() <= tolerance * reference.abs().max():
                raise ValueError(f"the gradients of {name} differ from the peer's")


def compile_kernels(case: Case) -> None:
    """Fills Triton's disk cache. A kernel depends on the cell, the size and the precision, not on the batch."""
    with use_precision(case.precision) as dtype:
        build_implementations(case._replace(batch=2, steps=2), "cuda", dtype)


def measure_case(case: Case) -> list[str]:
    """Returns the peer's milliseconds, and each of `COLUMNS` as a speed-up over it."""
    with use_precision(case.precision) as dtype:
        runs = build_implementations(case, "cuda", dtype)
        check_gradients(runs, TOLERANCES[case.precision])
        times = measure_min_times(
            {name: lambda run=run: (run(), torch.cuda.synchronize()) for name, run in runs.items()}, 0.06
        )
    return [f"{1e3 * times['peer']:.2f}", *(f"{times['peer'] / times[name]:.1f}x" for name in COLUMNS)]


def main() -> None:
    with multiprocessing.get_context("fork").Pool(min(14, os.cpu_count() or 1)) as pool:  # before CUDA is initialised
        pool.map(compile_kernels, {(case.name, case.size, case.precision): case for case in iter_cases()}.values(), 1)
    torch.manual_seed(0)
    print(f"| case | peer | peer, ms | {' | '.join(COLUMNS.values())} |\n{'| --- ' * (3 + len(COLUMNS))}|")
    failed = False
    for case in iter_cases():
        try:
            cells = measure_case(case)
        except (ValueError, RuntimeError) as error:
            cells, failed = [f"FAILED: {error}"], True
        print(f"| {case} | {case.peer} | {' | '.join(cells)} |")
    sys.exit(failed)


if __name__ == "__main__":
    main()
