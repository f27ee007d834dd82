"""Subprocess helpers for the tests of ranks, signals and launch scripts."""

import contextlib
import os
import signal
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from tests.helpers import DATA_SETTINGS, filter_settings, get_tiny_settings

TESTS_DIRECTORY = Path(__file__).parent
FAULTY_COMMAND = (sys.executable, TESTS_DIRECTORY / "training" / "faulty_rnnhub.py")

posix_only = pytest.mark.skipif(os.name != "posix", reason="needs POSIX signals and a shell")


def start_process(*command, cwd=None, **variables):
    path = os.pathsep.join([str(Path(sys.executable).parent), variables.pop("PATH", os.environ["PATH"])])
    python_path = os.pathsep.join(filter(None, [str(TESTS_DIRECTORY.parent), os.environ.get("PYTHONPATH")]))
    environment = os.environ | {"PYTHONPATH": python_path, "PATH": path, "OMP_NUM_THREADS": "1"}
    environment |= {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    return subprocess.Popen(
        [str(part) for part in command],
        env=environment | {name: str(value) for name, value in variables.items()},
        cwd=cwd,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
    )


def wait_for_process(process):
    """Wait for `process` and all that inherit its pipes. A timeout fails the test and kills the process group."""
    try:
        stdout, stderr = process.communicate(timeout=300)
    finally:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(process.pid, signal.SIGKILL)
    return subprocess.CompletedProcess(process.args, process.returncode, stdout, stderr)


def run_process(*command, **variables):
    return wait_for_process(start_process(*command, **variables))


def assert_succeeded(result):
    assert result.returncode == 0, result.stderr
    return result


def find_free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def write_recipe(directory, task, data, **settings):
    """Write a recipe for a tiny run with dropout, and return the `rnnhub train` arguments except --out."""
    (recipe := directory / "recipe.yaml").write_text(f"task: {task}\ncheckpoint_seconds: 0\n")
    regularization = {"model.dropout": 0.2, "model.embedding_dropout": 0.1, "model.weight_dropout": 0.1}
    values = get_tiny_settings(task) | filter_settings(task, regularization)
    values |= {"data.source": data, "data.batch_size": 8, "trainer.max_epochs": 3}
    values |= {f"data.{key}": value for key, value in DATA_SETTINGS[task].items()}
    return [recipe, *(f"{key}={value}" for key, value in (values | settings).items())]


def assert_same_weights(first, second, tolerance=0.0):
    weights = [load_file(directory / "model.safetensors") for directory in (first, second)]
    torch.testing.assert_close(*weights, rtol=0, atol=tolerance)
