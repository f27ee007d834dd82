"""Compilation of each kernel for an H100, and its resource usage, which the interpreter cannot check. Needs no GPU."""

import re

import pytest
import torch

pytest.importorskip("triton", reason="needs Triton, which is built for Linux only")

from benchmarks.gpu_layers import PRECISIONS, use_precision
from rnnhub.kernels.cuda.crf import MAX_TAGS
from rnnhub.kernels.cuda.device import DeviceProperties
from rnnhub.nn import CRF, Recurrent
from tests.grids import sample_grid
from tests.kernels import simulator
from tests.kernels.parity import CELLS
from tests.kernels.simulator import H100
from tests.kernels.test_cuda import USER_CELLS

pytestmark = pytest.mark.slow


def compile_layer(cell, hidden_size, name, properties=H100, is_inference=False):
    with simulator.compile_kernels(properties) as binaries, use_precision(name) as dtype:
        layer = Recurrent(USER_CELLS.get(cell, cell), 1, hidden_size, bidirectional=True, backend="triton").to(dtype)
        with torch.set_grad_enabled(not is_inference):
            output, _ = layer(torch.zeros(1, 1, 1, dtype=dtype))
        if not is_inference:
            output.sum().backward()
    assert len(binaries) == (1 if is_inference else 2)
    assert all(binary.shared_memory <= properties.shared_memory for binary in binaries)
    return binaries


@pytest.mark.parametrize(
    "name", [name if name == "bfloat16" else pytest.param(name, marks=pytest.mark.exhaustive) for name in PRECISIONS]
)
def test_lstm_256_keeps_weights_in_shared_memory_without_spills(name):
    for binary in compile_layer("lstm", 256, name):
        assert binary.spilled_bytes == 0
        assert binary.shared_memory >= 4 * 16 * 256 * PRECISIONS[name].itemsize
        assert "mma.sync" in binary.assembly["ptx"]


def test_exchange_buffer_is_read_after_grid_barrier():
    (binary,) = compile_layer("gru", 128, "float16", is_inference=True)
    patterns = {
        "store": r"tt\.store",
        "barrier": r"\.\w*barrier",
        "arrive": r"atomic_rmw add, acq_rel, gpu",
        "poll": r"atomic_rmw add, acquire, gpu",
        "read": r"tt\.load .*cacheModifier = cg",
    }
    pattern = "|".join(f"(?P<{name}>{expression})" for name, expression in patterns.items())
    order = [match.lastgroup for match in re.finditer(pattern, binary.assembly["ttgir"])]
    assert order[:6] == ["store", "barrier", "arrive", "poll", "barrier", "read"]


@pytest.mark.parametrize("cell", sample_grid([*CELLS, *USER_CELLS], "jordan", "slstm"))
def test_layer_compiles_for_each_cell(cell):
    compile_layer(cell, 40, "bfloat16")


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("cell", "hidden_size", "name", "properties"),
    [
        ("lstm", 1024, "bfloat16", H100),  # the widest whose weights stay in shared memory
        ("lstm", 512, "tf32", H100),
        ("elman", 1024, "tf32", H100),
        ("jordan", 512, "float32", H100),
        ("lstm", 512, "float32", H100),  # streamed
        ("lstm", 1100, "float16", H100),
        ("lstm", 500, "float32", DeviceProperties(16, 99 * 1024)),  # the widest tiles in the smallest shared memory
    ],
)
def test_largest_layers_fit_in_shared_memory(cell, hidden_size, name, properties):
    compile_layer(cell, hidden_size, name, properties)


@pytest.mark.parametrize(
    "tag_count", [9, *(pytest.param(tag_count, marks=pytest.mark.exhaustive) for tag_count in (1, 72, MAX_TAGS))]
)
def test_crf_kernels_fit_in_shared_memory(tag_count):
    crf, emissions = CRF(tag_count, backend="triton"), torch.zeros(1, 2, tag_count)
    with simulator.compile_kernels() as binaries:
        crf.nll(emissions, [[0, 0]]).backward()
        crf.viterbi(emissions)
        with torch.no_grad():
            crf.marginals(emissions)
    assert len(binaries) == 5
    assert all(binary.shared_memory <= H100.shared_memory for binary in binaries)
    assert tag_count > 128 or not any(binary.spilled_bytes for binary in binaries)
