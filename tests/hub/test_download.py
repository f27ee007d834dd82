"""The real Hugging Face client against a loopback mock. It reads settings at import, so each run is a process."""

import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

import rnnhub
from rnnhub.hub.manifest import CONFIG_NAME, MODEL_FILE_NAMES, TOKENIZER_NAME, WEIGHTS_NAME
from tests.helpers import get_tiny_model_directory, write_classification_data
from tests.hub.mock_hub import TOKEN, Hub

pytestmark = pytest.mark.slow


def read_model_files(task, names=MODEL_FILE_NAMES):
    return {name: (get_tiny_model_directory(task) / name).read_bytes() for name in names}


@pytest.fixture
def hub():
    """A function-scoped mock Hub, which the test may stop."""
    hub = Hub()
    repo = hub.add_repo("me/model", read_model_files("tagging"))
    repo.refs["v1"] = repo.refs["main"]
    repo.create_commit(read_model_files("classification", MODEL_FILE_NAMES[:3]))  # with no card
    hub.add_repo("me/private", read_model_files("tagging"), private=True)
    hub.add_repo("me/gated", read_model_files("tagging"), gated=True)
    hub.add_repo("me/half", read_model_files("tagging", [CONFIG_NAME, TOKENIZER_NAME]))
    hub.add_repo("me/bert", {CONFIG_NAME: b'{"model_type": "bert"}', "model.safetensors": b"large"})
    hub.add_repo("me/gguf", {"model.gguf": b"large"})
    yield hub
    hub.stop()


@pytest.fixture
def run_command(hub, tmp_path):
    def run_command(*arguments, **variables):
        environment = hub.make_environment(tmp_path / "hf") | variables
        options = {"cwd": tmp_path, "env": environment, "capture_output": True, "text": True, "timeout": 120}
        return subprocess.run([sys.executable, "-m", "rnnhub", *arguments], **options)

    return run_command


def test_revision_downloads_once_and_then_loads_offline(hub, run_command):
    assert json.loads(run_command("info", "me/model@v1", "--json").stdout)["task"] == "tagging"
    assert json.loads(run_command("info", "me/model", "--json").stdout)["task"] == "classification"
    # The branch may move between two files, so all but the first are requested by commit.
    assert all(path.endswith(CONFIG_NAME) for path in hub.requested_paths if "/main/" in path or "/v1/" in path)

    hub.requested_paths.clear()
    (entity,) = json.loads(run_command("predict", "me/model@v1", "we saw Oslo .", "--json", HF_HUB_OFFLINE="1").stdout)
    assert entity == pytest.approx(rnnhub.pipeline(get_tiny_model_directory("tagging"))("we saw Oslo .")[0])
    pinned = f"me/model@{hub.repos['me/model'].refs['main']}"
    assert json.loads(run_command("info", pinned, "--json").stdout)["task"] == "classification"
    assert hub.requested_paths == []

    hub.stop()
    assert json.loads(run_command("info", "me/model", "--json").stdout)["task"] == "classification"


def test_download_is_shared_by_processes_and_repeated_if_corrupted(hub, run_command, tmp_path):
    with ThreadPoolExecutor(3) as pool:
        for result in pool.map(run_command, ["info"] * 3, ["me/model@v1"] * 3):
            assert result.returncode == 0, result.stderr
    (cached,) = (tmp_path / "hf").rglob(f"snapshots/*/{WEIGHTS_NAME}")
    original = read_model_files("tagging")[WEIGHTS_NAME]
    assert cached.read_bytes() == original
    cached.write_bytes(original[:100])
    assert run_command("info", "me/model@v1").returncode == 0
    assert cached.read_bytes() == original


@pytest.mark.parametrize(
    ("name", "variables", "message"),
    [
        ("me/nothing", {"HF_TOKEN": TOKEN}, "'me/nothing' is neither a directory nor a repository on the Hugging Face"),
        ("me/private", {"HF_TOKEN": ""}, "If it is private, run `hf auth login`, or set HF_TOKEN."),
        ("me/gated", {}, "me/gated is gated. Ask for access"),
        ("me/model@v2", {}, "me/model has no branch, tag or commit 'v2'."),
        ("me/model", {"HF_HUB_OFFLINE": "1"}, "nor in the cache, and does not download: HF_HUB_OFFLINE is set."),
        ("me/bert", {}, "me/bert is not an rnnhub model: its config.json has no format_version."),
        ("me/gguf", {}, "me/gguf is not an rnnhub model: it has no config.json."),
        ("me/half", {}, " has no model.safetensors."),
    ],
)
def test_download_failure_prints_one_line(hub, run_command, name, variables, message):
    result = run_command("info", name, **variables)
    assert (result.returncode, result.stdout) == (1, "")
    assert [message in line for line in result.stderr.splitlines()] == [True]
    assert name == "me/half" or not any("safetensors" in path for path in hub.requested_paths)


def test_finetune_resolves_base_once_and_records_its_name(hub, run_command, tmp_path):
    source = write_classification_data(tmp_path)
    result = run_command("finetune", "me/model", source, "trainer.max_steps=1", "--out", "out")
    assert result.returncode == 0, result.stderr
    assert rnnhub.from_pretrained(tmp_path / "out").about.base_model == "me/model"
    finetune_request_count, hub.requested_paths[:] = (
        hub.requested_paths.count(f"/me/model/resolve/main/{CONFIG_NAME}"),
        [],
    )
    run_command("info", "me/model", HF_HOME=str(tmp_path / "cold"))
    assert finetune_request_count == hub.requested_paths.count(f"/me/model/resolve/main/{CONFIG_NAME}") > 0
