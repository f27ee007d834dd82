"""Copies weights between models whose tokens, labels, columns or directions differ."""

from typing import TypeVar

import torch
from torch import Tensor

from rnnhub.data.labels import LabelIndex
from rnnhub.models.pretrained import PreTrainedModel
from rnnhub.nn.embedding import get_merged_state_dict
from rnnhub.utils.errors import RnnhubError

AxisNames = dict[int, list[str]]  # for each resizable dimension of a tensor, the name of each index
_Model = TypeVar("_Model", bound=PreTrainedModel)


@torch.no_grad()
def transfer_weights(source: PreTrainedModel, target: _Model) -> _Model:
    """Copy the weights of `source` into `target`, matching rows and columns by token, label or column name.

    Args:
        source: a pretrained model. If it is for another task, only its encoder is copied.
        target: a new model. Entries that `source` lacks keep their initial values.

    Returns:
        `target`.
    """
    adds_backward = target.config.bidirectional and not source.config.bidirectional
    if adds_backward and source.config.residual:
        raise RnnhubError("A unidirectional base with residual blocks requires model.bidirectional=false.")
    source_weights = get_merged_state_dict(source)
    source_axes, target_axes = source.get_resizable_axes(), target.get_resizable_axes()
    prefix = "" if source.task == target.task else "encoder."
    for name, new in target.state_dict().items():
        if (old := source_weights.get(name)) is None or not name.startswith(prefix):
            continue
        axes = target_axes.get(name, {})
        if adds_backward and not axes:
            old = _widen_for_backward(old, new)
        copy_matching_entries(name, old, new, source_axes.get(name, {}), axes)
    target.about = source.about
    return target


def _widen_for_backward(old: Tensor, new: Tensor) -> Tensor:
    """Widen a weight whose input gained a backward direction. That is untrained, so a matrix gives it zero weight."""
    if old.dim() == 0 or new.shape != (*old.shape[:-1], 2 * old.shape[-1]):
        return old
    return torch.cat([old, new[len(old) :] if old.dim() == 1 else new.new_zeros(old.shape)], -1)


def copy_matching_entries(name: str, source: Tensor, target: Tensor, old_axes: AxisNames, new_axes: AxisNames) -> None:
    """Copy the entries of the tensor `name` whose token, label or column is in both `old_axes` and `new_axes`."""
    compatible = source.dim() == target.dim() and new_axes.keys() == old_axes.keys()
    if not compatible or any(source.shape[d] != target.shape[d] for d in range(target.dim()) if d not in new_axes):
        raise RnnhubError(f"These settings change the shape of the pretrained model's {name}.")
    source, target_indices = source.to(target), [torch.arange(size) for size in target.shape]
    for dim, names in new_axes.items():
        old_count = len(old_axes[dim])
        if names[:old_count] == old_axes[dim]:  # tokens are only appended, and are case-sensitive, unlike labels
            source_indices = torch.arange(len(names))
        else:
            label_index = LabelIndex(old_axes[dim])
            source_indices = torch.tensor([label_index[label] for label in names])
        target_indices[dim] = (source_indices < old_count).nonzero()[:, 0]
        source = source.index_select(dim, source_indices[target_indices[dim]])
    if new_axes:
        target[torch.meshgrid(target_indices, indexing="ij")] = source
    else:
        target.copy_(source)
