"""Long inputs are processed in bounded parts, with the results of processing them whole."""

import random

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

import rnnhub
from rnnhub.data.loading.dataset import pad_sequences
from rnnhub.nn import windows
from rnnhub.nn.recurrent import RecurrentStack
from rnnhub.tasks.autoencoding import pipeline as autoencoding
from rnnhub.tasks.base.pipeline import MAX_BATCH_ELEMENTS
from rnnhub.tasks.classification.model import ClassificationConfig, ClassificationModel
from rnnhub.tasks.language_modeling.perplexity import count_text_units
from rnnhub.tasks.tagging.model import TaggingConfig, TaggingModel
from rnnhub.text import chunks
from rnnhub.text.bpe import MAX_WORD_CHARACTERS
from rnnhub.text.reversible import ReversibleTokenizer
from rnnhub.text.tokenizer import Tokenizer
from tests.helpers import TINY_MODEL, get_tiny_model_directory, make_data_module, make_tiny_module

TOKENIZER = Tokenizer.train("character", ["ab c. A!?한국어"], 100, False)
LONG_TEXTS = {
    "punctuation": "!?" * 40_000,
    "korean": "한국어 " * 20_000,
    "word": "a" * 80_000,
    "lines": "ab c\n" * 9000,
}


def generate_text(word_count):
    words = ["The", "cat's", "U.S.", "<unk>", "猫。", "Zu\u0308rich,", "12", "", "NATO"]
    return " ".join(random.Random(0).choices(words, k=word_count))


def record_input_shapes(model):
    shapes = []
    for module in model.modules():
        if isinstance(module, RecurrentStack):
            module.register_forward_pre_hook(lambda _, arguments: shapes.append(arguments[0].shape[:2]))
    return shapes


@given(text=st.text("ab \n.猫"), max_characters=st.integers(1, 9))
def test_split_chunks_covers_text_within_limit(text, max_characters):
    parts = list(chunks.split_chunks(text, max_characters))
    assert "".join(parts) == text
    assert max(map(len, parts)) <= max_characters


@pytest.mark.parametrize("tokenizer_class", [Tokenizer, ReversibleTokenizer])
@pytest.mark.parametrize("kind", ["word", "subword", "character"])
def test_tokenizer_ids_of_long_text_equal_unchunked_ids(tokenizer_class, kind):
    tokenizer, text = tokenizer_class.train(kind, [generate_text(200)], 300, False), generate_text(30_000)
    assert len(text) > 2 * chunks.MAX_CHUNK_CHARACTERS
    assert tokenizer.encode_batch(["", text, "The"]) == [
        tokenizer.backend.encode(each).ids for each in ("", text, "The")
    ]


@pytest.mark.parametrize("tokenizer_class", [Tokenizer, ReversibleTokenizer])
def test_tokenizer_training_truncates_long_words(tokenizer_class):
    tokenizer = tokenizer_class.train("subword", ["a" * 5000] * 2, 1000, False)
    assert 100 < max(len(token.removeprefix("##")) for token in tokenizer.tokens) <= MAX_WORD_CHARACTERS


def test_language_modeling_data_splits_long_line(tmp_path):
    (path := tmp_path / "corpus.txt").write_text(text := generate_text(40_000), "utf-8")
    module, data = make_tiny_module("language_modeling"), make_data_module("language_modeling", path)
    module.build_model(data)
    train, validation = (data.get_dataset(split, module.model) for split in ("train", "validation"))
    tokenizer = module.model.tokenizer
    expected = [*tokenizer.backend.encode(text).ids, tokenizer.newline]
    assert [*train.values["ids"], *validation.values["ids"]] == expected
    assert {
        key: train.metadata["units"][key] + validation.metadata["units"][key] for key in count_text_units("")
    } == count_text_units(text)


@pytest.mark.parametrize(("label_count", "max_tokens"), [(2, MAX_BATCH_ELEMENTS), (200, MAX_BATCH_ELEMENTS // 3)])
@pytest.mark.parametrize("name", LONG_TEXTS)
def test_tagging_batches_have_bounded_token_counts(name, label_count, max_tokens, monkeypatch):
    model = TaggingModel(TaggingConfig(**TINY_MODEL, labels=[*map(str, range(label_count))]), TOKENIZER)
    monkeypatch.setattr(model, "decode", lambda emissions, _: (None, [[] for _ in emissions]))
    shapes = record_input_shapes(model)
    rnnhub.pipeline(model)(LONG_TEXTS[name])
    assert max(shape.numel() for shape in shapes) <= max_tokens
    assert sum(shape.numel() for shape in shapes) >= len(TOKENIZER.encode_batch([LONG_TEXTS[name]])[0])


def test_tagging_long_text_keeps_entities_in_any_batch():
    ner, sentence = rnnhub.pipeline(get_tiny_model_directory("tagging")), "we saw Bo Lind near the old , and then "
    entities = ner(text := sentence * 1000)
    assert [(e["start"], e["end"]) for e in entities] == [(n + 7, n + 14) for n in range(0, len(text), len(sentence))]
    assert ner(["we saw Oslo", text])[1] == [pytest.approx(entity) for entity in entities]
    assert ner.tag(text.split()) == ["O", "O", "B-PER", "I-PER", *"OOOOOO"] * 1000


@pytest.mark.parametrize(
    "settings",
    [
        {"pooling": "max"},
        {"pooling": "mean", "num_layers": 3, "cell": "gru"},
        {"pooling": "last", "num_layers": 2},
        {"pooling": "last", "num_layers": 2, "bidirectional": False},
        {"pooling": "attention", "num_layers": 2},
        {"pooling": "attention", "segments": "sentences"},
        {"pooling": "max", "segments": 2, "document_pooling": "last"},
    ],
    ids=str,
)
def test_classification_in_windows_equals_whole(settings, monkeypatch):
    model = ClassificationModel(ClassificationConfig(**TINY_MODEL, **settings, labels=["a", "b"]), TOKENIZER)
    pipeline = rnnhub.pipeline(model)
    inputs = pipeline.build_model_inputs(["Ab cab! " * 5 + "Abc ab cc ba abba c", "", "Ab c"])

    def compute_outputs():
        logits = model(*inputs)
        outputs = [logits, *torch.autograd.grad(logits.square().sum(), list(model.parameters()))]
        with torch.no_grad():
            if model.config.pooling == "attention":
                outputs.append(model.compute_token_attention(*inputs)[[0, 2]])
            if model.config.segments == "sentences":
                outputs.append(model.segment_attention(*inputs))
        return outputs

    expected = compute_outputs()
    for name in ("WINDOW_STEPS", "MAX_UNWINDOWED_STEPS", "MAX_UNWINDOWED_TRAINING_STEPS"):
        monkeypatch.setattr(windows, name, 4)
    shapes = record_input_shapes(model)
    assert_close(compute_outputs(), expected)
    assert max(shape.numel() for shape in shapes) == 4


def test_embedding_in_windows_equals_whole(monkeypatch):
    pipeline, text = rnnhub.pipeline(get_tiny_model_directory("embedding")), generate_text(50)
    expected = pipeline.encode(text)
    monkeypatch.setattr(windows, "WINDOW_STEPS", 16)
    monkeypatch.setattr(windows, "MAX_UNWINDOWED_STEPS", 16)
    shapes = record_input_shapes(pipeline.model)
    assert_close(pipeline.encode(text), expected)
    assert max(shape.numel() for shape in shapes) == 16


def test_language_model_score_in_windows_equals_whole(monkeypatch):
    pipeline, texts = rnnhub.pipeline(get_tiny_model_directory("language_modeling")), [generate_text(9), "", "we"]
    tokenizer, expected = pipeline.model.tokenizer, []
    for ids in tokenizer.encode_batch(texts):
        with torch.no_grad():
            nll, _ = pipeline.model.compute_token_nll(
                *pad_sequences([[tokenizer.newline, *ids]]), pad_sequences([[*ids, tokenizer.newline]])[0], None
            )
        expected.append(-nll.sum().item())
    monkeypatch.setattr("rnnhub.tasks.language_modeling.pipeline.WINDOW", 3)
    assert pipeline.score(texts) == pytest.approx(expected, rel=1e-5)


def test_translation_in_groups_equals_whole(monkeypatch):
    translate, text = (
        rnnhub.pipeline(get_tiny_model_directory("translation")),
        "Die rote Kuh.\n\n- Die alte Katze. Die alte Kuh.",
    )
    expected = translate([text, "", text], num_return_sequences=3)
    monkeypatch.setattr(chunks, "MAX_GROUP_CHARACTERS", 5)
    actual = translate([text, "", text], num_return_sequences=3)
    assert actual == [[pytest.approx(result, abs=1e-5) for result in ranked] for ranked in expected]


def test_autoencoding_in_groups_equals_whole(monkeypatch):
    pipeline, texts = rnnhub.pipeline("autoencoder-en"), ["The cat sat on the mat. " * 7, "", "A dog barked."]
    expected = pipeline(texts), pipeline.encode(texts)
    monkeypatch.setattr(autoencoding, "MAX_PIECES", 3)
    assert pipeline(texts) == expected[0]
    assert_close(pipeline.encode(texts), expected[1])
