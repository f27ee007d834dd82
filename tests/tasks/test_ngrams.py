import collections
import json
import math
import random
import shutil
import sys

import nltk.lm
import numpy as np
import pytest
import torch
import yaml
from hypothesis import given
from hypothesis import strategies as st

import rnnhub
from rnnhub.tasks.language_modeling.ngram import NgramConfig, NgramModel
from rnnhub.text import ngrams
from rnnhub.text.reversible import ReversibleTokenizer
from tests.helpers import (
    get_tiny_model_directory,
    make_quiet_trainer,
    make_verses,
    run_cli,
    write_classification_data,
    write_language_modeling_data,
    write_lines,
)
from tests.processes import assert_same_weights, assert_succeeded, posix_only, run_process

TASK = "language_modeling"
SMOOTHINGS = [{}, {"smoothing": "add-alpha", "alpha": 0.1}]


def make_ngram_model(tokens, vocabulary, **settings):
    tokenizer = ReversibleTokenizer.train(
        "character", ["".join(chr(0x4E00 + i) for i in range(vocabulary - 2))], 0, False
    )
    return NgramModel.from_tokens(NgramConfig(**settings), tokenizer, np.array(tokens, np.int32))


def sample_zipfian_tokens(length, vocabulary, seed=0):
    return random.Random(seed).choices(range(vocabulary), [rank**-1.3 for rank in range(1, vocabulary + 1)], k=length)


def get_cyclic_ngrams(tokens, n):
    return [tuple(tokens[(start + i) % len(tokens)] for i in range(n)) for start in range(len(tokens))]


def compute_distribution(model, context):
    ids = torch.tensor([[*context, 0]])
    return model.compute_next_logits(ids, torch.tensor([len(context)]))[0][0].exp().tolist()


class ReferenceKneserNey:
    """Chen and Goodman's equations, with dictionaries."""

    def __init__(self, tokens, vocabulary, order):
        self.vocabulary, self.order = vocabulary, order
        self.counts = {
            n: collections.Counter(gram[1:] for gram in set(get_cyclic_ngrams(tokens, n + 1))) for n in range(1, order)
        }
        self.counts[order] = collections.Counter(get_cyclic_ngrams(tokens, order))

    def estimate_discounts(self, n):
        n1, n2, n3, n4 = (list(self.counts[n].values()).count(count) for count in (1, 2, 3, 4))
        try:
            y = n1 / (n1 + 2 * n2)
            estimates = [1 - 2 * y * n2 / n1, 2 - 3 * y * n3 / n2, 3 - 4 * y * n4 / n3]
        except ZeroDivisionError:
            estimates = [0]
        return [0, *estimates] if min(estimates) > 0 else [0, 0.5, 1, 1.5]

    def compute_distribution(self, context):
        context = tuple(context[max(0, len(context) - self.order + 1) :])
        lower = self.compute_distribution(context[1:]) if context else [1 / self.vocabulary] * self.vocabulary
        counts = [self.counts[len(context) + 1][(*context, token)] for token in range(self.vocabulary)]
        if not (total := sum(counts)):
            return lower
        discounts = self.estimate_discounts(len(context) + 1)
        discount_amounts = [discounts[min(count, 3)] for count in counts]
        return [
            (c - d + sum(discount_amounts) * p) / total for c, d, p in zip(counts, discount_amounts, lower, strict=True)
        ]


def fit_nltk_model(reference, tokens, order):
    words = [str(token) for token in tokens]
    reference.fit([[gram for n in range(1, order + 1) for gram in get_cyclic_ngrams(words, n)]], words)
    return reference


@pytest.mark.parametrize("order", [1, 2, 4])
def test_add_alpha_equals_nltk_lidstone(order):
    tokens = sample_zipfian_tokens(400, 12)
    reference = fit_nltk_model(nltk.lm.Lidstone(0.3, order), tokens, order)
    assert len(reference.vocab) == 13  # includes nltk's unknown token, which has the last id here
    model, text = (
        make_ngram_model(tokens, 13, ngram=order, smoothing="add-alpha", alpha=0.3),
        sample_zipfian_tokens(60, 13, 1),
    )
    for end in range(len(text)):
        context = [str(token) for token in text[max(0, end - order + 1) : end]]
        expected = [reference.score(str(token), context) for token in range(13)]
        assert compute_distribution(model, text[:end]) == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize("order", [2, 3, 5])
def test_kneser_ney_with_one_discount_equals_nltk(order):
    """nltk does not discount unigrams, which is equivalent if every token occurs."""
    tokens = sample_zipfian_tokens(400, 12)
    reference = fit_nltk_model(nltk.lm.KneserNeyInterpolated(order, 0.75), tokens, order)
    model = make_ngram_model(tokens, 12, ngram=order)
    model.load_estimates(
        ngrams.smooth_kneser_ney(ngrams.count_ngrams(np.array(tokens), 12, order), lambda _: (0.75,) * 3)
    )
    for context in get_cyclic_ngrams(tokens[:20] + sample_zipfian_tokens(20, 12, 1), order - 1):
        expected = [reference.score(str(token), [*map(str, context)]) for token in range(12)]
        assert compute_distribution(model, context) == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize("order", [1, 2, 4])
def test_modified_kneser_ney_equals_reference(order):
    tokens = sample_zipfian_tokens(1500, 200)
    model, reference = make_ngram_model(tokens, 205, ngram=order), ReferenceKneserNey(tokens, 205, order)
    assert all(reference.estimate_discounts(n)[1] != 0.5 for n in range(1, order + 1))  # not the fallback
    text = [*tokens[:15], 204, *sample_zipfian_tokens(25, 205, 1)]
    for end in range(len(text)):
        assert compute_distribution(model, text[:end]) == pytest.approx(
            reference.compute_distribution(text[:end]), rel=1e-5
        )


@given(
    tokens=st.lists(st.integers(0, 3), min_size=1, max_size=40),
    context=st.lists(st.integers(0, 4), max_size=6),
    order=st.integers(1, 6),
)
def test_probabilities_are_positive_and_sum_to_one(tokens, context, order):
    actual = [
        compute_distribution(make_ngram_model(tokens, 5, ngram=order, **settings), context) for settings in SMOOTHINGS
    ]
    assert [sum(each) for each in actual] == pytest.approx([1, 1], rel=1e-5)
    assert min(map(min, actual)) > 1e-9
    assert actual[0] == pytest.approx(ReferenceKneserNey(tokens, 5, order).compute_distribution(context), rel=1e-5)


def test_estimate_discounts_falls_back_when_negative():
    assert ngrams.estimate_discounts(np.array([1, 2, *[3] * 9])) == ngrams.FALLBACK_DISCOUNTS


@pytest.mark.parametrize("order", [1, 2, 5])
@pytest.mark.parametrize("settings", SMOOTHINGS, ids=str)
def test_full_windowed_and_stepwise_outputs_agree(settings, order):
    model = make_ngram_model(sample_zipfian_tokens(500, 8), 9, ngram=order, **settings)
    (ids, targets), lengths = torch.tensor(sample_zipfian_tokens(72, 9, 1)).view(2, 4, 9), torch.tensor([9, 6, 2, 0])
    logits, final = model(ids, lengths)
    expected = -logits.gather(2, targets[..., None])[..., 0] * (torch.arange(9) < lengths[:, None])
    first, state = model.compute_token_nll(ids[:, :3], lengths.clamp(max=3), targets[:, :3])
    second, state = model.compute_token_nll(ids[:, 3:], (lengths - 3).clamp(min=0), targets[:, 3:], state)
    torch.testing.assert_close((torch.cat([first, second], 1), state), (expected, final))

    rows = torch.tensor([1, 1, 0, 2])  # as a beam search selects them
    stepped, _ = model.step(targets[:, 0], tuple(each[:, rows] for each in state))
    for actual, row, token in zip(stepped, rows, targets[:, 0], strict=True):
        assert actual.exp().tolist() == pytest.approx(compute_distribution(model, [*ids[row, : lengths[row]], token]))
    assert model.compute_token_nll(ids[:0], lengths[:0], targets[:0])[0].shape == (0, 9)  # a rank's shard may be empty


def make_recipe(source, **model):
    return {"task": TASK, "model": {"ngram": 3} | model, "data": {"source": str(source)}}


@pytest.fixture(scope="module")
def model_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("ngram")
    rnnhub.train(make_recipe(write_language_modeling_data(directory, 200), vocab_size=300), directory / "model")
    return directory / "model"


def test_evaluation_uses_recurrent_model_token_stream(tmp_path, model_directory):
    path = write_lines(tmp_path / "test.txt", [*make_verses(70, 3), "", "a naïve  cat"])  # several windows
    tokenizer = rnnhub.from_pretrained(get_tiny_model_directory(TASK)).tokenizer
    assert rnnhub.from_pretrained(model_directory).tokenizer.to_json() == tokenizer.to_json()
    training, text = tokenizer.encode_batch(["\n".join([*make_verses(200)[:180], ""]), f"\n{path.read_text('utf-8')}"])
    reference = ReferenceKneserNey(training, tokenizer.size, 3)
    nats = -sum(math.log(reference.compute_distribution(text[:end])[text[end]]) for end in range(1, len(text)))
    report, recurrent = (rnnhub.evaluate(model, path) for model in (model_directory, get_tiny_model_directory(TASK)))
    assert report["loss"] == pytest.approx(nats / (len(text) - 1), rel=1e-5)
    assert report["bits_per_character"] / report["loss"] == pytest.approx(
        recurrent["bits_per_character"] / recurrent["loss"]
    )
    assert rnnhub.pipeline(model_directory).score(path.read_text("utf-8")) == pytest.approx(-nats, rel=1e-5)


@pytest.mark.parametrize("tokenizer", ["word", "character", "subword"])
@pytest.mark.parametrize("settings", SMOOTHINGS, ids=str)
def test_pipeline_generates_streams_and_scores(tmp_path, tokenizer, settings):
    source = write_lines(tmp_path / "a.txt", ["we saw жук ."] * 30)
    rnnhub.train(make_recipe(source, tokenizer=tokenizer, **settings), tmp_path / "out")
    generate, prompts = rnnhub.pipeline(tmp_path / "out"), ["we", "", "unseen 词"]
    assert generate("we", temperature=0, max_lines=1) == [{"generated_text": "we saw жук ."}]
    texts = [result["generated_text"] for (result,) in generate(prompts, temperature=3)]
    assert texts == [prompt + "".join(generate.stream(prompt, temperature=3)) for prompt in prompts]
    assert 0 > generate.score("we saw жук .") > generate.score("unseen 词") > -math.inf
    assert generate.score(prompts) == pytest.approx([generate.score(prompt) for prompt in prompts])


def test_card_recipe_reproduces_model(tmp_path, monkeypatch, model_directory):
    card = (model_directory / "README.md").read_text("utf-8")
    assert "An n-gram model of order 3, with modified Kneser-Ney smoothing" in card
    assert "chose the checkpoint" not in card
    assert "n-grams: order 3, kneser-ney" in run_cli("info", model_directory).out
    monkeypatch.chdir(model_directory.parent)
    (recipe := tmp_path / "recipe.yaml").write_text(card.partition("```yaml\n")[2].partition("```")[0])
    assert "validation perplexity" in run_cli("train", recipe, "--out", tmp_path / "out").out
    assert_same_weights(model_directory, tmp_path / "out")
    assert "trained already" in run_cli("train", recipe, "--out", tmp_path / "out").err
    assert run_cli("predict", tmp_path / "out", "we").out.startswith(("we saw", "we met"))


def test_lightning_trainer_fits_and_validates(tmp_path, model_directory):
    module = rnnhub.LanguageModelingModule(ngram=3, vocab_size=300)
    data = rnnhub.LanguageModelingDataModule(write_language_modeling_data(tmp_path, 200))
    (trainer := make_quiet_trainer(max_epochs=2)).fit(module, data)
    module.save_pretrained(tmp_path / "out")
    assert_same_weights(model_directory, tmp_path / "out")
    trainer.save_checkpoint(tmp_path / "a.ckpt")
    module_class = rnnhub.LanguageModelingModule
    for each in (
        module,
        module_class.from_pretrained(model_directory),
        module_class.load_from_checkpoint(tmp_path / "a.ckpt"),
    ):
        (scores,) = make_quiet_trainer().validate(each, data, verbose=False)
        assert scores["val_perplexity"] == pytest.approx(
            rnnhub.from_pretrained(model_directory).about.scores[0].value, abs=1e-4
        )


TRAINER_SCRIPT = """
import sys, rnnhub
from tests.helpers import make_quiet_trainer
module = rnnhub.LanguageModelingModule(ngram=3, vocab_size=300)
make_quiet_trainer(max_epochs=1, devices=2).fit(module, rnnhub.LanguageModelingDataModule(sys.argv[1]))
module.save_pretrained(sys.argv[2])
"""


@posix_only
@pytest.mark.slow
def test_two_devices_match_single_process_weights(tmp_path, model_directory):
    source = write_language_modeling_data(tmp_path, 200)
    (recipe := tmp_path / "recipe.yaml").write_text(yaml.safe_dump(make_recipe(source, vocab_size=300)))
    (script := tmp_path / "fit.py").write_text(TRAINER_SCRIPT)
    assert_succeeded(
        run_process(sys.executable, "-m", "rnnhub", "train", recipe, "trainer.devices=2", "--out", tmp_path / "a")
    )
    assert_succeeded(run_process(sys.executable, script, source, tmp_path / "b"))
    for name in "ab":
        assert_same_weights(model_directory, tmp_path / name)


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        ("model.cell", "gru", "no use for model.cell"),
        ("model.storage", "int8", "no use for model.storage"),
        ("optim.lr", 0.1, "no use for optim.lr"),
        ("data.window", 8, "no use for data.window"),
        ("trainer.max_epochs", 3, "trainer.max_epochs does not apply"),
        ("model.alpha", 0.1, "alpha needs model.smoothing=add-alpha"),
        ("model.smothing", "add-alpha", "Did you mean 'model.smoothing'"),
        ("model.table_sizes", [1], "Unknown setting"),
        *(("model.ngram", order, "for model.ngram") for order in (0, 17, True, None)),
        ("model", {"smoothing": "add-alpha"}, "model.smoothing is for n-gram models"),
        ("base", "lm-shakespeare", "nor start from another model"),
    ],
)
def test_train_rejects_inapplicable_settings(tmp_path, key, value, message):
    with pytest.raises(rnnhub.RnnhubError, match=message):
        rnnhub.train(make_recipe(write_language_modeling_data(tmp_path)), tmp_path / "out", {key: value})
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({}, "cannot be fine-tuned"),
        ({"optim.lr": 0.1}, "cannot be fine-tuned"),
        ({"task": "classification"}, "has no recurrent encoder"),
    ],
)
def test_finetune_rejects_ngram_base(tmp_path, model_directory, settings, message):
    with pytest.raises(rnnhub.RnnhubError, match=message):
        rnnhub.finetune(model_directory, write_classification_data(tmp_path), tmp_path / "out", settings)


@pytest.mark.parametrize("change", [{"ngram": 2}, {"ngram": 4}, {"table_sizes": [10**12, 1]}, None], ids=str)
def test_from_pretrained_rejects_mismatched_files(tmp_path, model_directory, change):
    copy = shutil.copytree(model_directory, tmp_path / "copy")
    if change:
        config = json.loads((copy / "config.json").read_text("utf-8"))
        (copy / "config.json").write_text(json.dumps(config | {"model": config["model"] | change}), "utf-8")
    else:
        (copy / "tokenizer.json").write_text(ReversibleTokenizer.train("word", ["a a"], 9, False).to_json(), "utf-8")
    with pytest.raises(rnnhub.RnnhubError, match="do not belong together"):
        rnnhub.from_pretrained(copy)


def test_tokenizer_defaults_match_recurrent_model():
    keys = {"tokenizer", "vocab_size", "lowercase"}
    recurrent = rnnhub.LanguageModelingModel.config_class()
    assert NgramConfig().model_dump(include=keys) == recurrent.model_dump(include=keys)


@pytest.mark.slow
def test_five_gram_matches_known_penn_treebank_perplexity(tmp_path, corpora):
    recipe = make_recipe(corpora / "ptb", ngram=5, tokenizer="word", vocab_size=10_000)
    entry = rnnhub.train(recipe, tmp_path / "out", {"card.splits": ["validation"]})
    assert entry.about.scores[0].value == pytest.approx(148, abs=1)
