"""Backend selection, and the `benchmarks.gpu` command."""

import importlib.util
import os
import subprocess
import sys

import pytest
import torch

from benchmarks import gpu, gpu_layers
from rnnhub import RnnhubError
from rnnhub.kernels import dispatch
from rnnhub.nn import CRF, Recurrent
from tests.kernels import isolated

without_gpu = pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without a GPU")


def get_grad_fn_name(backend="auto"):
    return Recurrent("gru", 2, 3, backend=backend)(torch.randn(1, 2, 2))[0].grad_fn.name()


def test_triton_backend_rejects_cpu_tensors():
    with pytest.raises(RnnhubError, match="needs a CUDA GPU"):
        get_grad_fn_name("triton")
    with pytest.raises(RnnhubError, match="needs a CUDA GPU"):
        CRF(3, backend="triton").decode(torch.randn(1, 2, 3))


def test_triton_backend_requires_triton_package(monkeypatch):
    monkeypatch.setattr(importlib.util, "find_spec", lambda _: None)
    with pytest.raises(RnnhubError, match="needs the triton package"):
        dispatch.require_triton.__wrapped__(torch.device("cuda"))


def test_backend_variable_applies_only_to_auto_modules(monkeypatch):
    monkeypatch.setenv("RNNHUB_BACKEND", "reference")
    assert get_grad_fn_name() == "CatBackward0"
    monkeypatch.setenv("RNNHUB_BACKEND", "tritn")
    assert get_grad_fn_name("reference") == "CatBackward0"
    with pytest.raises(RnnhubError, match="RNNHUB_BACKEND 'tritn'. Did you mean 'triton'"):
        get_grad_fn_name()


def test_backend_variable_triton_requires_gpu_but_keeps_cpu_kernels(monkeypatch):
    monkeypatch.setenv("RNNHUB_BACKEND", "triton")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(RnnhubError, match="PyTorch finds none"):
        get_grad_fn_name()
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    assert get_grad_fn_name() == "_LayerFunctionBackward"


def run_python(*arguments):
    return subprocess.run([sys.executable, *arguments], cwd=isolated.ROOT, capture_output=True, text=True, timeout=300)


def test_nn_import_loads_no_compiler():
    assert run_python("-c", "import sys, rnnhub.nn; print({'triton', 'numba'} & set(sys.modules))").stdout == "set()\n"


@without_gpu
def test_gpu_command_reports_missing_gpu():
    result = run_python("-m", "benchmarks.gpu")
    assert (result.returncode, result.stdout, result.stderr.count("\n")) == (1, "", 1)
    assert "no CUDA GPU" in result.stderr


@pytest.mark.skipif(os.name != "posix", reason="needs process groups")
def test_gpu_command_reports_each_stage_outcome():
    assert gpu.run_stage("timeit -n1 -r1 pass", 60) == "passed"
    assert gpu.run_stage("timeit -n1 -r1 1/0", 60) == "failed"
    assert gpu.run_stage("timeit -n1 -r1 __import__('time').sleep(60)", 0.1) == "timed out"


@pytest.mark.parametrize("name", ["lstm", "jordan", "ugrnn", "CRF"])
def test_gpu_benchmark_implementations_compute_same_gradients(name):
    simulator = pytest.importorskip("tests.kernels.simulator", reason="needs Triton, which is built for Linux only")
    with simulator.interpret_kernels():
        implementations = gpu_layers.build_implementations(
            gpu_layers.Case(name, 4, 2, 2, "float32"), "cpu", torch.float32
        )
        gpu_layers.check_gradients(implementations, 1e-3)
        with pytest.raises(ValueError, match="doubled"):
            gpu_layers.check_gradients(
                implementations | {"doubled": lambda: [2 * gradient for gradient in implementations["peer"]()]}, 1e-3
            )
