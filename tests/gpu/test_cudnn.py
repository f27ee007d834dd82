"""The default backend on a GPU: cuDNN for the cells that it supports, and plain PyTorch for the others."""

import pytest
import torch

from rnnhub.kernels import cudnn
from rnnhub.nn import Recurrent
from tests.kernels.parity import CELLS, assert_matches_reference, make_batch
from tests.kernels.test_layer import SETTINGS, fill_padding_with_nan


@pytest.mark.parametrize("cell", CELLS)
def test_default_backend_matches_the_reference(cell):
    layer = Recurrent(cell, **SETTINGS["deep"]).cuda()
    batch = fill_padding_with_nan(make_batch(layer))
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        assert_matches_reference(layer, batch._replace(lengths=torch.tensor(batch.lengths).cuda()), 1e-4)
    for dtype in torch.float16, torch.bfloat16:
        with torch.autocast("cuda", dtype):
            assert_matches_reference(layer, batch, 0.1 if dtype == torch.float16 else 0.2)


@pytest.mark.parametrize("steps", [cudnn.MAX_STEPS, cudnn.MAX_STEPS + 1])
@torch.no_grad()
def test_default_backend_accepts_sequences_past_the_cudnn_step_limit(steps):
    layer, x = Recurrent("gru", 2, 3), torch.randn(1, steps, 2)
    expected = layer(x)[0]
    torch.testing.assert_close(layer.cuda()(x.cuda())[0].cpu(), expected, rtol=0, atol=1e-2)
