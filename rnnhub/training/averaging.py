"""The average of a model's weights over the steps of a run, as in averaged SGD."""

import dataclasses
from collections.abc import Iterator

import torch
from torch import Tensor, nn


@dataclasses.dataclass
class WeightAverage:
    """The running average. The model holds either it or the latest weights, and `others` holds the other set.

    The field names are checkpoint keys.
    """

    steps: int = 0
    in_model: bool = False  # whether the model holds the average
    others: dict[str, Tensor] = dataclasses.field(default_factory=dict)

    @torch.no_grad()
    def update(self, model: nn.Module) -> None:
        self.steps += 1
        if not self.others:
            self.others = {name: weight.clone() for name, weight in model.named_parameters() if weight.requires_grad}
        for weight, average in self._iter_pairs(model):
            average.lerp_(weight, 1 / self.steps)

    @torch.no_grad()
    def swap_weights(self, model: nn.Module, *, use_average: bool) -> None:
        """Load the average into `model`, if it exists yet, or else the latest weights."""
        if self.steps and use_average != self.in_model:
            for weight, other in self._iter_pairs(model):
                previous = weight.clone()
                weight.copy_(other)
                other.copy_(previous)
            self.in_model = use_average

    def _iter_pairs(self, model: nn.Module) -> Iterator[tuple[Tensor, Tensor]]:
        for name, other in self.others.items():
            weight = model.get_parameter(name)
            with torch.inference_mode(False):  # a checkpoint is loaded onto the CPU, and training may use this copy
                self.others[name] = other.to(weight.device)
            yield weight, self.others[name]
