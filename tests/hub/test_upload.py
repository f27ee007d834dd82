"""Every push here runs in a process whose Hugging Face client points at the mock Hub."""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest
from huggingface_hub import ModelCard

import rnnhub
from rnnhub.hub.manifest import CARD_NAME, CONFIG_NAME, MODEL_FILE_NAMES, TOKENIZER_NAME, WEIGHTS_NAME
from rnnhub.hub.resolve import list_bundled_models
from rnnhub.serve.models import resolve_served_models
from tests.helpers import TINY_SETTINGS, fit_tiny_module, get_tiny_model_directory, run_cli, write_classification_data
from tests.hub.mock_hub import TOKEN, Hub
from tests.processes import TESTS_DIRECTORY, assert_succeeded, posix_only, run_process

pytestmark = pytest.mark.slow

EXPECTED_FILE_NAMES = {".gitattributes", *MODEL_FILE_NAMES}


@pytest.fixture
def directory(tmp_path):
    return shutil.copytree(get_tiny_model_directory("tagging"), tmp_path / "model")


@pytest.fixture
def push_model(client):
    def push_model(*arguments):
        outcome = client(run_cli, "push", *arguments)
        assert outcome.status == 0, outcome.err
        return outcome.out.strip()

    return push_model


@pytest.fixture
def run_failing_command(client):
    def run_failing_command(*arguments, command="push", token=TOKEN):
        outcome = client(run_cli, command, *arguments, token=token)
        assert (outcome.status, outcome.out, outcome.err.count("\n")) == (1, "", 1), outcome
        return outcome.err

    return run_failing_command


def predict_text(model, text):
    return rnnhub.pipeline(model)(text)


def test_push_excludes_checkpoints_data_and_local_paths(hub, client, push_model, tmp_path):
    (private := tmp_path / "private-place").mkdir()
    data, output_directory = write_classification_data(private, 30), private / "out"
    recipe = {"task": "classification", "data": {"source": str(data)}}
    rnnhub.train(recipe, output_directory, TINY_SETTINGS | {"trainer.max_epochs": 1})
    assert list(output_directory.rglob("*.ckpt"))
    shutil.copy(data, output_directory)
    (output_directory / ".env").write_text(f"HF_TOKEN={TOKEN}")

    pinned, repo = push_model(output_directory, "me/reviews", "--message", "First try"), hub.repos["me/reviews"]
    assert (pinned, repo.private, repo.messages[1:]) == (f"me/reviews@{repo.refs['main']}", True, ["First try"])
    assert repo.files.keys() == EXPECTED_FILE_NAMES
    assert all(
        repo.files[name] == (output_directory / name).read_bytes()
        for name in (CONFIG_NAME, WEIGHTS_NAME, TOKENIZER_NAME)
    )
    assert repo.files[CARD_NAME].decode() == (output_directory / CARD_NAME).read_text("utf-8").replace(
        "('out')", '("me/reviews")'
    )
    assert b'pipeline("me/reviews")' in repo.files[CARD_NAME]
    for secret in ("private-place", TOKEN, *data.read_text("utf-8").splitlines()[1:]):
        assert not any(secret.encode() in content for content in repo.files.values())
    assert client(predict_text, pinned, "a great day") == predict_text(output_directory, "a great day")


def test_push_replaces_model_and_keeps_previous_commit(hub, client, push_model, directory):
    first, repo = push_model(directory, "me/model"), hub.repos["me/model"]
    assert push_model(directory, "me/model") == first
    repo.create_commit(repo.files | {"notes.txt": b"mine"})
    numeric = shutil.copytree(list_bundled_models()["forecast-sunspots"], directory.with_name("numeric"))
    shutil.copy(directory / TOKENIZER_NAME, numeric)
    push_model(numeric, "me/model")
    assert repo.files.keys() == EXPECTED_FILE_NAMES - {TOKENIZER_NAME} | {"notes.txt"}
    assert json.loads(client(run_cli, "info", "me/model", "--json").out)["task"] == "forecasting"
    assert client(predict_text, first, "we saw Oslo .") == predict_text(directory, "we saw Oslo .")


def get_served_card(name):
    return resolve_served_models([name])[name].card


def test_pushed_model_is_served_with_its_name_and_card(client, push_model, directory):
    assert 'rnnhub.pipeline("me/model")' in client(get_served_card, push_model(directory, "me/model"))


def test_push_never_changes_repository_visibility(hub, push_model, run_failing_command, directory):
    push_model(directory, "me/open", "--public")
    push_model(directory, "me/closed")
    other = get_tiny_model_directory("classification")
    assert "me/open exists and is public. To publish there, add --public" in run_failing_command(other, "me/open")
    assert "hf repos settings me/closed --public" in run_failing_command(other, "me/closed", "--public")
    assert [(repo.private, len(repo.commits)) for repo in hub.repos.values()] == [(False, 2), (True, 2)]
    push_model(other, "me/open", "--public")
    assert hub.repos["me/open"].files[WEIGHTS_NAME] == (other / WEIGHTS_NAME).read_bytes()


def test_push_overwrites_only_rnnhub_model_or_new_repository(hub, push_model, run_failing_command, directory):
    for name, files in {
        "me/bert": {CONFIG_NAME: b'{"model_type": "bert"}'},
        "me/gguf": {CARD_NAME: b"#", "a.gguf": b"0"},
    }.items():
        repo = hub.add_repo(name, files, private=True)
        assert "contains something other than an rnnhub model" in run_failing_command(directory, name)
        assert repo.files == files
    repo = hub.add_repo("me/new", {CARD_NAME: b"---\nlicense: mit\n---\n", "LICENSE": b"MIT"}, private=True)
    push_model(directory, "me/new")
    assert repo.files.keys() == {"LICENSE", *MODEL_FILE_NAMES}


def append_bytes(path, text):
    path.write_bytes(path.read_bytes() + text)


def set_example(directory, text):
    config = json.loads((directory / CONFIG_NAME).read_bytes())
    config["about"]["example"] = text
    (directory / CONFIG_NAME).write_text(json.dumps(config))


def link_card(directory):
    (directory / CARD_NAME).rename(directory.parent / "diary.md")
    (directory / CARD_NAME).symlink_to(directory.parent / "diary.md")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (
            lambda directory: append_bytes(directory / CARD_NAME, b"token=hf_" + b"x" * 34),
            "README.md contains a Hugging Face token",
        ),
        (
            lambda directory: append_bytes(directory / CARD_NAME, f"See {directory}.".encode()),
            "README.md names a path of this machine",
        ),
        (
            lambda directory: set_example(directory, str(directory / "gone.wav")),
            "config.json names a path of this machine",
        ),
        (lambda directory: append_bytes(directory / CARD_NAME, b"\xff"), "README.md is not in UTF-8"),
        pytest.param(link_card, "README.md is a link", marks=posix_only),
        (lambda directory: (directory / CARD_NAME).unlink(), "cannot read README.md"),
        (lambda directory: (directory / WEIGHTS_NAME).write_bytes(b"half"), "model.safetensors is damaged"),
        (lambda directory: (directory / CONFIG_NAME).write_text("{}"), "is not an rnnhub model"),
    ],
)
def test_push_rejects_invalid_directory_before_any_request(hub, run_failing_command, directory, change, message):
    change(directory)
    assert message in (error_output := run_failing_command(directory, "me/model"))
    assert "x" * 34 not in error_output
    assert hub.requested_paths == []


def test_push_accepts_text_that_resembles_path(push_model, directory):
    append_bytes(directory / CARD_NAME, f"/person/artist, and/or https://example.org{directory.as_posix()}".encode())
    push_model(directory, "me/model")


@pytest.mark.parametrize(
    ("arguments", "token", "message"),
    [
        (["model", "me/model"], "", "Pushing needs a login to the Hugging Face Hub that may write: run `hf auth"),
        (["model", "me/model"], "expired", "Cannot push to me/model: the Hugging Face Hub does not accept your login"),
        (["model", "them/model"], TOKEN, "returned status 403, You have no right to write there."),
        (["model", "model"], TOKEN, "A repository is given as owner/name"),
        (["model", "me/model@v1"], TOKEN, "A repository is given as owner/name"),
        (["model", "me/.."], TOKEN, "Cannot push to 'me/..'"),
        (["runs/typo", "me/model"], TOKEN, "No such model directory: runs/typo"),
    ],
)
def test_push_failure_prints_one_line(hub, run_failing_command, directory, arguments, token, message):
    assert message in run_failing_command(*arguments, token=token)
    assert hub.repos == {}


def test_push_reports_card_validation_error(run_failing_command, directory):
    (directory / CARD_NAME).write_text("---\nlicense: do as you like\n---\n")
    assert 'Invalid metadata in README.md. - "license" must be one of the listed identifiers.' in run_failing_command(
        directory, "me/model"
    )


def push_from_python():
    module = fit_tiny_module("classification", write_classification_data(Path(), 30), epochs=1)
    module.save_pretrained("kept")
    return [
        module.push_to_hub("me/module", commit_message="From a module"),
        rnnhub.from_pretrained("kept").push_to_hub("me/network", private=None),
        rnnhub.push(Path("kept"), "me/folder", private=False),
    ]


def test_push_uploads_same_weights_from_module_model_and_directory(hub, client, tmp_path):
    assert client(push_from_python) == [f"{name}@{repo.refs['main']}" for name, repo in hub.repos.items()]
    assert [repo.private for repo in hub.repos.values()] == [True, True, False]
    for name, repo in hub.repos.items():
        assert repo.files.keys() == EXPECTED_FILE_NAMES
        assert repo.files[WEIGHTS_NAME] == (tmp_path / "kept" / WEIGHTS_NAME).read_bytes()
        card = ModelCard(repo.files[CARD_NAME].decode())
        assert f'rnnhub.pipeline("{name}")' in card.text
        assert card.data.eval_results[0].dataset_split == "validation"
    assert hub.repos["me/module"].messages[-1] == "From a module"


TWO_RANK_SCRIPT = """
import pathlib, sys
from tests.helpers import make_data_module, make_quiet_trainer, make_tiny_module

module = make_tiny_module("classification")
data = make_data_module("classification", sys.argv[1])
make_quiet_trainer(max_epochs=1, devices=2, strategy="ddp").fit(module, data)
pathlib.Path(f"rank-{module.global_rank}").write_text(str(module.push_to_hub("me/model")))
"""


@posix_only
def test_push_runs_only_on_rank_zero(hub, tmp_path):
    hub.repos.clear()
    hub.requested_paths.clear()
    (tmp_path / "train.py").write_text(TWO_RANK_SCRIPT)
    with mock.patch.dict(os.environ, hub.make_environment(tmp_path / "hf"), clear=True):
        assert_succeeded(run_process(sys.executable, "train.py", write_classification_data(tmp_path, 40), cwd=tmp_path))
    results = [(tmp_path / f"rank-{rank}").read_text() for rank in (0, 1)]
    assert results == [f"me/model@{hub.repos['me/model'].refs['main']}", "None"]
    assert hub.requested_paths.count("/api/repos/create") == 1


def test_push_to_unreachable_hub_prints_one_line(directory, tmp_path):
    (stopped_hub := Hub()).stop()
    command = [sys.executable, "-m", "rnnhub", "push", directory, "me/model"]
    result = subprocess.run(
        command, env=stopped_hub.make_environment(tmp_path), capture_output=True, text=True, timeout=120
    )
    assert re.fullmatch(r"rnnhub: Cannot push to me/model: the Hugging Face Hub is unreachable .*\n", result.stderr)


def test_push_bundled_uploads_all_and_publishes_only_open_licenses(hub, client):
    outcome = client(run_cli, "push-bundled", "acme", "--public")
    assert [line.partition("@")[0] for line in outcome.out.split()] == [
        f"acme/{name}" for name in list_bundled_models()
    ]
    for name, directory in list_bundled_models().items():
        repo = hub.repos[f"acme/{name}"]
        assert repo.files.keys() == {".gitattributes", *(path.name for path in directory.iterdir())}
        assert repo.files[WEIGHTS_NAME] == (directory / WEIGHTS_NAME).read_bytes()
        assert f'rnnhub.pipeline("acme/{name}")'.encode() in repo.files[CARD_NAME]
        assert repo.private == (f"The data of {name} has no open licence" in outcome.err)
    expected = {"ner-en": True, "sentiment-en": True, "translate-de-en": True, "lm-poems-zh": False}
    assert {name: hub.repos[f"acme/{name}"].private for name in expected} == expected


def push_two_bundled(*options):
    entries = [entry for entry in rnnhub.list_models() if entry.name in ("forecast-sunspots", "lm-poems-zh")]
    with mock.patch("rnnhub.workflows.push.list_models", return_value=entries):
        return run_cli("push-bundled", "acme", *options).status


@pytest.mark.parametrize(
    ("options", "status", "private"),
    [([], 0, [True, True]), (["--public", "--any-terms"], 0, [False, False]), (["--any-terms"], 1, [])],
)
def test_push_bundled_is_private_by_default(hub, client, options, status, private):
    assert client(push_two_bundled, *options) == status
    assert [repo.private for repo in hub.repos.values()] == private


def run_python(code):
    exec(code, {})


def test_models_page_examples_run(hub, client):
    """Tested here because the runner of the other pages would push to the real Hub."""
    page = (TESTS_DIRECTORY.parent / "docs" / "models.md").read_text("utf-8")
    for language, code in re.findall(r"```(\w+)\n(.*?)```", page, re.DOTALL):
        if language == "python":
            client(run_python, code)
        for command in re.findall("^rnnhub (.*)", code, re.MULTILINE) if language == "sh" else ():
            outcome = client(run_cli, *shlex.split(command, comments=True))
            assert outcome.status == 0, outcome.err
    assert {"me/tickets", "acme/ner-en"} <= hub.repos.keys()
