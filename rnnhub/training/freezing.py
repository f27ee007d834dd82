"""Freezing of individual entries of a parameter, which `requires_grad` cannot express."""

import contextlib
from collections.abc import Iterator

import torch
from torch import Tensor, nn


class FrozenEntries:
    """Masks for a frozen head that gains labels: the new labels' entries train, and the others must not change.

    The masks apply until the user unfreezes a parameter of the model.
    """

    def __init__(self) -> None:
        self._masks: dict[Tensor, Tensor] = {}
        self._frozen_parameters: list[nn.Parameter] = []

    def get_mask(self, parameter: Tensor) -> Tensor:
        """Return a mask of the parameter's shape that is true at its frozen entries."""
        if parameter.requires_grad and parameter in self._get_active_masks():
            return self._masks[parameter]
        return torch.full(parameter.shape, not parameter.requires_grad)

    def set_mask(self, parameter: Tensor, mask: Tensor) -> None:
        self._masks.pop(parameter, None)
        parameter.requires_grad_(not mask.all())
        if parameter.requires_grad and mask.any():
            self._masks[parameter] = mask

    def record_frozen_parameters(self, model: nn.Module) -> None:
        self._frozen_parameters = [parameter for parameter in model.parameters() if not parameter.requires_grad]

    @contextlib.contextmanager
    def preserve_values(self) -> Iterator[None]:
        """Restore the frozen entries after an optimizer step. Zeroing gradients would not prevent weight decay."""
        saved_values = {parameter: parameter.detach().clone() for parameter in self._get_active_masks()}
        yield
        for parameter, values in saved_values.items():
            mask = self._masks[parameter] = self._masks[parameter].to(parameter.device)
            parameter.data.copy_(values.where(mask, parameter.data))

    def _get_active_masks(self) -> dict[Tensor, Tensor]:
        if any(parameter.requires_grad for parameter in self._frozen_parameters):
            self._masks, self._frozen_parameters = {}, []
        return self._masks
