import re

import pytest
import yaml
from huggingface_hub import ModelCard
from markdown_it import MarkdownIt

import rnnhub
from rnnhub.hub.manifest import CARD_NAME, MODEL_FILE_NAMES, WEIGHTS_NAME
from rnnhub.tasks import TASKS
from tests.helpers import (
    TASK_DATA,
    TINY_SETTINGS,
    encode_wav,
    fit_tiny_module,
    get_tiny_model_directory,
    get_tiny_settings,
    make_reviews,
    synthesize_speech,
    write_csv,
)

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("task", TASKS)
def test_card_contains_scores_and_reproducible_recipe(tmp_path, monkeypatch, task):
    monkeypatch.chdir(tmp_path)
    train, test = (TASK_DATA[task](tmp_path, 60, seed) for seed in (0, 1))
    recipe = {"task": task, "data": {"source": train, "test": test}, "card": {"language": "no", "license": "mit"}}
    rnnhub.train(recipe, "first", get_tiny_settings(task) | {"trainer.max_epochs": 2, "model.storage": "float16"})
    card, report = ModelCard.load(tmp_path / "first" / CARD_NAME), rnnhub.evaluate("first", test)
    assert (card.data.library_name, card.data.language, card.data.license) == ("rnnhub", "no", "mit")
    scores = {r.metric_type: r.metric_value for r in card.data.eval_results if r.dataset_split == "test"}
    assert scores
    assert scores == {metric: round(report[metric], 4) for metric in scores}

    rnnhub.train(yaml.safe_load(re.search("```yaml\n(.*)```", card.text, re.DOTALL)[1]), "second")
    assert (tmp_path / "first" / WEIGHTS_NAME).read_bytes() == (tmp_path / "second" / WEIGHTS_NAME).read_bytes()


@pytest.mark.parametrize(
    ("precision", "expected_text"), [("bf16-mixed", "), in bfloat16, with"), ("32-true", "), with")]
)
def test_card_states_reduced_training_precision(tmp_path, precision, expected_text):
    recipe = {"task": "classification", "data": {"source": TASK_DATA["classification"](tmp_path, 20, 0)}}
    rnnhub.train(recipe, tmp_path / "out", TINY_SETTINGS | {"trainer.max_epochs": 1, "trainer.precision": precision})
    assert f"{expected_text} rnnhub" in (tmp_path / "out" / CARD_NAME).read_text("utf-8")


def test_saved_files_contain_no_local_path(tmp_path):
    (private_directory := tmp_path / "private-place").mkdir()
    (private_directory / "glove.txt").write_text("great 1 0\nawful 0 1\n")
    data, one_epoch = TASK_DATA["classification"](private_directory, 30, 0), {"trainer.max_epochs": 1}
    recipe = {"task": "classification", "data": {"source": str(data), "validation": str(data)}}
    rnnhub.train(
        recipe,
        private_directory / "base",
        TINY_SETTINGS | one_epoch | {"model.embeddings": str(private_directory / "glove.txt")},
    )
    rnnhub.finetune(private_directory / "base", data, private_directory / "tuned", one_epoch)
    for model in ("base", "tuned"):
        assert [
            name for name in MODEL_FILE_NAMES if b"private-place" in (private_directory / model / name).read_bytes()
        ] == []
    card = (private_directory / "tuned" / CARD_NAME).read_text("utf-8")
    assert "Fine-tuned from base." in card
    assert "The embeddings started from glove.txt" in card


def test_card_escapes_labels_and_file_names(tmp_path):
    labels = ["![x](y.png)", "&amp;", "**a** | `b`", "<b>c</b>", "__d__", "~~e~~"]
    path = write_csv(tmp_path / "[a](b) #1.csv", make_reviews(40, 0, dict.fromkeys(labels, "ab")))
    fit_tiny_module("classification", path, epochs=1).save_pretrained(tmp_path / "model")
    card = ModelCard.load(tmp_path / "model" / CARD_NAME)
    inline = [
        token for block in MarkdownIt("js-default", {"html": True}).parse(card.text) for token in block.children or ()
    ]
    assert {token.type for token in inline} == {"text"}
    assert {f"Labels: {', '.join(labels)}.", path.name} <= {token.content for token in inline}
    assert card.data.eval_results[0].dataset_name == path.name


@pytest.mark.parametrize("task", TASKS)
def test_card_example_runs(monkeypatch, task):
    monkeypatch.chdir(get_tiny_model_directory(task).parent)
    (get_tiny_model_directory(task).parent / "speech.wav").write_bytes(encode_wav(synthesize_speech("ab")))
    for name, columns in {"history.csv": "sales,margin", "sequence.csv": "level,noise"}.items():
        (get_tiny_model_directory(task).parent / name).write_text(f"{columns}\n1,2\n")
    namespace = {}
    exec(
        re.search("```python\n(.*?)```", (get_tiny_model_directory(task) / CARD_NAME).read_text("utf-8"), re.DOTALL)[1],
        namespace,
    )
    assert namespace["model"].model.task == task
