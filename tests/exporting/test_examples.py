"""The scripts that docs/deployment.md names run in a process without torch, and match the pipelines."""

import json
import re
import shlex
import sys

import numpy as np
import pytest
import torch

import rnnhub
from tests.helpers import run_cli, synthesize_speech
from tests.processes import TESTS_DIRECTORY, assert_succeeded, run_process

pytestmark = pytest.mark.slow

PAGE = (TESTS_DIRECTORY.parent / "docs" / "deployment.md").read_text("utf-8")
SCRIPTS = [path.read_text("utf-8") for path in (TESTS_DIRECTORY.parent / "examples").glob("onnx_*.py")]
IMPORT_BLOCKER = "import sys\nsys.modules.update(torch=None, rnnhub=None, onnx=None)\n"


@pytest.fixture
def example_runner(tmp_path, monkeypatch):
    """A function that runs the documented export command and script for a directory, then evaluates an expression."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("RNNHUB_BACKEND", "reference")

    def run_example(directory, expression):
        (command,) = re.findall(f"^rnnhub (.* --out {directory}.*)", PAGE, re.MULTILINE)
        assert run_cli(*shlex.split(command)).status == 0
        (code,) = (code for code in SCRIPTS if f"{directory}/" in code)
        (tmp_path / "example.py").write_text(f"{IMPORT_BLOCKER}{code}\nprint(json.dumps({expression}))", "utf-8")
        return json.loads(
            assert_succeeded(run_process(sys.executable, "example.py", cwd=tmp_path)).stdout.splitlines()[-1]
        )

    return run_example


def test_tagger_example_matches_pipeline_entities(example_runner):
    texts = [
        "Angela Merkel visited Paris.",
        "",
        "🙂 The U.S. Federal Reserve met Gerhard Schröder…in São Paulo,\nsaid O'Hara of the New York Times",
        "Zürich",
        "Germany beat France in the World Cup. " * 60,
    ]
    actual, blank_result = example_runner("ner-onnx", f"[list(find_entities({texts!r})), list(find_entities([' ']))]")
    expected = rnnhub.pipeline("ner-en")(texts)
    assert [bool(row) for row in expected] == [True, False, True, True, True]
    assert actual == [[pytest.approx(entity, abs=1e-4) for entity in row] for row in expected]
    assert blank_result == [[]]


def test_decoder_example_matches_greedy_translations(example_runner):
    texts = ["Ein Mann fährt mit dem Fahrrad über eine Brücke.", "Zwei Hunde spielen im Schnee."]
    expected = rnnhub.pipeline("translate-de-en")(texts, num_beams=1)
    assert example_runner("translate-onnx", f"[*map(translate_sentence, {texts!r})]") == [
        row["translation_text"] for row in expected
    ]


def test_streaming_example_matches_whole_recording(example_runner):
    model, samples, sizes = (
        rnnhub.from_pretrained("asr-commands-en"),
        synthesize_speech("ab ca cb ba ab"),
        (1, 9600, 9601, 20_001),
    )
    np.save("samples.npy", samples)
    actual = example_runner(
        "asr-onnx", f"[compute_log_probs(np.load('samples.npy')[:size]).tolist() for size in {sizes}]"
    )
    for size, log_probs in zip(sizes, actual, strict=True):
        expected = model(torch.from_numpy(model.log_mel(samples[:size]))[None])[0][0]
        np.testing.assert_allclose(log_probs, expected.detach(), atol=2e-3)
