"""Memory safety: for any tensor layout, kernels read the current values and stay within bounds."""

import atexit
import ctypes
import functools
import itertools
import math
import mmap
import sys

import pytest
import torch
from torch import nn

from rnnhub import RnnhubError
from rnnhub.kernels.cpu import jobs, memory
from rnnhub.kernels.cpu.rnn import layer_kernel, packing
from rnnhub.nn import Recurrent, int8
from tests.kernels import isolated
from tests.kernels.parity import CELLS, assert_matches_reference, make_batch, make_reference_layer, use_threads


def copy_into_buffer(tensor, buffer, offset):
    values = torch.frombuffer(buffer, dtype=torch.float32, count=tensor.numel(), offset=offset)
    return values.view(tensor.shape).copy_(tensor)


LAYOUTS = {
    "strided": lambda tensor: torch.stack([tensor, tensor * torch.nan], dim=-1)[..., 0],
    "transposed": lambda tensor: tensor.transpose(0, -1).contiguous().transpose(0, -1),
    "not vector-aligned": lambda tensor: copy_into_buffer(tensor, bytearray(tensor.nbytes + 4), 4),
    "not float-aligned": lambda tensor: copy_into_buffer(tensor, bytearray(tensor.nbytes + 1), 1),
    "lazily negated": lambda tensor: torch._neg_view(-tensor),
}


def apply_parameter_layout(layer, apply_layout):
    for name, parameter in list(layer.named_parameters()):
        setattr(layer, name, nn.Parameter(apply_layout(parameter.detach())))
    return layer


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("cell", ["lstm", "jordan"])
def test_layer_accepts_any_tensor_layout(cell, layout):
    layer = apply_parameter_layout(Recurrent(cell, 18, 33, bidirectional=True), LAYOUTS[layout])
    assert_matches_reference(layer, apply_layout=LAYOUTS[layout])


@pytest.mark.parametrize(
    "loss",
    [torch.sum, lambda output: output.sgn().sum()],  # torch gives the second a zero gradient without storage
    ids=["expanded gradient", "lazy zeros"],
)
def test_layer_accepts_expanded_tensors(loss):
    layer = apply_parameter_layout(Recurrent("gru", 18, 33), lambda tensor: tensor[:1].expand_as(tensor))
    x, state = torch.randn(1, 1, 18), torch.randn(1, 1, 33)

    def compute_gradients(layer, dtype):
        output, _ = layer(x.to(dtype).expand(3, 4, 18), state.to(dtype).expand(1, 3, 33))
        return [gradient.float() for gradient in torch.autograd.grad(loss(output), [*layer.parameters()])]

    expected = compute_gradients(make_reference_layer(layer), torch.float64)
    torch.testing.assert_close(compute_gradients(layer, torch.float32), expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("name", ["weight_ih", "weight_hh", "bias_ih", "bias_hh", "weight_readout", "bias_readout"])
@pytest.mark.parametrize("phase", ["forward", "backward"])
def test_layer_rejects_parameter_of_wrong_shape(name, phase):
    layer, x = Recurrent("jordan", 5, 7, bidirectional=True, readout_size=3), torch.randn(2, 4, 5)
    output, _ = layer(x)
    parameter = getattr(layer, f"{name}_l0_reverse")
    parameter.data = parameter.data[1:].clone()
    with pytest.raises(RnnhubError, match="of shape"):
        layer(x) if phase == "forward" else output.sum().backward()


@pytest.mark.parametrize("size", [0, 16])
def test_layer_rejects_parameter_with_freed_storage(size):
    layer = Recurrent("lstm", 5, 7)
    layer.weight_hh_l0.untyped_storage().resize_(size)
    with pytest.raises(RnnhubError, match="not in memory"):
        layer(torch.randn(2, 4, 5))


def test_backward_rejects_tape_truncated_by_hook():
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: tensor[1:], lambda tensor: tensor):
        output, _ = Recurrent("lstm", 5, 7)(torch.randn(2, 4, 5))
    with pytest.raises(RnnhubError, match="of shape"):
        output.sum().backward()


def test_backward_ignores_later_changes_to_lengths():
    def run_layer(layer, x, state, lengths):
        lengths = torch.tensor(lengths)
        result = layer(x, state, lengths=lengths)
        lengths.fill_(10**6)
        return result

    assert_matches_reference(Recurrent("lstm", 5, 7, bidirectional=True), run=run_layer)


def run_optimizer_step(layer):
    layer(torch.randn(2, 3, 5))[0].sum().backward()
    torch.optim.SGD(layer.parameters(), lr=1.0).step()


def perturb_one_weight(layer):
    layer.weight_hh_l0_reverse.detach().numpy()[-1, -1] += 0.5


CHANGES = {
    "in place": lambda layer: layer.weight_ih_l0.detach().neg_(),
    "through data": lambda layer: layer.weight_hh_l0.data.mul_(2),
    "data replaced": lambda layer: setattr(layer.weight_hh_l0, "data", layer.weight_hh_l0.data.flip(0)),
    "through NumPy": perturb_one_weight,
    "bias": lambda layer: layer.bias_hh_l0.data.add_(1),
    "parameter replaced": lambda layer: setattr(layer, "bias_ih_l0", nn.Parameter(torch.randn(160))),
    "load_state_dict": lambda layer: layer.load_state_dict(Recurrent("lstm", 5, 40, bidirectional=True).state_dict()),
    "optimizer": run_optimizer_step,
}


@pytest.mark.parametrize("change", CHANGES)
def test_packed_weights_are_never_stale(change):
    layer, x = Recurrent("lstm", 5, 40, bidirectional=True), torch.randn(2, 4, 5)
    with torch.inference_mode():
        before, _ = layer(x)
    CHANGES[change](layer)
    with torch.inference_mode():
        after, _ = layer(x)
    assert not torch.equal(after, before)
    assert torch.equal(after, layer(x)[0])  # with gradients, the weights are packed again


@pytest.mark.parametrize("size", [4, 40])
@torch.no_grad()
def test_weight_cache_distinguishes_permutations(size):
    layer, state = Recurrent("irnn", 1, size), torch.arange(1.0, size + 1).view(1, 1, size)
    for _ in range(50):
        permutation = torch.randperm(size)
        layer.weight_hh_l0.copy_(torch.eye(size)[permutation])
        assert torch.equal(layer(torch.zeros(1, 1, 1), state)[0], state[..., permutation])


def test_pool_reuses_buffer_only_after_all_views_are_released():
    first = memory.allocate_pooled_tensor(memory.MIN_POOLED_SIZE)
    start, view = first.data_ptr(), first[5:]
    del first
    second = memory.allocate_pooled_tensor(memory.MIN_POOLED_SIZE)
    assert second.data_ptr() != start
    del view
    assert memory.allocate_pooled_tensor(memory.MIN_POOLED_SIZE).data_ptr() == start


def allocate_after_exit_handlers():
    live_tensor = memory.allocate_pooled_tensor(memory.MIN_POOLED_SIZE)
    atexit._run_exitfuncs()  # a daemon thread, or a handler that was registered early, can run after these
    print(memory.allocate_pooled_tensor(memory.MIN_POOLED_SIZE).data_ptr() == live_tensor.data_ptr())


def test_pool_keeps_live_buffer_at_exit():
    assert isolated.run_isolated(allocate_after_exit_handlers) == "False"


def copy_between_guard_pages(tensor, at_end):
    """Return a copy of `tensor` that begins or ends at an inaccessible guard page."""
    if not tensor.numel():
        return tensor
    page = mmap.PAGESIZE
    padded_size = math.ceil(tensor.nbytes / page) * page
    region = mmap.mmap(-1, padded_size + 2 * page)
    start = ctypes.addressof(ctypes.c_char.from_buffer(region))
    for guard in (start, start + page + padded_size):
        assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(guard), ctypes.c_size_t(page), 0) == 0
    return copy_into_buffer(tensor, region, page + (padded_size - tensor.nbytes if at_end else 0))


def check_guarded_layers(at_end):
    apply_layout = functools.partial(copy_between_guard_pages, at_end=at_end)
    # Filling with NaN also exposes reads of uninitialized memory.
    layer_kernel.allocate_tensor = layer_kernel.allocate_pooled_tensor = packing.allocate_pooled_tensor = (
        lambda *shape: apply_layout(torch.full(shape, torch.nan))
    )
    shapes = [(1, 1, [1]), (3, 17, [2, 0, 3]), (16, 16, [0]), (65, 67, [3, 1] * 4), (5, 3, [2] * 95 + [1] * 9)]
    for cell, (input_size, hidden_size, lengths) in itertools.product(CELLS, shapes):
        layer = Recurrent(
            cell, input_size, hidden_size, bidirectional=True, bias=input_size > 3, readout_size=input_size
        )
        assert_matches_reference(
            apply_parameter_layout(layer, apply_layout), make_batch(layer, lengths, 3), apply_layout=apply_layout
        )
        with torch.no_grad(), int8():
            assert layer(apply_layout(torch.randn(7, 2, input_size)))[0].isfinite().all()


def run_guard_page_checks():
    torch.manual_seed(0)
    jobs.MIN_WORK_PER_THREAD = 1
    for at_end, thread_count, large_weight_count in [(True, 1, 0), (False, 1, 0), (True, 4, 0), (True, 4, math.inf)]:
        layer_kernel.LARGE_WEIGHT_COUNT = large_weight_count  # four threads split the products, and then the batch
        with use_threads(thread_count):
            check_guarded_layers(at_end)
    print("in bounds")


@pytest.mark.skipif(sys.platform == "win32", reason="needs mprotect")
def test_kernels_stay_within_buffer_bounds():
    assert isolated.run_isolated(run_guard_page_checks) == "in bounds"
