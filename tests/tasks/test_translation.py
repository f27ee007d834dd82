import itertools
import random

import pytest
import sacrebleu
import torch
import torch.nn.functional as F
from huggingface_hub import ModelCard
from hypothesis import given, settings
from hypothesis import strategies as st

import rnnhub
from rnnhub.data.loading.dataset import pad_sequences
from rnnhub.decoding.beam import BeamSearchConfig
from rnnhub.hub import resolve
from rnnhub.tasks.translation.casing import restore_case
from rnnhub.tasks.translation.model import TranslationModel
from rnnhub.text.reversible import SentenceTokenizer
from tests.helpers import (
    fit_tiny_module,
    get_tiny_model_directory,
    get_tiny_settings,
    make_data_module,
    make_quiet_trainer,
    make_tiny_module,
    make_translations,
    run_cli,
    write_csv,
    write_lines,
    write_translation_data,
)

CAT, COW = "Die alte Katze ja", "Die rote Kuh so mal"
OLD_CAT, RED_COW = "The old cat ran", "The red cow ran"


@pytest.fixture(scope="module")
def translate():
    return rnnhub.pipeline(get_tiny_model_directory("translation"))


def write_pairs(path, pairs):
    return write_csv(path, pairs, ("source", "target"))


def make_untrained_model(directory, **settings):
    """Return a model and the `compute_loss` arguments for a variable-length batch."""
    pairs = [(CAT, OLD_CAT), (COW, "A cow"), ("Kuh", f"{RED_COW} far")]
    module, path = make_tiny_module("translation", **settings), write_pairs(directory / "a.csv", pairs)
    module.build_model(make_data_module("translation", path, validation_fraction=0))
    sides = (pad_sequences(module.model.tokenizer.encode_sentences(side)) for side in zip(*pairs, strict=True))
    return module.model, [*itertools.chain(*sides)]


def get_texts(results):
    return [result["translation_text"] for result in results]


@pytest.mark.parametrize(
    "sentence", ["Zwei Kinder spielen am Strand.", "Eine Frau in einem weißen Kleid geht über die Straße."]
)
def test_uppercase_source_is_truecased(tmp_path, sentence):
    translate = rnnhub.pipeline("translate-de-en")
    assert translate(sentence.upper()) == translate(sentence)
    path = write_csv(tmp_path / "a.csv", [(sentence.upper(), "Some words.")], ("de", "en"))
    examples = make_data_module("translation", path, validation_fraction=0).get_dataset("train", translate.model)
    assert [examples.get_value("ids", 0).tolist()] == translate.model.tokenizer.encode_sentences([sentence])


def test_truecasing_keeps_meaningful_uppercase():
    german = rnnhub.from_pretrained("translate-de-en")
    assert german.normalize_source("Ein MANN") == "Ein MANN"
    assert rnnhub.from_pretrained("translate-zh-en").normalize_source("我喜欢THE。") == "我喜欢THE。"
    for kind in ("subword", "character", "word"):
        tokenizer = SentenceTokenizer.train(kind, ["EIN MANN GEHT"] * 2, 300, lowercase=False)
        assert restore_case("EIN MANN", tokenizer) == "EIN MANN"
    german.config = german.config.replace(source_language=None)
    assert german.normalize_source("EIN MANN") == "EIN MANN"


def test_results_match_transformers_format(translate):
    assert translate(CAT) == translate(CAT, num_beams=1) == [{"translation_text": OLD_CAT}]
    assert translate([CAT, COW]) == [{"translation_text": OLD_CAT}, {"translation_text": RED_COW}]


def test_pipeline_translates_each_sentence_and_keeps_lines(translate):
    (one,), (two,) = (get_texts(translate(f"{text}.")) for text in (CAT, COW))
    assert one != two
    text = f"{CAT}. {COW}.  {CAT}.\r\n\n* * *\n{COW}.\n"
    assert get_texts(translate([text, "", " \t", "🙂"])) == [f"{one} {two} {one}\r\n\n* * *\n{two}\n", "", " \t", "🙂"]


def test_pipeline_preserves_non_sentence_text(translate):
    (one,), (two,) = (get_texts(translate(f"{text}.")) for text in (CAT, COW))
    layout = '  1. "{}" https://example.com/a?b=1\n- ({}) 🙂\n' + "." * 500
    assert get_texts(translate(layout.format(f"{CAT}.", f"{COW}."))) == [layout.format(one, two)]


def test_pipeline_accepts_transformers_options(translate):
    assert get_texts(translate(CAT, max_length=400, do_sample=False, src_lang="de")) == [OLD_CAT]
    assert get_texts(translate(CAT, max_new_tokens=2, max_length=400)) == get_texts(translate(CAT, max_length=2))
    assert len(get_texts(translate(CAT, max_length=2))[0].split()) <= 2


def test_cli_accepts_decoding_options(tmp_path, monkeypatch, translate):
    best, directory = get_texts(translate(CAT, num_return_sequences=2)), get_tiny_model_directory("translation")
    assert run_cli("predict", directory, CAT, "decoding.num_return_sequences=2").out.startswith(" | ".join(best) + "\t")
    beams, search = [], TranslationModel.search
    monkeypatch.setattr(TranslationModel, "search", lambda *args: beams.append(args[2].num_beams) or search(*args))
    path = write_pairs(tmp_path / "a.csv", [(CAT, OLD_CAT)])
    for command in (["predict", directory, CAT], ["evaluate", directory, path]):
        assert run_cli(*command, "decoding.num_beams=7").status == 0
        assert "Did you mean 'decoding.num_beams'" in run_cli(*command, "decoding.num_beam=7").err
    assert beams == [7, 7]


def test_model_records_source_and_target_languages(tmp_path, monkeypatch):
    path = write_csv(tmp_path / "a.csv", make_translations(8), ("German", "English"))
    recipe = {"task": "translation", "data": {"source": path, "source_language": "German", "target_language": "en"}}
    rnnhub.train(
        recipe, directory := tmp_path / "model_cards/m", get_tiny_settings("translation") | {"trainer.max_epochs": 1}
    )
    monkeypatch.setattr(resolve, "get_bundled_directory", tmp_path.joinpath)
    assert [len(rnnhub.list_models("translation", language)) for language in ("de", "en", "zh", "d")] == [1, 1, 0, 0]
    assert ModelCard.load(directory / "README.md").data.language == ["de", "en"]
    assert "language: de, en" in run_cli("info", directory).out
    assert get_texts(rnnhub.pipeline(directory)("3,50 €", src_lang="deu_Latn", tgt_lang="English")) == ["3,50 €"]
    with pytest.raises(rnnhub.RnnhubError, match="tgt_lang is 'fr', but this model's is 'en'"):
        rnnhub.pipeline(directory)(CAT, tgt_lang="fr")


def test_long_sentence_is_split_without_loss(translate, monkeypatch):
    encoded_sources, search = [], translate.model.search
    monkeypatch.setattr(
        translate.model, "search", lambda sources, *args: encoded_sources.extend(sources) or search(sources, *args)
    )
    words = [f"Kuh{number}" for number in range(400)]
    translate(" ".join(words), num_beams=1)
    assert max(map(len, encoded_sources)) <= translate.model.config.max_length
    assert sorted(
        "".join(translate.model.tokenizer.decode_pieces(itertools.chain(*encoded_sources))).split()
    ) == sorted(words)


@given(text=st.text(st.sampled_from("aK. \n\r?猫<\ud83d") | st.characters(), max_size=20))
@settings(max_examples=25)
def test_pipeline_keeps_lines_of_any_text(translate, text):
    (actual,) = get_texts(translate(text, num_beams=2))
    assert [bool(line.strip()) for line in f"{actual}.".splitlines()] == [
        bool(line.strip()) for line in f"{text}.".splitlines()
    ] or set(text) & set("\x1c\x1d\x1e\xad\u200b\u200e\u200f\u2060\ufeff")


def test_n_best_are_distinct_ranked_and_match_model_scores(translate):
    best, model = translate(CAT, num_return_sequences=3, length_penalty=0), translate.model
    assert [best] == translate([CAT], num_return_sequences=3, length_penalty=0)
    assert (get_texts(best)[0], len(set(get_texts(best)))) == (OLD_CAT, 3)
    assert best == sorted(best, key=lambda result: -result["score"])
    with torch.no_grad():
        source = model.tokenizer.encode_sentences([CAT])
        for tokens, score in model.search(source, BeamSearchConfig(length_penalty=0))[0]:
            losses = model.compute_token_nll(
                *pad_sequences(source), *pad_sequences([[*tokens, model.tokenizer.newline]])
            )
            assert score == pytest.approx(-losses.sum().item(), abs=1e-4)


def test_paragraph_n_best_combine_sentence_n_best(translate):
    lists = translate([CAT, COW], num_return_sequences=4)
    combined = sorted(
        (-(a["score"] + b["score"]) / 2, "\n".join(get_texts([a, b]))) for a, b in itertools.product(*lists)
    )
    actual = translate(f"{CAT}\n{COW}", num_return_sequences=4)
    assert [(-each["score"], each["translation_text"]) for each in actual] == [
        (pytest.approx(score, abs=1e-5), text) for score, text in combined[:4]
    ]


def test_attention_learns_reversal_and_returns_weights(tmp_path):
    rng = random.Random(0)
    texts = ["".join(rng.sample("abcdefgh", rng.randint(4, 6))) for _ in range(600)]
    path = write_pairs(tmp_path / "a.csv", [(text, text[::-1]) for text in texts if text != "badge"])
    sizes = {"tokenizer": "character", "hidden_size": 32, "attention_heads": 1, "decoder_layers": 1, "lr": 0.01}
    module = fit_tiny_module("translation", path, 6, {"validation_fraction": 0}, **sizes)
    (result,) = rnnhub.pipeline(module.model)("badge", output_attentions=True)
    (attention,) = result["attentions"]
    assert result["translation_text"] == "egdab"
    assert (attention["source"], attention["target"]) == ([*" badge\n"], [*" egdab\n"])
    weights = torch.tensor(attention["weights"])
    torch.testing.assert_close(weights.sum(1), torch.ones(7))
    assert weights[2:6].argmax(1).tolist() == [4, 3, 2, 1]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"num_beams": 0}, "for num_beams"),
        ({"num_beams": 10**9}, "for num_beams"),
        ({"num_beam": 2}, "Did you mean 'num_beams'"),
        ({"num_beams": 2, "num_return_sequences": 3}, "more than num_beams"),
        ({"do_sample": True}, "for do_sample"),
    ],
)
def test_pipeline_rejects_invalid_options(translate, options, message):
    with pytest.raises(rnnhub.RnnhubError, match=message):
        translate(CAT, **options)


def test_invalid_settings_are_rejected(tmp_path):
    for invalid, message in ({"attention_heads": 5}, "must divide"), ({"embeddings": "glove.txt"}, "not reversible"):
        with pytest.raises(rnnhub.RnnhubError, match=message):
            make_tiny_module("translation", **invalid)
    with pytest.raises(rnnhub.RnnhubError, match="attention=none"):
        rnnhub.pipeline(make_untrained_model(tmp_path, attention="none")[0])(CAT, output_attentions=True)


def test_search_bans_unknown_and_empty_output_and_rejects_nan(tmp_path):
    model, _ = make_untrained_model(tmp_path, tokenizer="word")
    model.bias.data[[model.tokenizer.unknown_id, model.tokenizer.newline]] = 30
    assert get_texts(rnnhub.pipeline(model)(CAT))[0] in set(model.tokenizer.tokens) - {"<unk>", "\n"}
    model.bias.data[:] = torch.nan
    with pytest.raises(rnnhub.RnnhubError, match="not finite"):
        rnnhub.pipeline(model)(CAT)


def test_loss_equals_torch_smoothed_cross_entropy(tmp_path):
    model, (*inputs, targets, lengths) = make_untrained_model(tmp_path, label_smoothing=0.2)
    valid_mask = torch.arange(targets.shape[1]) < lengths[:, None]
    logits, (target_tokens, indices) = (
        model(*inputs, targets, lengths)[valid_mask],
        targets[valid_mask].unique(return_inverse=True),
    )
    for tokens, scores, labels in (
        (None, logits, targets[valid_mask]),
        (target_tokens, logits[:, target_tokens], indices),
    ):
        expected = F.cross_entropy(scores, labels, label_smoothing=0.2, reduction="sum")
        torch.testing.assert_close(model.compute_loss(*inputs, targets, lengths, tokens), expected)


def test_decoder_consumes_own_predictions_without_teacher_forcing(tmp_path):
    model, (*inputs, targets, lengths) = make_untrained_model(tmp_path, teacher_forcing=0, label_smoothing=0)
    predicted_ids = targets.clone()
    for time in range(targets.shape[1]):
        predicted_ids[:, time] = model(*inputs, predicted_ids, torch.full_like(lengths, targets.shape[1]))[
            :, time
        ].argmax(1)
    valid_mask = torch.arange(targets.shape[1]) < lengths[:, None]
    expected = F.cross_entropy(model(*inputs, predicted_ids, lengths)[valid_mask], targets[valid_mask], reduction="sum")
    torch.testing.assert_close(model.compute_loss(*inputs, targets, lengths), expected)


@pytest.mark.parametrize("attention", ["none", "additive", "general"])
def test_bfloat16_gradients_approximate_float32(tmp_path, attention):
    model, batch = make_untrained_model(tmp_path, attention=attention, teacher_forcing=0.9999, feedforward_size=8)
    gradients = []
    for enabled in (False, True):
        with torch.autocast("cpu", torch.bfloat16, enabled=enabled):
            loss = model.compute_loss(*batch)
        gradients.append(torch.cat([each.flatten() for each in torch.autograd.grad(loss, list(model.parameters()))]))
    assert F.cosine_similarity(*gradients, dim=0) > 0.99


@pytest.mark.parametrize("precision", ["bfloat16", "float16"])
def test_half_precision_translates(precision):
    assert get_texts(rnnhub.pipeline(get_tiny_model_directory("translation"), precision=precision)([CAT, COW])) == [
        OLD_CAT,
        RED_COW,
    ]


@pytest.mark.parametrize(
    ("references", "tokenize"),
    [
        (["the old cat ran.", "The red,  cow ran", "A cat", "", "Ж" * 300], "13a"),  # no 4-gram matches
        (["The old cat ran 一只老猫跑了出去玩", "一头红色的牛跑了 red cow", "猫跑了。", "牛", "猫"], "zh"),
    ],
)
def test_evaluate_equals_sacrebleu_on_pipeline_outputs(tmp_path, translate, references, tokenize):
    sources = [CAT, COW, f"{CAT}. {CAT}.", COW, ""]
    report = rnnhub.evaluate(
        get_tiny_model_directory("translation"), write_pairs(tmp_path / "a.csv", zip(sources, references, strict=True))
    )
    outputs = get_texts(translate(sources))
    assert 0 < report["bleu"] == pytest.approx(sacrebleu.corpus_bleu(outputs, [references], tokenize=tokenize).score)
    assert report["chrf"] == pytest.approx(sacrebleu.corpus_chrf(outputs, [references]).score)
    assert report["rows"] == 5


def test_validation_is_greedy_only_during_fit(tmp_path, monkeypatch):
    beams, search = [], TranslationModel.search
    monkeypatch.setattr(TranslationModel, "search", lambda *args: beams.append(args[2].num_beams) or search(*args))
    module, data = (
        make_tiny_module("translation", num_beams=3),
        make_data_module("translation", write_translation_data(tmp_path, 30)),
    )
    make_quiet_trainer(max_epochs=1, num_sanity_val_steps=0).fit(module, data)
    module.score(data, "validation")
    module.save_pretrained(tmp_path / "model")
    assert beams == [1, 3, 3]


def test_unusable_training_pairs_are_dropped_and_reported(tmp_path, caplog):
    invalid = [("@@", "A dog"), (CAT, " "), ("Kuh " * 200, "cow")]
    path = write_pairs(tmp_path / "a.csv", [*make_translations(5), *invalid])
    data = {"validation_fraction": 0}

    def count_training_pairs(**settings):
        module, pairs = make_tiny_module("translation", **settings), make_data_module("translation", path, **data)
        module.build_model(pairs)
        return sum(len(batch["ids"]) for batch in pairs.create_loader("train", module.model, training=True))

    assert count_training_pairs() == 5
    assert "2 pairs have a side without words, and are left out of training" in caplog.text
    assert "(the first is a.csv line 7)" in caplog.text
    assert "1 pairs have a side of more than model.max_length=128 tokens" in caplog.text
    assert count_training_pairs(max_length=300) == 6
    write_pairs(path, invalid)
    with pytest.raises(rnnhub.RnnhubError, match="No pair of a.csv can be trained on: .*model.max_length=128"):
        rnnhub.train({"task": "translation", "data": {"source": path} | data}, tmp_path / "out")


@pytest.mark.parametrize("task", ["translation", "language_modeling"])
def test_finetuning_lowers_default_learning_rate(task):
    module_class, directory = type(make_tiny_module(task)), get_tiny_model_directory(task)
    assert [module_class.from_pretrained(directory, **overrides).optim.lr for overrides in ({}, {"lr": 0.1})] == [
        3e-4,
        0.1,
    ]


def test_evaluate_scores_all_pairs_of_single_file(tmp_path):
    path = write_pairs(tmp_path / "a.csv", [(CAT, OLD_CAT), (COW, "Ж" * 300)])
    assert rnnhub.evaluate(get_tiny_model_directory("translation"), path)["rows"] == 2


@pytest.mark.parametrize(
    "settings", [{}, {"tokenizer": "word"}, {"tokenizer": "character", "embedding_size": "one-hot"}]
)
def test_finetuning_keeps_direction_and_learns_new_tokens(tmp_path, settings):
    def write_parallel_files(stem, pairs):
        for language, lines in zip(("de", "en"), zip(*pairs, strict=True), strict=True):
            path = write_lines(tmp_path / f"{stem}.{language}", lines)
        return path

    direction = {"source_language": "de", "target_language": "en"}
    fit_tiny_module(
        "translation", write_parallel_files("old", make_translations(100)), 3, direction, **settings
    ).save_pretrained(tmp_path / "base")
    new = write_parallel_files("new", [(de, en.replace("ran", "flü")) for de, en in make_translations(100, 1)])
    rnnhub.finetune(tmp_path / "base", new, tmp_path / "tuned", {"trainer.max_epochs": 8, "optim.lr": 0.03})
    assert get_texts(rnnhub.pipeline(tmp_path / "tuned")(CAT)) == ["The old cat flü"]
    assert rnnhub.evaluate(tmp_path / "tuned", new)["bleu"] > 90
