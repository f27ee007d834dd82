"""In-place resizing of a model for new tokens, labels or columns.

Modules and parameters keep their identity, and so their hooks, modes, dtypes, devices and `requires_grad` flags.
"""

from typing import Any

import torch
from torch import Tensor, nn

from rnnhub.models.pretrained import PreTrainedModel
from rnnhub.models.weight_transfer import copy_matching_entries
from rnnhub.nn.embedding import Embedding
from rnnhub.training.freezing import FrozenEntries
from rnnhub.utils.errors import RnnhubError
from rnnhub.utils.torch_internals import get_child_modules

HEAD_PREFIXES = ("head.", "crf.", "intent.")
_PRESERVED_ATTRIBUTES = {*vars(nn.Module()), "about"}


@torch.no_grad()
def resize_model(
    model: PreTrainedModel, template: PreTrainedModel, frozen: FrozenEntries, placeholder_head: bool = False
) -> None:
    """Give `model` the config, tokenizer and shapes of `template`.

    Args:
        template: a new model on the CPU. It provides the initial values of new entries and layers.
        frozen: updated so that the head's new entries are trainable, and its frozen entries stay frozen.
        placeholder_head: the head's labels are placeholders, so its entries are matched by index and are all trainable.
    """
    with torch.device("meta"):  # `model` as constructed, which distinguishes the user's changes from the data's
        reference = type(model)(model.config, model.tokenizer)
    for module in model.modules():
        if isinstance(module, Embedding):
            module.merge_basis()
    tensors, reference_tensors = model.state_dict(keep_vars=True), reference.state_dict()
    all_old_axes, all_new_axes = model.get_resizable_axes(), template.get_resizable_axes()

    updates = []  # applied once every tensor has passed the checks
    for name, values in template.state_dict().items():
        if name not in reference_tensors:
            continue
        tensor, old_shape = tensors.get(name), reference_tensors[name].shape
        old_axes, new_axes = all_old_axes.get(name, {}), all_new_axes.get(name, {})
        is_placeholder = placeholder_head and name.startswith(HEAD_PREFIXES)
        if is_placeholder:
            old_axes = {dim: names[: old_shape[dim]] for dim, names in new_axes.items()}
        elif (old_axes, old_shape) == (new_axes, values.shape):
            continue
        if tensor is None or tensor.shape not in (old_shape, values.shape):
            raise RnnhubError(
                f"The data requires {name} to have the shape {tuple(values.shape)}, but its layer was replaced or "
                "parametrized. Call module.build_model(data) before changing that layer."
            )
        if tensor.shape != old_shape:  # the user's replacement already has the required shape
            continue
        values, frozen_mask = values.to(tensor.dtype), None
        copy_matching_entries(name, tensor, values, old_axes, new_axes)
        if name.startswith(HEAD_PREFIXES):
            frozen_mask = torch.zeros(values.shape, dtype=torch.bool)
            if not is_placeholder:
                copy_matching_entries(name, frozen.get_mask(tensor), frozen_mask, old_axes, new_axes)
        updates.append((tensor, values, frozen_mask))

    for tensor, values, frozen_mask in updates:
        _replace_data(tensor, values)
        if frozen_mask is not None:
            frozen.set_mask(tensor, frozen_mask)
    frozen.record_frozen_parameters(model)
    _update_structure(model, reference, template, next(model.parameters()))


def _replace_data(tensor: Tensor, values: Tensor) -> None:
    # A live graph or DDP wrapper keeps a gradient accumulator with the old shape. Only a dtype change discards it.
    tensor.grad, tensor.data = None, tensor.new_empty(0, dtype=torch.complex64)
    tensor.data = values.to(tensor.device)


def _update_structure(module: nn.Module, reference: nn.Module, template: nn.Module, parameter: Tensor) -> None:
    """Copy the attributes and submodules that depend on the data. New layers get `parameter`'s dtype and device."""
    for name in get_child_modules(reference).keys() - get_child_modules(template).keys():
        delattr(module, name)
    for name, value in vars(template).items():
        is_scalar = isinstance(value, int | float | str | None)
        if name in _PRESERVED_ATTRIBUTES or isinstance(value, nn.Module):  # an unregistered module has another parent
            continue
        if not (is_scalar and value == getattr(reference, name)):
            setattr(module, name, value)
    for name, template_child in template.named_children():
        child: Any = getattr(module, name)
        if (reference_child := getattr(reference, name)) is None:
            setattr(module, name, template_child.to(parameter).train(module.training))
        elif isinstance(child, type(template_child)):
            _update_structure(child, reference_child, template_child, parameter)
