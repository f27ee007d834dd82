"""Invalid model directories and oversized inputs are rejected within resource limits. One process runs all cases."""

import json
import os
import re
import shutil
import sys

import numpy as np
import pytest

from rnnhub.hub.manifest import CONFIG_NAME, TOKENIZER_NAME, WEIGHTS_NAME
from tests.audio.sounds import make_flac_with_declared_length
from tests.helpers import MODEL_TYPES, TEXT_TASKS, edit_json, get_tiny_model_directory
from tests.processes import TESTS_DIRECTORY, run_process

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's limit on a process's memory"),
    pytest.mark.xdist_group("limits"),
]
MISMATCH_MESSAGE, GIGABYTE = "do not belong together", 2**30


def edit_config(**values):
    return lambda directory: edit_json(directory / CONFIG_NAME, lambda saved: saved.update(values))


def edit_model_config(**values):
    return lambda directory: edit_json(directory / CONFIG_NAME, lambda saved: saved["model"].update(values))


def edit_tokenizer(edit):
    """Return a function that edits the tokenizer and clears the checksums, which would detect the edit first."""
    return lambda directory: (edit_config(checksums={})(directory), edit_json(directory / TOKENIZER_NAME, edit))


def resize_file(name, fraction=1, extra=0):
    return lambda directory: os.truncate(directory / name, int((directory / name).stat().st_size * fraction) + extra)


def replace_file(name, create_file):
    return lambda directory: ((directory / name).unlink(), create_file(directory / name))


def write_large_weights(path):
    """Write a valid 4 GiB safetensors file, sparse so that it uses no disk space."""
    header = json.dumps({"wte": {"dtype": "F32", "shape": [GIGABYTE], "data_offsets": [0, 4 * GIGABYTE]}}).encode()
    path.write_bytes(len(header).to_bytes(8, "little") + header)
    os.truncate(path, 8 + len(header) + 4 * GIGABYTE)


def multiply_columns(directory):
    edit_json(directory / CONFIG_NAME, lambda saved: saved["model"].update(columns=saved["model"]["columns"] * 2500))
    edit_model_config(window=65_536)(directory)


PADDING = {"strategy": {"Fixed": 10**10}, "direction": "Right", "pad_id": 0, "pad_type_id": 0, "pad_token": "a"}
TRUNCATION = {"direction": "Right", "max_length": 2, "strategy": "LongestFirst", "stride": 0}
# (model type, case name) -> (function that modifies the model directory, expected error pattern).
INVALID_DIRECTORIES = {
    **{
        (model_type, "cut weights"): (resize_file(WEIGHTS_NAME, 0.9), "model.safetensors is damaged")
        for model_type in MODEL_TYPES
    },
    **{
        (model_type, "cut config"): (resize_file(CONFIG_NAME, 0.9), "damaged config.json") for model_type in MODEL_TYPES
    },
    **{(model_type, "newer"): (edit_config(format_version=2), "Upgrade") for model_type in MODEL_TYPES},
    **{
        (model_type, "large weights"): (replace_file(WEIGHTS_NAME, write_large_weights), MISMATCH_MESSAGE)
        for model_type in MODEL_TYPES
    },
    **{
        (k, "large layers"): (edit_model_config(hidden_size=65_536, num_layers=256), MISMATCH_MESSAGE)
        for k in MODEL_TYPES
        if k != "ngram"
    },
    **{
        (k, "absurd layers"): (edit_model_config(num_layers=10**9), "model.num_layers")
        for k in MODEL_TYPES
        if k != "ngram"
    },
    **{
        (model_type, "cut tokenizer"): (resize_file(TOKENIZER_NAME, 0.9), "tokenizer.json cannot be read")
        for model_type in TEXT_TASKS
    },
    **{
        ("tagging", f"{name} {fault}"): (edit, message)
        for name in (CONFIG_NAME, WEIGHTS_NAME, TOKENIZER_NAME)
        for fault, edit, message in [
            ("endless", replace_file(name, lambda path: path.symlink_to("/dev/zero")), f"{name} is not a file"),
            ("pipe", replace_file(name, lambda path: os.mkfifo(path)), f"{name} is not a file"),
            ("padded", resize_file(name, extra=4 * GIGABYTE), f"{name} (is damaged|of .* bytes, and the limit)"),
        ]
    },
    ("tagging", "nested"): (
        replace_file(CONFIG_NAME, lambda path: path.write_text("[" * 10**6)),
        "damaged config.json",
    ),
    ("tagging", "labels"): (edit_model_config(labels=list(map(str, range(100_000)))), "the limit is 4,096"),
    ("classification", "labels"): (edit_model_config(labels=list(map(str, range(100_000)))), MISMATCH_MESSAGE),
    ("classification", "padding"): (edit_tokenizer(lambda saved: saved.update(padding=PADDING)), "pads, truncates"),
    ("classification", "truncation"): (
        edit_tokenizer(lambda saved: saved.update(truncation=TRUNCATION)),
        "pads, truncates",
    ),
    ("ngram", "tables"): (edit_model_config(table_sizes=[10**12, 10**12]), MISMATCH_MESSAGE),
    ("ngram", "absurd tables"): (edit_model_config(table_sizes=[10**30, 1]), "model.table_sizes"),
    ("ngram", "order"): (edit_model_config(ngram=10**9), "model.ngram"),
    ("translation", "beams"): (edit_model_config(num_beams=10**9), "model.num_beams"),
    ("translation", "decoder"): (edit_model_config(decoder_size=65_536, decoder_layers=256), MISMATCH_MESSAGE),
    ("speech", "bins"): (edit_model_config(mel_bins=10**9), "model.mel_bins"),
    ("speech", "lookahead"): (edit_model_config(lookahead=10**9), "model.lookahead"),
    ("forecasting", "window"): (edit_model_config(window=10**9), "model.window"),
    ("forecasting", "columns"): (multiply_columns, "a forecast would hold"),
    ("trees", "nodes"): (edit_model_config(node_size=65_536, parser_size=65_536), MISMATCH_MESSAGE),
}
OVERSIZED_INPUTS = {
    **{(model_type, "long text"): r"limit (is|of) [\d,]+" for model_type in [*TEXT_TASKS, "ngram"]},
    ("signals", "long sequence"): "the limit is 2,000,000",
    ("trees", "deep tree"): "1,000",
    ("trees", "wide tree"): "5,000",
    ("speech", "long recording"): "limit of 24 hours",
    ("speech", "long samples"): "limit of 24 hours",
}
EXPECTED_ERRORS = {case: message for case, (_, message) in INVALID_DIRECTORIES.items()} | OVERSIZED_INPUTS


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    temporary_directory = tmp_path_factory.mktemp("limits")
    (temporary_directory / "long.flac").write_bytes(
        make_flac_with_declared_length(25 * 3600 * 16_000, np.zeros(16_384))
    )
    calls = {(model_type, "whole"): (get_tiny_model_directory(model_type), None) for model_type in MODEL_TYPES}
    calls |= {
        (model_type, input_name): (get_tiny_model_directory(model_type), input_name)
        for model_type, input_name in OVERSIZED_INPUTS
    }
    for index, (case, (edit, _)) in enumerate(INVALID_DIRECTORIES.items()):
        edit(directory := shutil.copytree(get_tiny_model_directory(case[0]), temporary_directory / str(index)))
        calls[case] = directory, None
    (temporary_directory / "calls.json").write_text(json.dumps(list(calls.values()), default=str))
    result = run_process(sys.executable, TESTS_DIRECTORY / "capped.py", temporary_directory / "calls.json")
    shutil.rmtree(temporary_directory)  # the files are large on file systems without sparse files
    lines = result.stdout.splitlines()
    assert result.returncode == 0, f"The subprocess exited at case {list(calls)[len(lines)]}: {result.stderr}"
    return dict(zip(calls, map(json.loads, lines), strict=True))


def test_intact_model_loads_within_resource_limits(outcomes):
    assert {outcomes[model_type, "whole"] for model_type in MODEL_TYPES} == {"accepted"}


@pytest.mark.parametrize("case", EXPECTED_ERRORS, ids=" ".join)
def test_invalid_model_or_input_raises_one_line_error(outcomes, case):
    assert re.fullmatch(f"RnnhubError: .*{EXPECTED_ERRORS[case]}.*", outcomes[case])
