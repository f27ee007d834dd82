"""Serialization of weights as safetensors bytes, optionally at reduced precision."""

from pathlib import Path
from typing import Literal

import safetensors.torch
import torch
from torch import Tensor

from rnnhub.data.formats.files import summarize_error
from rnnhub.utils.errors import RnnhubError

StorageDtype = Literal["float32", "float16", "int8"]
MIN_INT8_ELEMENTS = 2**15  # quantizing smaller matrices saves little space and adds more error
SCALE_SUFFIX = ":scale"
_DTYPE_CATEGORIES = dict.fromkeys(["F64", "F32", "F16", "BF16", "I8"], "floats") | {
    "I64": "integers"
}  # after deserialization

WeightLayout = dict[str, str]  # each weight's dtype category and shape, such as "floats (3, 4)"


def serialize_weights(weights: dict[str, Tensor], storage: StorageDtype) -> bytes:
    """Serialize a state dict.

    Args:
        weights: The tensors by name, on any device.
        storage: The dtype of the matrices; other tensors stay float32. "int8" quantizes large matrices with one scale
            for each row, and stores small ones as float16.

    Returns:
        The content of a safetensors file.
    """
    stored = {}
    for name, tensor in weights.items():
        tensor = tensor.detach().to("cpu", torch.float32 if tensor.is_floating_point() else tensor.dtype, copy=True)
        if storage == "int8" and tensor.dim() == 2 and tensor.numel() >= MIN_INT8_ELEMENTS:
            stored[name + SCALE_SUFFIX] = tensor.abs().amax(1, keepdim=True).clamp(min=1e-30) / 127
            tensor = (tensor / stored[name + SCALE_SUFFIX]).round().to(torch.int8)
        elif storage != "float32" and tensor.dim() == 2:
            tensor = tensor.half()
        stored[name] = tensor.contiguous()
    return safetensors.torch.save(stored)


def deserialize_weights(data: bytes) -> dict[str, Tensor]:
    """Invert `serialize_weights`. All floating-point and quantized tensors become float32."""
    try:
        stored = safetensors.torch.load(data)
        weights = {}
        for name, tensor in stored.items():
            if tensor.dtype == torch.int8:
                weights[name] = tensor.float().mul_(stored[name + SCALE_SUFFIX])
            elif not name.endswith(SCALE_SUFFIX):
                weights[name] = tensor.float() if tensor.is_floating_point() else tensor
    except (safetensors.SafetensorError, KeyError, RuntimeError) as error:
        raise RnnhubError(f"model.safetensors is damaged: {error}.") from None
    return weights


def get_weight_layout(weights: dict[str, Tensor]) -> WeightLayout:
    return {
        name: f"{'floats' if t.is_floating_point() else 'integers'} {tuple(t.shape)}" for name, t in weights.items()
    }


def read_weight_layout(path: Path) -> WeightLayout:
    """Return the layout of the deserialized weights, from the file's header alone."""
    try:
        with safetensors.safe_open(path, "numpy") as file:
            views = {name: file.get_slice(name) for name in file.keys()}  # noqa: SIM118 (it is not a dict)
            stored = {name: (view.get_dtype(), tuple(view.get_shape())) for name, view in views.items()}
    except (safetensors.SafetensorError, OSError) as error:
        raise RnnhubError(f"model.safetensors is damaged: {summarize_error(error)}.") from None
    scales = {name + SCALE_SUFFIX: ("F32", (*shape[:1], 1)) for name, (dtype, shape) in stored.items() if dtype == "I8"}
    return {
        name: f"{_DTYPE_CATEGORIES.get(dtype, dtype)} {shape}"
        for name, (dtype, shape) in stored.items()
        if scales.get(name) != (dtype, shape)
    }
