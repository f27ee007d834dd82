import pytest
import torch


@pytest.fixture(autouse=True)
def require_gpu():
    if not torch.cuda.is_available():
        pytest.skip("needs a CUDA GPU")


@pytest.fixture(params=["auto", "triton"])
def backend(request, monkeypatch):
    monkeypatch.setenv("RNNHUB_BACKEND", request.param)
