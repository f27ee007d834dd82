"""The specs that a task's `export.py` returns from `declare_graphs(model)`."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from rnnhub.kernels.lengths import make_token_mask
from rnnhub.models.backbone import Backbone
from rnnhub.models.pretrained import PreTrainedModel

Axes = tuple[int | str, ...]  # each a fixed size, or the name of a dynamic axis


class SampleInputs:
    """Random inputs of one shape, with random padding, for tracing or verifying a graph."""

    def __init__(self, lengths: Sequence[int], time: int, beams: int, seed: int) -> None:
        self.lengths, self.generator = torch.tensor(lengths), torch.Generator().manual_seed(seed)
        self.sizes = {"batch": len(lengths), "time": time, "rows": beams * len(lengths)}

    def resolve_shape(self, axes: Axes) -> list[int]:
        return [self.sizes[axis] if isinstance(axis, str) else axis for axis in axes]

    def sample_normal(self, axes: Axes) -> Tensor:
        return torch.randn(self.resolve_shape(axes), generator=self.generator)

    def sample_with_missing_values(self, axes: Axes) -> Tensor:
        """Sample values with NaNs. The first is always NaN, so that a trace takes the missing-value branch."""
        values = self.sample_normal(axes).where(self.sample_normal(axes) < 1, torch.nan)
        values.view(-1)[0] = torch.nan
        return values

    def sample_integers(self, axes: Axes, limit: int) -> Tensor:
        return torch.randint(limit, self.resolve_shape(axes), generator=self.generator)

    def make_valid_mask(self) -> Tensor:
        """Return a (batch, time) mask of the valid steps, with at least one per row."""
        return make_token_mask(self.lengths.clamp(min=1), torch.empty(0, self.sizes["time"]))


class TensorSpec(NamedTuple):
    """A graph's input or output. For an input, `sampler` generates realistic values."""

    axes: Axes
    description: str
    sampler: Callable[[SampleInputs, Axes], Tensor] = SampleInputs.sample_normal


TensorSpecs = dict[str, TensorSpec]


class GraphSpec(NamedTuple):
    """One ONNX graph. `run` takes the inputs in order, and returns the outputs in order, possibly nested.

    It is traced, so it must take dynamic sizes from `.shape`, never from `len`, and must not branch on values.
    """

    run: Callable[..., Any]
    inputs: TensorSpecs
    outputs: TensorSpecs
    reference: Callable[..., Any] | None = None  # the verification baseline, if `run` is not the model's own code


class ExportSpec(NamedTuple):
    graphs: Mapping[str, GraphSpec]  # by the stem of each file's name
    metadata: Mapping[str, Any] = {}  # JSON values for export.json, such as the labels


def make_lengths_input(unit: str, min_length: int = 0) -> TensorSpecs:
    description = f"the number of valid {unit} in each row, at least {min_length}; the others are padding"
    return {"lengths": TensorSpec(("batch",), description, lambda sample, _: sample.lengths.clamp(min=min_length))}


def make_ids_input(model: PreTrainedModel, axes: Axes, description: str) -> TensorSpec:
    return TensorSpec(axes, description, lambda sample, axes: sample.sample_integers(axes, model.tokenizer.size))


def make_text_inputs(
    model: PreTrainedModel, description: str = "each text's token ids", min_length: int = 0
) -> TensorSpecs:
    """Return the specs of `ids` and `lengths`."""
    ids = make_ids_input(model, ("batch", "time"), f"{description}, padded with zeros")
    return {"ids": ids} | make_lengths_input("ids", min_length)


def make_state_inputs(backbone: Backbone, initial: str = "zeros", axis: str = "batch") -> TensorSpecs:
    """Return the specs of a causal backbone's state tensors. `initial` describes their initial value."""
    return {
        name: TensorSpec(
            (backbone.num_layers, axis, size),
            f"a state: initially {initial}, then next_{name}",
            lambda sample, axes: sample.sample_normal(axes).tanh(),
        )
        for name, size in zip(backbone.state_names, backbone.state_sizes, strict=True)
    }


def make_state_outputs(states: TensorSpecs) -> TensorSpecs:
    return {f"next_{name}": TensorSpec(spec.axes, f"the next call's {name}") for name, spec in states.items()}
