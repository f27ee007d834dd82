"""Taggers and classifiers that start from a language model's encoder."""

import functools

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import rnnhub
from rnnhub.nn.cells import list_cells
from rnnhub.tasks import TASKS
from rnnhub.text.reversible import ReversibleTokenizer
from rnnhub.text.tokenizer import Tokenizer
from tests.helpers import (
    LABELING_TASKS,
    TASK_DATA,
    fit_tiny_module,
    get_tiny_model_directory,
    has_converged,
    make_data_module,
    make_quiet_trainer,
    make_reviews,
    make_verses,
    write_classification_data,
    write_conll,
    write_csv,
    write_language_modeling_data,
)

TOKENIZER_TYPES = ["word", "character", "subword"]
FRAGMENTS = st.sampled_from(
    [" saw", "\r\n", "Zu\u0308rich", "👩‍👩‍👧", "\u200b", "上海，", "İ", "\ud83d", " <unk>", "a1…"]
)


def train_base_model(directory, **settings):
    fit_tiny_module("language_modeling", write_language_modeling_data(directory), 1, **settings).save_pretrained(
        directory / "base"
    )
    return directory / "base"


@functools.cache
def get_tokenizers(tokenizer_type, lowercase=False):
    """Return a language model's tokenizer and its word-splitting conversion after a JSON round trip."""
    original = ReversibleTokenizer.train(
        tokenizer_type, [*make_verses(40), "我在上海，你好。", "我在上海，你好。"], 330, lowercase
    )
    return original, Tokenizer.from_json(original.with_word_splitting(lowercase).to_json())


@pytest.mark.parametrize("lowercase", [False, True])
@pytest.mark.parametrize("tokenizer_type", TOKENIZER_TYPES)
@given(text=st.lists(FRAGMENTS | st.text(max_size=6)).map("".join))
def test_converted_tokenizer_matches_default_word_offsets(tokenizer_type, lowercase, text):
    (actual,), (expected,) = (
        t.encode_with_offsets([text])
        for t in (get_tokenizers(tokenizer_type, lowercase)[1], get_default_tokenizer(lowercase))
    )
    assert actual.get_word_offsets() == expected.get_word_offsets()


@functools.cache
def get_default_tokenizer(lowercase):
    return Tokenizer.train("word", [], 2, lowercase)


@pytest.mark.parametrize("tokenizer_type", TOKENIZER_TYPES)
def test_converted_tokenizer_keeps_ids_for_any_spacing(tokenizer_type):
    original, converted = get_tokenizers(tokenizer_type)
    assert (
        converted.encode_batch(["we saw the cat.", "we\nsaw  the cat ."])
        == original.encode_batch([" we saw the cat ."]) * 2
    )
    expected = [token for ids in original.encode_batch(list("我在上海，")) for token in ids]
    assert converted.encode_batch(["我在上海，", "我 在 上海 ，"]) == [expected] * 2


@pytest.mark.parametrize(
    "settings",
    [
        *({"cell": cell, "num_layers": 2} for cell in list_cells()),
        {"embedding_size": "one-hot", "tokenizer": "word"},
        {"tokenizer": "character", "tie_weights": False},
    ],
    ids=str,
)
def test_forward_direction_is_initialized_from_language_model(tmp_path, settings):
    base = rnnhub.from_pretrained(directory := train_base_model(tmp_path, **settings))
    inputs = torch.randint(base.tokenizer.size, (2, 5)), torch.tensor([5, 3])
    for task, options, width in ("tagging", {}, 32), ("classification", {"bidirectional": False}, 16):
        module = TASKS[task].load_class("Module").from_pretrained(directory, **options)
        module.build_model(make_data_module(task, TASK_DATA[task](tmp_path, 20)))
        output, _ = module.model.eval().encoder(*inputs)
        assert output.shape[2] == width
        torch.testing.assert_close(output[..., :16], base.encoder(*inputs)[0])


def test_new_embeddings_match_pretrained_scale(tmp_path):
    old = rnnhub.from_pretrained(directory := train_base_model(tmp_path, tokenizer="word")).encoder.embedding.weight
    (module := rnnhub.TaggingModule.from_pretrained(directory)).build_model(
        make_data_module("tagging", "sample-orders")
    )
    assert module.model.encoder.embedding.weight[len(old) :].std().item() == pytest.approx(old.std().item(), rel=0.1)


@pytest.mark.parametrize("position", ["input", "output"])
def test_norms_are_widened_for_backward_direction(tmp_path, position):
    directory = train_base_model(tmp_path, num_layers=2, norm="layer", norm_position=position)
    module = rnnhub.ClassificationModule.from_pretrained(directory)
    module.build_model(make_data_module("classification", write_classification_data(tmp_path)))
    old, new = (model.encoder.rnn.norms[1].state_dict() for model in (rnnhub.from_pretrained(directory), module.model))
    for (name, weight), start in zip(old.items(), (1.0, 0.0), strict=True):
        assert new[name].tolist() == weight.tolist() + [start] * 16


@pytest.mark.parametrize("tokenizer_type", TOKENIZER_TYPES)
@pytest.mark.parametrize("task", LABELING_TASKS)
def test_finetuned_model_converges_and_can_be_finetuned_again(tmp_path, task, tokenizer_type):
    options = {"task": task, "optim.lr": 0.03, "trainer.max_epochs": 10}
    entry = rnnhub.finetune(
        train_base_model(tmp_path, tokenizer=tokenizer_type), TASK_DATA[task](tmp_path, 300), tmp_path / "a", options
    )
    assert (entry.task, entry.about.base_model) == (task, "base")
    assert has_converged(rnnhub.evaluate(tmp_path / "a", TASK_DATA[task](tmp_path, 60, 1)))
    if task == "tagging":
        ner = rnnhub.pipeline(tmp_path / "a")
        assert [e["word"] for e in ner("we saw  Bo\nLind, near Zu\u0308rich.")] == ["Bo\nLind", "Zu\u0308rich"]
        assert ner.tag(["near", "U.S.", "and", "O'Hara", "."]) == ["O", "B-LOC", "O", "B-PER", "O"]
        new = write_conll(tmp_path / "new.conll", [(["ж", str(row)], ["B-PER", "O"]) for row in range(9)])
    else:
        new = write_csv(tmp_path / "new.csv", [(f"{text} ж", label) for text, label in make_reviews(9)])
    (reloaded := TASKS[task].load_class("Module").from_pretrained(tmp_path / "a")).build_model(
        make_data_module(task, new)
    )
    tokenizer = reloaded.model.tokenizer
    assert "<unk>" not in [tokenizer.tokens[token] for token in tokenizer.encode_batch(["ж"])[0]]


@pytest.mark.parametrize("tokenizer_type", TOKENIZER_TYPES)
def test_chinese_tagger_uses_right_context(tmp_path, tokenizer_type):
    rows = [
        (list("从上海出发"), ["O", "B-FROM", "I-FROM", "O", "O"]),
        (list("从上海转机"), ["O", "B-VIA", "I-VIA", "O", "O"]),
    ]
    module = rnnhub.TaggingModule.from_pretrained(train_base_model(tmp_path, tokenizer=tokenizer_type), lr=0.03)
    data = make_data_module(
        "tagging", write_conll(tmp_path / "zh.conll", rows * 40), validation_fraction=0, batch_size=8
    )
    make_quiet_trainer(max_epochs=6).fit(module, data)
    actual = rnnhub.pipeline(module.model)(["从上海出发", "从上海转机"])
    assert [(e["entity_group"], e["start"], e["end"]) for (e,) in actual] == [("FROM", 1, 3), ("VIA", 1, 3)]


def test_key_terms_have_no_spaces(tmp_path):
    module = rnnhub.ClassificationModule.from_pretrained(
        get_tiny_model_directory("language_modeling"), pooling="attention"
    )
    module.build_model(make_data_module("classification", write_classification_data(tmp_path)))
    assert {term["word"] for term in rnnhub.pipeline(module.model).key_terms("we saw  we\n")} == {"we", "saw"}


def test_incompatible_base_or_settings_are_rejected(tmp_path):
    with pytest.raises(rnnhub.RnnhubError, match="model.cell is 'lstm' in .*; fine-tuning cannot change it"):
        rnnhub.TaggingModule.from_pretrained(get_tiny_model_directory("language_modeling"), cell="gru")
    with pytest.raises(rnnhub.RnnhubError, match="These settings change the shape"):
        rnnhub.TaggingModule.from_pretrained(train_base_model(tmp_path, cell="jordan"), feed_back_tags=True)
    with pytest.raises(rnnhub.RnnhubError, match="is a model for classification, not for tagging"):
        rnnhub.finetune(
            get_tiny_model_directory("classification"), "sample-orders", tmp_path / "out", {"task": "tagging"}
        )
