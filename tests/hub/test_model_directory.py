import json
import os
import shutil
import subprocess
import sys

import pytest
import safetensors.torch
import torch

import rnnhub
from rnnhub.hub import resolve, serialization
from rnnhub.hub.manifest import CARD_NAME, CONFIG_NAME, MODEL_FILE_NAMES, TOKENIZER_NAME, WEIGHTS_NAME
from rnnhub.hub.serialization import deserialize_weights, serialize_weights
from tests.helpers import MODEL_TYPES, edit_json, fit_tiny_module, get_tiny_model_directory, write_classification_data


@pytest.fixture
def directory(tmp_path):
    return shutil.copytree(get_tiny_model_directory("classification"), tmp_path / "model")


def read_files(directory):
    return {path.name: path.read_bytes() for path in directory.iterdir()}


def assert_load_fails(directory, message):
    with pytest.raises(rnnhub.RnnhubError, match=message) as error:
        rnnhub.pipeline(directory)
    assert "\n" not in str(error.value)


def test_load_and_save_round_trips(directory, tmp_path):
    model = rnnhub.from_pretrained(directory)
    assert not model.training
    assert all(weight.requires_grad for weight in model.parameters())
    model.save_pretrained(tmp_path / "again")
    assert sorted(read_files(tmp_path / "again")) == sorted(MODEL_FILE_NAMES)
    assert read_files(tmp_path / "again") | {CARD_NAME: None} == read_files(directory) | {CARD_NAME: None}


@pytest.mark.parametrize("name", [CONFIG_NAME, WEIGHTS_NAME, TOKENIZER_NAME])
@pytest.mark.parametrize("corruption", ["missing", "empty", "cut", "pointer"])
def test_loading_reports_corrupted_file(directory, name, corruption):
    original = (directory / name).read_bytes()
    (directory / name).unlink()
    if corruption != "missing":
        pointer = b"version https://git-lfs.github.com/spec/v1\n"
        (directory / name).write_bytes({"empty": b"", "cut": original[:-40], "pointer": pointer}[corruption])
    assert_load_fails(directory, name)


@pytest.mark.parametrize("name", [WEIGHTS_NAME, TOKENIZER_NAME])
def test_loading_rejects_files_of_different_models(directory, name):
    shutil.copy(get_tiny_model_directory("tagging") / name, directory / name)
    assert_load_fails(directory, "do not belong together")


@pytest.mark.parametrize("model_type", MODEL_TYPES)
def test_checksum_detects_flipped_bit(tmp_path, model_type):
    directory = shutil.copytree(get_tiny_model_directory(model_type), tmp_path / "model")
    original = (directory / WEIGHTS_NAME).read_bytes()
    (directory / WEIGHTS_NAME).write_bytes(original[:-1] + bytes([original[-1] ^ 1]))
    assert_load_fails(directory, "model.safetensors is damaged, or is not the one that was saved")


def test_loading_rejects_modified_tokenizer_unless_checksum_is_removed(directory):
    def swap_token_ids(saved):
        ids = saved["model"]["vocab"]
        ids["great"], ids["awful"] = ids["awful"], ids["great"]

    edit_json(directory / TOKENIZER_NAME, swap_token_ids)
    assert_load_fails(directory, "tokenizer.json is damaged, or is not the one that was saved")
    edit_json(directory / CONFIG_NAME, lambda config: config["checksums"].pop(TOKENIZER_NAME))
    assert rnnhub.pipeline(directory)("the great old")[0]["label"] == "negative"


def test_loading_opens_only_model_directory_without_pickle_or_network(tmp_path):
    directories = [
        shutil.copytree(get_tiny_model_directory(model_type), tmp_path / model_type) for model_type in MODEL_TYPES
    ]
    (external_path := tmp_path / "outside.txt").write_text("a 1 2")

    def insert_external_paths(config):
        config["about"]["base_model"], config["checksums"]["../outside.txt"] = str(external_path), "0"
        if config["task"] in ("tagging", "classification", "embedding", "trees"):
            config["model"]["embeddings"] = str(external_path)

    for directory in directories:
        edit_json(directory / CONFIG_NAME, insert_external_paths)
        torch.save({}, directory / "pytorch_model.bin")
    code = (
        "import sys, rnnhub;"
        "sys.addaudithook(lambda event, about: event.startswith(('open', 'pickle', 'socket')) and print(event, about));"
        "[rnnhub.from_pretrained(path) for path in sys.argv[1:]]"
    )
    events = subprocess.check_output([sys.executable, "-c", code, *directories], text=True).splitlines()
    assert {event.split()[0] for event in events} == {"open"}
    assert sum(WEIGHTS_NAME in event for event in events) == len(MODEL_TYPES)
    assert not [event for event in events if "outside.txt" in event or "pytorch_model" in event]


def test_finetune_ignores_paths_in_config(directory, tmp_path):
    edit_json(directory / CONFIG_NAME, lambda config: config["model"].update(embeddings="../nowhere.txt"))
    entry = rnnhub.finetune(
        directory, write_classification_data(tmp_path, 30), tmp_path / "out", {"trainer.max_epochs": 1}
    )
    assert entry.task == "classification"


@pytest.mark.parametrize("change", [{"head.bias": None}, {"extra": torch.ones(1)}, {"head.bias": torch.arange(3)}])
def test_loading_rejects_mismatched_weights(directory, change):
    changed = safetensors.torch.load((directory / WEIGHTS_NAME).read_bytes()) | change
    safetensors.torch.save_file({name: t for name, t in changed.items() if t is not None}, directory / WEIGHTS_NAME)
    assert_load_fails(directory, f"do not belong together: {next(iter(change))} should be")


@pytest.mark.parametrize(
    ("change", "model", "message"),
    [
        ({"format_version": 2, "novelty": 1}, {}, "has format 2, but this rnnhub reads up to 1. Upgrade"),
        ({"format_version": None}, {}, "is not an rnnhub model"),
        ({"task": "dreaming"}, {}, "Unknown task 'dreaming'"),
        ({"about": []}, {}, "damaged config.json"),
        ({}, {"cell": "os.system"}, "Unknown cell 'os.system'.*entry point"),
        ({}, {"hidden_size": 65_536, "num_layers": 8}, "do not belong together"),
        ({}, {"labels": []}, "at least one label"),
    ],
)
def test_loading_rejects_invalid_config(directory, change, model, message):
    config = json.loads((directory / CONFIG_NAME).read_bytes())
    (directory / CONFIG_NAME).write_text(json.dumps(config | change | {"model": config["model"] | model}))
    assert_load_fails(directory, message)


def test_from_pretrained_rejects_model_of_another_task(directory):
    with pytest.raises(rnnhub.RnnhubError, match="is for classification, not for tagging"):
        rnnhub.TaggingModule.from_pretrained(directory)


def test_serialize_weights_bounds_quantization_error():
    exact = {"large": torch.randn(512, 512) * torch.rand(512, 1), "small": torch.randn(8, 8), "bias": torch.randn(8)}
    exact["large"][0] = 0
    stored = {storage: serialize_weights(exact, storage) for storage in ("float32", "float16", "int8")}
    assert [round(len(data) / 512**2) for data in stored.values()] == [4, 2, 1]
    torch.testing.assert_close(deserialize_weights(stored["float32"]), exact, rtol=0, atol=0)
    rounded = deserialize_weights(stored["int8"])
    assert ((rounded["large"] - exact["large"]).abs() <= exact["large"].abs().amax(1, keepdim=True) / 253).all()
    assert torch.equal(rounded["small"], exact["small"].half().float())
    assert torch.equal(rounded["bias"], exact["bias"])


def test_copy_with_storage_dtype_matches_loaded_model(tmp_path, monkeypatch):
    monkeypatch.setattr(serialization, "MIN_INT8_ELEMENTS", 1)
    module = fit_tiny_module(
        "classification", write_classification_data(tmp_path), epochs=1, storage="int8", norm="batch"
    )
    module.save_pretrained(tmp_path / "model")
    loaded = rnnhub.from_pretrained(tmp_path / "model")
    torch.testing.assert_close(loaded.state_dict(), module.model.copy_with_storage_dtype().state_dict(), rtol=0, atol=0)
    assert not torch.equal(loaded.head.weight, module.model.head.weight)


def test_save_pretrained_replaces_model_but_not_user_files(directory, tmp_path):
    tagger = rnnhub.from_pretrained(get_tiny_model_directory("tagging"))
    tagger.save_pretrained(directory)
    assert rnnhub.from_pretrained(directory).task == "tagging"
    (tmp_path / CARD_NAME).write_text("mine")
    with pytest.raises(rnnhub.RnnhubError, match="README.md was not written by rnnhub"):
        tagger.save_pretrained(tmp_path)
    with pytest.raises(rnnhub.RnnhubError, match="Cannot save the model"):
        tagger.save_pretrained(tmp_path / CARD_NAME)
    assert (tmp_path / CARD_NAME).read_text() == "mine"


def test_save_pretrained_keeps_previous_model_on_full_disk(directory, monkeypatch):
    before, tagger, write = (
        read_files(directory),
        rnnhub.from_pretrained(get_tiny_model_directory("tagging")),
        type(directory).write_bytes,
    )

    def write_until_full(path, data):
        if TOKENIZER_NAME in path.name:
            raise OSError(28, "No space left on device")
        return write(path, data)

    monkeypatch.setattr(type(directory), "write_bytes", write_until_full)
    with pytest.raises(rnnhub.RnnhubError, match="No space left"):
        tagger.save_pretrained(directory)
    assert read_files(directory) == before


def make_failing_function(call_count, function):
    remaining = iter(range(call_count))

    def call_or_fail(*arguments):
        if next(remaining, None) is None:
            raise OSError(5, "Input/output error")
        return function(*arguments)

    return call_or_fail


@pytest.mark.parametrize("call_count", range(len(MODEL_FILE_NAMES)))
def test_save_pretrained_keeps_previous_model_on_fsync_failure(directory, monkeypatch, call_count):
    before, tagger = read_files(directory), rnnhub.from_pretrained(get_tiny_model_directory("tagging"))
    monkeypatch.setattr(os, "fsync", make_failing_function(call_count, os.fsync))
    with pytest.raises(rnnhub.RnnhubError, match="Cannot save"):
        tagger.save_pretrained(directory)
    assert read_files(directory) == before


def test_interrupted_save_is_rejected_on_load(directory, monkeypatch):
    edit_json(directory / CONFIG_NAME, lambda config: config.pop("checksums"))
    model = rnnhub.from_pretrained(directory)
    model.head.bias.data += 1
    with monkeypatch.context() as patch:
        patch.setattr(type(directory), "replace", make_failing_function(1, type(directory).replace))
        with pytest.raises(rnnhub.RnnhubError, match="Cannot save"):
            model.save_pretrained(directory)
    assert_load_fails(directory, "do not belong together")
    model.save_pretrained(directory)
    assert torch.equal(rnnhub.from_pretrained(directory).head.bias, model.head.bias)


def test_model_name_resolves_to_bundled_model(directory, tmp_path, monkeypatch):
    shutil.copytree(get_tiny_model_directory("tagging"), tmp_path / "model_cards/model")
    monkeypatch.setattr(resolve, "get_bundled_directory", tmp_path.joinpath)
    monkeypatch.chdir(tmp_path)
    assert [rnnhub.from_pretrained(name).task for name in ("model", "./model")] == ["tagging", "classification"]
    (entry,) = rnnhub.list_models(task="tagging")
    assert (entry.name, entry.size) == (
        "model",
        sum(map(len, read_files(get_tiny_model_directory("tagging")).values())),
    )
    assert rnnhub.list_models(task="classification") == rnnhub.list_models(language="zh") == []
    assert_load_fails("modle", "Unknown model 'modle'. Did you mean 'model'")
    assert_load_fails("ner", "'ner' is a task, not a model. Its models are: model.")
    for name in ("model_cards/typo", "./typo", "~typo"):
        assert_load_fails(name, "No such model directory")
    assert_load_fails(None, "not a NoneType")
