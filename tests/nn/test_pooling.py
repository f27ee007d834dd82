from typing import get_args

import pytest
import torch

from rnnhub.nn import Recurrent
from rnnhub.nn.pooling import Pooling, PoolingType

LENGTHS = torch.tensor([3, 0, 5, 1])


@pytest.mark.parametrize("pooling_type", get_args(PoolingType))
def test_pooling_matches_per_sequence_reference(pooling_type):
    pooling = Pooling(pooling_type, 4, bidirectional=False)
    x = (
        -torch.rand(4, 5, 4) * (torch.arange(5) < LENGTHS[:, None])[..., None]
    )  # negative, so padding would be the maximum
    pool_sequence = {
        "last": lambda steps: steps[-1],
        "max": lambda steps: steps.amax(0),
        "mean": lambda steps: steps.mean(0),
        "attention": lambda steps: pooling.scorer(steps)[:, 0].softmax(0) @ steps,
    }[pooling_type]
    expected = [
        pool_sequence(row[:length]) if length else torch.zeros(4) for row, length in zip(x, LENGTHS, strict=True)
    ]
    pooled = pooling(x.requires_grad_(), LENGTHS)
    torch.testing.assert_close(pooled, torch.stack(expected))
    pooled.sum().backward()
    assert x.grad.isfinite().all()


def test_last_pooling_equals_final_state_of_both_directions():
    output, state = Recurrent("gru", 3, 2, bidirectional=True, backend="reference")(
        torch.randn(4, 5, 3), lengths=LENGTHS
    )
    torch.testing.assert_close(Pooling("last", 4, bidirectional=True)(output, LENGTHS), torch.cat([*state], 1))


@pytest.mark.parametrize("pooling_type", get_args(PoolingType))
def test_pooling_accepts_empty_batch(pooling_type):
    assert Pooling(pooling_type, 4, bidirectional=True)(torch.zeros(0, 1, 4), LENGTHS[:0]).shape == (0, 4)
