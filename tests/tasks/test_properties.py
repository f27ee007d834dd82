"""Properties that hold for every model type and any input."""

import inspect
import tempfile

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import rnnhub
from rnnhub.hub.manifest import ModelCardData
from tests.helpers import (
    FILLERS,
    MODEL_TYPES,
    PITCHES,
    TASK_DATA,
    TEXT_TASKS,
    encode_wav,
    get_tiny_model_directory,
    make_data_module,
    make_tiny_module,
    synthesize_speech,
)
from tests.synthetic.numeric import make_waves, to_comparable

WORDS = st.sampled_from(
    [*FILLERS, "Oslo", "Bo Lind", "great", "Die rote Kuh", "\n", "👩‍👩‍👧", "\u200b", "上海", "\ud83d"]
)
TEXTS = st.lists(WORDS | st.text(max_size=4), max_size=8).map(" ".join)
TRANSCRIPTS = st.text(sorted(PITCHES), max_size=6)
STEP = st.tuples(st.floats(18, 22), st.floats(-1, 1) | st.just(np.nan))
INPUTS = dict.fromkeys([*TEXT_TASKS, "ngram"], TEXTS) | {
    "trees": TEXTS.map(lambda text: text.replace("(", "")),  # "(" could start a malformed tree
    "speech": TRANSCRIPTS.map(lambda text: encode_wav(synthesize_speech(text))),
    "signals": st.lists(STEP, max_size=12).map(lambda steps: np.array(steps).reshape(-1, 2)),
    "forecasting": st.builds(make_waves, st.integers(3, 30), st.integers(0, 9)),
}


def flatten_result(result):
    """Return every key and value in `result`, in order."""
    if isinstance(result, pd.DataFrame):
        result = result.rename(index=str).to_dict()
    if isinstance(result, dict):
        result = list(result.items())
    return [leaf for part in result for leaf in flatten_result(part)] if isinstance(result, list | tuple) else [result]


@pytest.fixture(scope="module", params=MODEL_TYPES)
def model_type(request):
    return request.param


@pytest.fixture(scope="module")
def model(model_type):
    return rnnhub.from_pretrained(get_tiny_model_directory(model_type))


@settings(max_examples=15)
@given(data=st.data(), batch_size=st.integers(2, 5))
def test_pipeline_is_batch_invariant(model_type, model, data, batch_size):
    inputs, pipeline = data.draw(st.lists(INPUTS[model_type], min_size=2, max_size=5)), rnnhub.pipeline(model)
    unbatched = [pipeline([each])[0] for each in inputs]
    batched = rnnhub.pipeline(model, batch_size=batch_size)(inputs)
    assert flatten_result(batched) == pytest.approx(flatten_result(unbatched), abs=1e-4)


@settings(max_examples=6)
@given(data=st.data(), names=st.lists(st.text(min_size=1).map("x{}x".format), min_size=3, max_size=3, unique=True))
def test_labels_and_card_data_round_trip(model_type, data, names):
    model = rnnhub.from_pretrained(get_tiny_model_directory(model_type))
    if labels := getattr(model.config, "labels", ()):
        weights = model.state_dict()
        model = type(model)(model.config.replace(labels=names[: len(labels)]), model.tokenizer)
        model.load_state_dict(weights)
    model.about = ModelCardData(summary=names[0], example=names[1], terms=tuple(names))
    with tempfile.TemporaryDirectory() as directory:
        model.save_pretrained(directory)
        loaded = rnnhub.from_pretrained(directory)
    assert (loaded.config, loaded.about) == (model.config, model.about)
    inputs = [data.draw(INPUTS[model_type])]
    assert to_comparable(rnnhub.pipeline(loaded)(inputs)) == to_comparable(rnnhub.pipeline(model)(inputs))


@pytest.mark.parametrize("model_type", ["language_modeling", "ngram"], indirect=True)
@settings(max_examples=20)
@given(prompt=TEXTS, seed=st.integers(0, 99), tokens=st.integers(1, 12), lines=st.none() | st.integers(1, 2))
def test_stream_equals_generation(model, prompt, seed, tokens, lines):
    generate, options = rnnhub.pipeline(model), {"seed": seed, "max_new_tokens": tokens, "max_lines": lines}
    assert [{"generated_text": prompt + "".join(generate.stream(prompt, **options))}] == generate(prompt, **options)


@pytest.fixture(scope="module")
def causal_pipeline():
    """An untrained model, which emits constantly, so any streaming error changes the words or timestamps."""
    trained = rnnhub.from_pretrained(get_tiny_model_directory("speech"))
    torch.manual_seed(0)
    return rnnhub.pipeline(type(trained)(trained.config.replace(bidirectional=False), trained.tokenizer))


@settings(max_examples=20)
@given(
    transcript=TRANSCRIPTS,
    rate=st.sampled_from([8000, 16_000, 44_100]),
    split_indices=st.lists(st.integers(0, 9000), max_size=5),
)
def test_speech_stream_equals_offline_for_any_chunks(causal_pipeline, transcript, rate, split_indices):
    samples, stream = synthesize_speech(transcript), causal_pipeline.stream(rate, return_timestamps="word")
    for chunk in np.split(samples, sorted(split_indices)):
        stream.feed(chunk)
    assert stream.finish() == causal_pipeline({"raw": samples, "sampling_rate": rate}, return_timestamps="word")


@pytest.mark.parametrize("model_type", ["trees"], indirect=True)
@given(text=TEXTS)
def test_tree_node_spans_nest_within_parent(model, text):
    tree = rnnhub.pipeline(model).parse(text, bracketed=False)
    assert tree["text"] == text
    for node in tree["nodes"]:
        children = [tree["nodes"][child] for child in node["children"]]
        bounds = [0, node["start"], *(child[end] for child in children for end in ("start", "end")), node["end"]]
        assert sorted([*bounds, len(text)]) == [*bounds, len(text)]


@pytest.mark.parametrize(
    "model_type", sorted({*MODEL_TYPES} - {"forecasting", "trees"}), indirect=True
)  # the excluded models have no lengths parameter
def test_forward_accepts_lengths_as_list_or_array(model_type, model):
    ids, lengths = torch.arange(1, 13).view(2, 6), [6, 2]
    arguments = {"ids": ids, "targets": ids, "bounds": torch.tensor([[0, 3, 6], [0, 1, 2]])}
    arguments |= {"features": torch.randn(2, 6, 16), "values": torch.randn(2, 6, 2)}

    def run_forward(lengths):
        named = arguments | {"lengths": lengths, "target_lengths": lengths}
        return model(*(named[name] for name in inspect.signature(model.forward).parameters if name in named))

    for form in (lengths, np.array(lengths, np.int32), torch.tensor(lengths, dtype=torch.int32)):
        torch.testing.assert_close(run_forward(form), run_forward(torch.tensor(lengths)), rtol=0, atol=0)


@pytest.mark.parametrize("task", TASK_DATA)
def test_loss_accumulates_in_float32_under_autocast(tmp_path, task):
    module, data = make_tiny_module(task), make_data_module(task, TASK_DATA[task](tmp_path, 30, 0))
    module.build_model(data)
    batch = next(iter(data.create_loader("train", module.model, training=True)))
    exact = module.eval().compute_loss(batch)
    with torch.autocast("cpu", torch.bfloat16):
        mixed = module.compute_loss(batch)
    assert mixed.dtype == torch.float32
    assert mixed != mixed.bfloat16()  # rules out a bfloat16 sum cast to float32
    assert mixed.item() == pytest.approx(exact.item(), rel=0.02)


@pytest.mark.parametrize(("task", "label"), [("trees", "(pos "), ("signals", "rising")])
def test_evaluate_counts_unseen_label_as_error(tmp_path, task, label):
    path = TASK_DATA[task](tmp_path, 30, 1)
    assert rnnhub.evaluate(get_tiny_model_directory(task), path)["accuracy"] == 1
    lines = path.read_text("utf-8").splitlines()
    renamed = sum(line.startswith(label) for line in lines) if task == "trees" else 10
    path.write_text("\n".join(lines).replace(label, label.replace("s", "z")), "utf-8")
    report = rnnhub.evaluate(get_tiny_model_directory(task), path)
    assert (report["rows"], report["accuracy"]) == (30, pytest.approx(1 - renamed / 30))


@pytest.mark.parametrize("task", sorted(TASK_DATA.keys() - {"speech"}))  # Parquet has no lines
def test_invalid_row_error_names_file_and_line(tmp_path, task):
    lines = (path := TASK_DATA[task](tmp_path, 30, 0)).read_bytes().split(b"\n")
    path.write_bytes(b"\n".join([*lines[:11], b"\xff" + lines[11], *lines[12:]]))
    with pytest.raises(rnnhub.RnnhubError, match=f"{path.name} line 12 "):
        rnnhub.evaluate(get_tiny_model_directory(task), path)
