import itertools
import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import rnnhub
from rnnhub.tasks import TASKS
from tests.helpers import (
    LABELING_TASKS,
    TEXT_TASKS,
    encode_wav,
    get_tiny_model_directory,
    make_inputs,
    make_reviews,
    make_sentences,
    synthesize_speech,
)

TEXTS = [
    *(" ".join(words) for words, _ in make_sentences(12, 1)),
    "",
    " \n",
    "\u200b",
    *(t for t, _ in make_reviews(12, 1)),
]
FRAGMENTS = st.sampled_from([" Oslo ", " Bo\r\nLind", "Zu\u0308rich", "👩‍👩‍👧", "\u200b", "上海", "İ", "\ud83d"])


@pytest.fixture(scope="module", params=[task for task in TASKS if task != "forecasting"])  # returns data frames
def model_directory(request):
    return get_tiny_model_directory(request.param)


@pytest.fixture(scope="module")
def inputs(model_directory):
    return make_inputs(model_directory.name, TEXTS)


@pytest.fixture(scope="module")
def ner():
    return rnnhub.pipeline(get_tiny_model_directory("tagging"))


@pytest.fixture(scope="module")
def classify():
    return rnnhub.pipeline(get_tiny_model_directory("classification"))


def make_approx(results, tolerance=1e-5):
    if isinstance(results, list):
        return [make_approx(result, tolerance) for result in results]
    return pytest.approx(results, abs=tolerance)


def test_entities_match_transformers_format(ner):
    entity = {"entity_group": "LOC", "score": pytest.approx(1, abs=0.1), "word": "New York", "start": 7, "end": 15}
    assert ner("we saw New York.") == [entity]
    assert ner(["we saw New York.", ""]) == [[entity], []]
    assert ner(" ") == []


def test_labels_match_transformers_format(classify):
    best = {"label": "positive", "score": pytest.approx(1, abs=0.2)}
    assert classify("a great old") == [best]
    assert classify(["a great old"] * 2) == [best, best]
    assert classify(["a great old"], top_k=1) == [[best]]
    scores = [result["score"] for result in classify("a great old", top_k=None)]
    assert scores == sorted(scores, reverse=True)
    assert sum(scores) == pytest.approx(1)
    assert [len(classify("", top_k=count)) for count in (2, 9)] == [2, 3]
    with pytest.raises(rnnhub.RnnhubError, match="top_k must be a positive integer"):
        classify("great", top_k=0)


def test_pipeline_is_batch_and_order_invariant(model_directory, inputs):
    predict = rnnhub.pipeline(model_directory)
    unbatched = [predict([text])[0] for text in inputs]
    assert predict(inputs) == make_approx(unbatched)
    assert rnnhub.pipeline(model_directory, batch_size=5)(inputs[::-1]) == make_approx(unbatched[::-1])
    assert json.loads(json.dumps(unbatched)) == unbatched


def test_pipeline_returns_list_for_collection_and_reads_iterator_lazily(model_directory, inputs):
    predict = rnnhub.pipeline(model_directory, batch_size=2)
    assert (
        predict(tuple(inputs))
        == predict(np.array(inputs, None if model_directory.name in TEXT_TASKS else object))
        == predict(inputs)
    )
    assert predict([]) == list(predict(iter([]))) == []
    assert list(itertools.islice(predict(itertools.cycle(inputs)), 2 * len(inputs))) == make_approx(predict(inputs) * 2)


def test_pipeline_is_thread_safe(model_directory, inputs):
    predict = rnnhub.pipeline(model_directory)
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(predict, inputs * 4)) == [predict(text) for text in inputs] * 4


@given(text=st.lists(FRAGMENTS | st.text(max_size=6)).map("".join))
def test_entity_offsets_index_original_text(ner, text):
    entities = ner(text)
    assert all(e["word"] == text[e["start"] : e["end"]] == e["word"].strip() != "" for e in entities)
    assert all(before["end"] <= after["start"] for before, after in itertools.pairwise(entities))
    assert all(0 <= entity["score"] <= 1 for entity in entities)


def test_entity_offsets_account_for_ignored_characters(ner):
    text = "we\u200b\u200b saw\x00 \ud83d\r\nthe Zu\u0308rich and Bo\nLind ."
    assert [entity["word"] for entity in ner(text)][-2:] == ["Zu\u0308rich", "Bo\nLind"]


def test_long_input_is_processed_with_linear_call_count(ner, classify):
    sentence = "we saw Zürich today . "
    entities = ner(sentence * 10_000)
    assert [entity["start"] for entity in entities] == list(range(7, 10_000 * len(sentence), len(sentence)))
    assert min(entity["score"] for entity in entities) > 0.9
    assert [classify("the " * 20_000 + cue)[0]["label"] for cue in ("great", "awful")] == ["positive", "negative"]

    def count_calls(text):
        counter = itertools.count()
        sys.setprofile(lambda *event: next(counter))
        try:
            ner(text)
        finally:
            sys.setprofile(None)
        return next(counter)

    assert count_calls(sentence * 800) < 4.2 * count_calls(sentence * 200)


def test_oversized_text_is_rejected_before_tokenization(ner, classify, monkeypatch):
    for pipeline in (ner, classify):
        monkeypatch.setattr(pipeline.model.tokenizer, "backend", None)
    text = "a " * 500_001
    for call in (lambda: ner(text), lambda: classify(["a", text]), lambda: ner.tag(text.split())):
        with pytest.raises(rnnhub.RnnhubError, match=r"has 1,000,00\d characters, and the limit is 1,000,000"):
            call()


def test_pipeline_accepts_transformers_options(ner, classify):
    text, tokenizer_options = (
        "we saw Bo Lind , great",
        {"truncation": True, "max_length": 2, "padding": True, "batch_size": 8},
    )
    assert ner(text, aggregation_strategy="simple", **tokenizer_options) == ner(text)
    assert classify(text, **tokenizer_options) == classify(text)
    with pytest.raises(rnnhub.RnnhubError, match="Bad value 'none' for aggregation_strategy"):
        ner(text, aggregation_strategy="none")
    with pytest.raises(rnnhub.RnnhubError, match="Unknown setting 'function_to_apply'"):
        classify(text, function_to_apply="none")


def test_pipeline_uses_model_device():
    model = rnnhub.from_pretrained(get_tiny_model_directory("tagging")).to(
        "meta"
    )  # substitutes for a GPU, but cannot run the model
    with pytest.raises(rnnhub.RnnhubError, match=r"Cannot use the device.*meta"):
        rnnhub.pipeline(model)


@pytest.mark.parametrize("precision", ["bfloat16", "float16"])
@pytest.mark.parametrize("task", LABELING_TASKS)
def test_half_precision_approximates_float32(task, precision):
    model_directory = get_tiny_model_directory(task)
    texts = TEXTS[:12] if model_directory.name == "tagging" else TEXTS[-12:]
    assert rnnhub.pipeline(model_directory, precision=precision)(texts) == make_approx(
        rnnhub.pipeline(model_directory)(texts), 0.02
    )


@pytest.mark.parametrize("task", TEXT_TASKS)
@pytest.mark.parametrize(
    "inputs", [None, 3, b"bytes", {"text": "a"}, ["a", None], [["a"]], np.array([["a"]])], ids=repr
)
def test_pipeline_rejects_non_text_input(task, inputs):
    with pytest.raises(rnnhub.RnnhubError, match=r"must be a text|Input \d is not a text"):
        rnnhub.pipeline(get_tiny_model_directory(task))(inputs)


@pytest.mark.parametrize(
    "options",
    [{"precision": "half"}, {"batch_size": 0}, *({"device": name} for name in ("gpu", "cuda:99", "meta", "hpu"))],
    ids=str,
)
def test_pipeline_rejects_invalid_options(options):
    with pytest.raises(rnnhub.RnnhubError, match=f"^.*{next(iter(options))}.*$"):
        rnnhub.pipeline(get_tiny_model_directory("tagging"), **options)


def test_prediction_imports_no_training_library(tmp_path):
    (tmp_path / "Oslo").write_bytes(encode_wav(synthesize_speech("ab")))  # "Oslo" is also a valid audio path
    code = (
        "import sys, rnnhub.cli; runs = map(rnnhub.pipeline, sys.argv[1:]);"
        "[run([[1, 2]] if run.model.input_modality == 'numbers' else 'Oslo') for run in runs];"
        "print(*{'lightning', 'torchmetrics', 'datasets', 'wandb', 'transformers', 'torch'} & sys.modules.keys(),"
        "*{'onnx', 'onnxruntime', 'rnnhub.tasks.base.graphs'} & sys.modules.keys())"
    )
    assert subprocess.check_output(
        [sys.executable, "-c", code, *map(get_tiny_model_directory, TASKS)], cwd=tmp_path
    ).split() == [b"torch"]
