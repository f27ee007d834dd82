"""The optimizer and its learning rate schedule."""

import math
from typing import Any, Literal

import torch
from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt
from torch import nn

from rnnhub.utils.settings import Settings


class OptimSettings(Settings):
    """A recipe's `optim` section."""

    optimizer: Literal["adam", "sgd"] = Field("adam", description="The optimizer: adam (AdamW) or sgd.")
    lr: PositiveFloat = Field(3e-3, description="The peak learning rate.")
    embedding_lr_scale: NonNegativeFloat = Field(1.0, description="The embedding table's multiple of lr; 0 freezes it.")
    weight_decay: NonNegativeFloat = Field(0.01, description="The weight decay of matrices other than embeddings.")
    embedding_decay: NonNegativeFloat = Field(
        0.0, description="The weight decay of the embedding table; it helps if the table is also the output layer."
    )
    momentum: float = Field(0.9, ge=0, lt=1, description="Adam's first beta, or SGD's momentum.")
    warmup_steps: NonNegativeInt = Field(100, description="The steps of linear warmup, at most a tenth of the run.")
    schedule: Literal["linear", "cosine", "constant"] = Field(
        "linear", description="The learning rate schedule: linear or cosine decay to zero over the run, or constant."
    )
    clip_norm: PositiveFloat | None = Field(
        1.0, description="The maximum norm of the whole gradient; trainer.gradient_clip_val overrides it."
    )
    average_from_epoch: PositiveInt | None = Field(
        None,
        description="The first epoch, from 1, of weight averaging, which omits batch norm statistics.",
    )
    patience: PositiveInt | None = Field(
        8, description="The validations without improvement after which a recipe's run stops; null never stops early."
    )
    cuda_graphs: bool = Field(
        False, description="Whether a CUDA GPU replays the forward and backward passes as a graph."
    )


def build_optimizer(model: nn.Module, settings: OptimSettings, fused: bool) -> torch.optim.Optimizer:
    """Decay only matrices. Embeddings have their own decay, because rare tokens get few gradients to counter it."""
    embeddings = {module.weight for module in model.modules() if isinstance(module, nn.Embedding)}
    trainable = [parameter for parameter in model.parameters() if parameter.requires_grad]
    groups: list[dict[str, Any]] = [
        {
            "params": [p for p in trainable if p not in embeddings and p.dim() > 1],
            "weight_decay": settings.weight_decay,
        },
        {"params": [p for p in trainable if p not in embeddings and p.dim() < 2]},
        {
            "params": [p for p in trainable if p in embeddings],
            "lr": settings.lr * settings.embedding_lr_scale,
            "weight_decay": settings.embedding_decay,
        },
    ]
    if settings.optimizer == "sgd":
        return torch.optim.SGD(groups, settings.lr, settings.momentum, fused=fused)
    return torch.optim.AdamW(groups, settings.lr, (settings.momentum, 0.999), weight_decay=0, fused=fused)


def clip_gradients(parameters: list[nn.Parameter], max_norm: float) -> torch.Tensor:
    """Clip the gradients to a total norm of `max_norm`, and return their norm before clipping."""
    foreach = not parameters[0].is_mps
    norm = nn.utils.get_total_norm([p.grad for p in parameters if p.grad is not None], foreach=foreach)
    if not norm.is_cpu or not norm <= max_norm:  # on a CPU the check needs no synchronization, and usually saves a pass
        nn.utils.clip_grads_with_norm_(parameters, max_norm, norm, foreach=foreach)
    return norm


def compute_lr_factor(step: int, settings: OptimSettings, total_steps: float) -> float:
    """Return the learning rate's factor at `step` of `total_steps`, which may be infinite."""
    warmup = min(settings.warmup_steps, total_steps / 10)
    progress = min(1.0, max(0.0, step - warmup) / max(1.0, total_steps - warmup))
    decay = {"linear": 1 - progress, "cosine": (1 + math.cos(math.pi * progress)) / 2, "constant": 1.0}
    return min(1.0, (step + 1) / (warmup + 1)) * decay[settings.schedule]
