"""Every use of a private torch API, so that a torch upgrade affects one module."""

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad
from torch.nn.modules.module import _global_forward_hooks, _global_forward_pre_hooks
from torch.utils._pytree import tree_leaves as tree_leaves
from torch.utils._pytree import tree_map as tree_map


def is_functorch_active() -> bool:
    """Return whether a `torch.func` transform is running, under which tensors expose no memory."""
    return torch._C._are_functorch_transforms_active()


def is_transform_active() -> bool:
    """Return whether a tracer, a dispatch mode, `torch.func` or forward-mode AD must observe every operation."""
    return (
        torch.jit.is_tracing()
        or torch._C._are_functorch_transforms_active()
        or torch._C._len_torch_dispatch_stack() > 0
        or forward_ad._current_level >= 0
    )


def is_torch_compiling() -> bool:
    """Return whether `torch.compile` is tracing and can use custom operators, which export and `torch.func` cannot."""
    return torch.compiler.is_dynamo_compiling() and not torch.compiler.is_exporting() and not is_functorch_active()


def assert_at_runtime(condition: bool) -> None:
    """Let `torch.compile` assume a data-dependent `condition`, which the compiled graph then checks."""
    torch._check(condition)


def has_storage(tensor: Tensor) -> bool:
    """Return whether `tensor` has a storage. The batched gradients of `is_grads_batched=True` have none."""
    return torch._C._has_storage(tensor)


def is_lazy(tensor: Tensor) -> bool:
    """Return whether `tensor` is a lazy zero tensor or negative view, whose memory does not hold its values."""
    return tensor._is_zerotensor() or tensor.is_neg()


def get_child_modules(module: nn.Module) -> dict[str, nn.Module | None]:
    """Return the module's own dictionary of children, which is faster to read than `named_children`."""
    return module._modules


def get_own_parameters(module: nn.Module) -> dict[str, nn.Parameter | None]:
    """Return the module's own dictionary of parameters, which is faster to read than `named_parameters`."""
    return module._parameters


def list_modules(model: nn.Module) -> list[nn.Module]:
    """Return `model.modules()` as a list; that generator is too slow to call for every prediction."""
    modules = [model]
    for module in modules:
        if module._modules:
            modules += [child for child in module._modules.values() if child is not None]
    return modules


def list_own_tensors(modules: list[nn.Module]) -> list[Tensor]:
    """Return the parameters and buffers that `modules` hold directly."""
    tables = [table for module in modules for table in (module._parameters, module._buffers) if table]
    return [tensor for table in tables for tensor in table.values() if tensor is not None]


def has_forward_hooks(modules: list[nn.Module]) -> bool:
    """Return whether calling any of `modules` runs forward hooks, forward pre-hooks or a compiled version of it."""
    for module in modules:
        if module._forward_hooks or module._forward_pre_hooks or module._compiled_call_impl:
            return True
    return bool(_global_forward_hooks or _global_forward_pre_hooks)
