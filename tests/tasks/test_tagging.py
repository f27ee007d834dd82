import itertools
import random
import unicodedata

import datasets
import pytest
import torch
from seqeval.metrics import classification_report

import rnnhub
from rnnhub.data.loading.dataset import pad_sequences
from rnnhub.text.schemes import to_spans, to_tags
from tests.helpers import (
    fit_tiny_module,
    get_tiny_model_directory,
    make_data_module,
    make_sentences,
    make_tiny_module,
    write_conll,
    write_jsonl,
)

CHINESE = {"出发": ["台北", "北京"], "到达": ["上海", "广州市"]}


def convert_tags(tags, scheme):
    if scheme == "IOB1":  # B- only separates adjacent entities, and these sentences have none
        return [tag.replace("B-", "I-") for tag in tags]
    return to_tags(to_spans(tags, "BIO"), len(tags), scheme)


def get_entities(entities):
    return [(entity["word"], entity["entity_group"]) for entity in entities]


def assert_scores_as_seqeval(model, path, tagged):
    report = rnnhub.evaluate(model, path)
    predicted = rnnhub.pipeline(model).tag([words for words, _ in tagged])
    expected = classification_report([tags for _, tags in tagged], predicted, output_dict=True, zero_division=0)
    expected = {name: {key.removesuffix("-score"): v for key, v in row.items()} for name, row in expected.items()}
    assert 0.2 < report["f1"] < 0.99
    for rate in ("f1", "precision", "recall"):
        assert report[rate] == pytest.approx(expected["micro avg"][rate])
    assert report["labels"] == {name: pytest.approx(row) for name, row in expected.items() if " avg" not in name}


def test_scores_equal_seqeval_with_illegal_tags_and_unseen_labels(tmp_path, caplog):
    rng, noise = random.Random(0), ["O", "B-PER", "I-PER", "I-LOC", "B-ORG"]
    tagged = [
        (
            [rng.choice(["Ada-Oslo", "\u200b", "Ж"]) if rng.random() < 0.05 else word for word in words],
            [rng.choice(noise) if rng.random() < 0.1 else tag for tag in tags],
        )
        for words, tags in make_sentences(150, 1)
    ]
    assert_scores_as_seqeval(get_tiny_model_directory("tagging"), write_conll(tmp_path / "noisy.conll", tagged), tagged)
    illegal = sum(
        any(b[0] == "I" and a[1:] != b[1:] for a, b in itertools.pairwise(["O", *tags])) for _, tags in tagged
    )
    assert f"{illegal} sentences had tags that are not strict BIO" in caplog.text
    assert "labels that the model lacks, scored as errors: ORG." in caplog.text


@pytest.mark.slow
@pytest.mark.parametrize("corpus", ["conll2003", "resume_ner"])
def test_scores_equal_seqeval_on_real_text(corpora, tmp_path, corpus):
    data = make_data_module("tagging", corpus)
    tagged = [(record.words, [tag.replace("M-", "I-") for tag in record.tags]) for record in data.iter_records("test")]
    train = write_conll(tmp_path / "train.conll", [(r.words, r.tags) for r in data.iter_records("validation")])
    module = fit_tiny_module("tagging", train, epochs=3, vocab_size=2000)
    module.model.config = module.config.replace(scheme="BIOES")  # seqeval does not support M-
    module.model.save_pretrained(tmp_path / "model")
    assert_scores_as_seqeval(tmp_path / "model", corpus, tagged)


@pytest.mark.parametrize("scheme", ["BIO", "IOB1", "BIOES", "BMES", "BILOU"])
def test_tagger_learns_and_returns_each_scheme(tmp_path, scheme):
    path = write_conll(
        tmp_path / "train.conll", [(words, convert_tags(tags, scheme)) for words, tags in make_sentences(120)]
    )
    ner, (words, tags) = (
        rnnhub.pipeline(fit_tiny_module("tagging", path).model),
        zip(*make_sentences(10, 1), strict=True),
    )
    assert ner.tag(words) == [convert_tags(each, scheme.replace("IOB1", "BIO")) for each in tags]
    assert get_entities(ner("we saw Dee van Ek near U.S. today.")) == [("Dee van Ek", "PER"), ("U.S.", "LOC")]


def test_plain_tags_yield_one_result_per_word(tmp_path):
    lexicon = {"the": "DET", "old": "ADJ", "U.S.": "PROPN", "dog": "n", "dogs": "N", "well-fed": "ADJ", ",": ","}
    rng = random.Random(0)
    tagged = [(words, [lexicon[w] for w in words]) for words in (rng.choices(list(lexicon), k=6) for _ in range(120))]
    fit_tiny_module("tagging", write_conll(tmp_path / "pos.conll", tagged)).save_pretrained(tmp_path / "model")
    pos = rnnhub.pipeline(tmp_path / "model")
    assert get_entities(pos(" ".join(lexicon))) == list(lexicon.items())
    assert pos.tag(list(lexicon)) == list(lexicon.values())
    assert all(len(entity["word"].split()) == 1 for entity in pos("U . S . well - fed Ж"))

    test = write_conll(tmp_path / "test.conll", [(["the", "well-fed", "U.S.", "dog"], ["DET", "ADJ", "PROPN", "X"])])
    report = rnnhub.evaluate(tmp_path / "model", test)
    assert report["accuracy"] == 0.75
    assert "f1" not in report


def test_tagger_handles_unspaced_chinese(tmp_path):
    rng, tagged = random.Random(0), []
    for _ in range(120):
        start, end, day = (
            rng.choice(CHINESE["出发"]),
            rng.choice(CHINESE["到达"]),
            rng.choice(["6月1日", "12月25日"]),
        )
        parts = [("我想在", ""), (day, "日期"), ("从", ""), (start, "出发"), ("抵达", ""), (end, "到达")]
        tags = [f"{'I' if i else 'B'}-{label}" if label else "O" for text, label in parts for i in range(len(text))]
        tagged.append((list("".join(text for text, _ in parts)), tags))
    ner = rnnhub.pipeline(fit_tiny_module("tagging", write_conll(tmp_path / "train.conll", tagged)).model)
    assert get_entities(ner("我想在12月25日从台北抵达上海")) == [
        ("12月25日", "日期"),
        ("台北", "出发"),
        ("上海", "到达"),
    ]
    assert ner.tag(tagged[0][0]) == tagged[0][1]


def test_word_segmentation_uses_unlabeled_tags(tmp_path):
    rng, lexicon = random.Random(0), {"我": "S", "喜欢": "BE", "图书馆": "BME"}
    sentences = [rng.choices(list(lexicon), k=4) for _ in range(100)]
    tagged = [(list("".join(words)), list("".join(map(lexicon.get, words)))) for words in sentences]
    segmenter = rnnhub.pipeline(fit_tiny_module("tagging", write_conll(tmp_path / "train.conll", tagged)).model)
    assert [entity["word"] for entity in segmenter("我喜欢图书馆")] == list(lexicon)
    assert segmenter.tag(list("我喜欢图书馆")) == list("SBEBME")


def test_evaluate_reports_spans_that_split_tokens(tmp_path, caplog):
    rows = [
        {"text": "we saw Oslo", "spans": [[7, 11, "LOC"]]},
        {"text": "we saw Oslo today", "spans": [[6, 12, "LOC"]]},
        {"text": unicodedata.normalize("NFD", "we saw José"), "spans": [[7, 12, "PER"]]},
        {"text": "we saw Oslo", "spans": [[7, 9, "LOC"]]},
        {"text": "we saw AdaLima", "spans": [[7, 10, "PER"], [10, 14, "LOC"]]},
        {"text": "", "spans": []},
    ]
    report = rnnhub.evaluate(get_tiny_model_directory("tagging"), write_jsonl(tmp_path / "spans.jsonl", rows))
    assert "3 spans cut a token" in caplog.text
    assert "1 spans had no token of their own" in caplog.text
    assert report["rows"] == 6
    assert {label: scores["support"] for label, scores in report["labels"].items()} == {"LOC": 3, "PER": 2}


def test_training_accepts_dataset_with_class_label_tags():
    names = datasets.ClassLabel(names=["O", "B-PER", "I-PER", "B-LOC", "I-LOC"])
    rows = [{"tokens": words, "ner_tags": names.str2int(tags)} for words, tags in [*make_sentences(120), ([], [])]]
    dataset = datasets.Dataset.from_list(rows).cast_column("ner_tags", datasets.List(names))
    assert rnnhub.pipeline(fit_tiny_module("tagging", dataset).model).tag(["we", "saw", "Bo", "Lind", "."])[2:4] == [
        "B-PER",
        "I-PER",
    ]


@pytest.mark.parametrize("crf", [True, False])
def test_entity_score_equals_span_probability(tmp_path, crf):
    module = make_tiny_module("tagging", crf=crf)
    module.build_model(make_data_module("tagging", write_conll(tmp_path / "train.conll", make_sentences(30))))
    model, text = module.model.eval(), "Ada saw Oslo"
    model.head.bias.data[0] = -9  # suppresses "O", so the untrained model predicts entities
    (tokens,) = model.tokenizer.encode_with_offsets([text])
    emissions = model(*pad_sequences([tokens.ids]), torch.tensor([tokens.bounds]))
    paths = [list(path) for path in itertools.product(model.tags, repeat=3)]
    paths = [path for path in paths if to_tags(to_spans(path, "BIOES"), 3, "BIOES") == path]
    tag_ids = torch.tensor([[model.tags.index(tag) for tag in path] for path in paths])
    probabilities = (-model.crf.nll(emissions.expand(len(paths), -1, -1), tag_ids)).exp().tolist()
    entities = rnnhub.pipeline(model)(text)
    assert entities
    for entity in entities:
        span = (text[: entity["start"]].count(" "), text[: entity["end"]].count(" ") + 1, entity["entity_group"])
        expected = sum(
            probability
            for path, probability in zip(paths, probabilities, strict=True)
            if span in to_spans(path, "BIOES")
        )
        assert entity["score"] == pytest.approx(expected, rel=1e-4)


def test_tag_accepts_empty_words_and_sentences():
    ner = rnnhub.pipeline(get_tiny_model_directory("tagging"))
    assert ner.tag([]) == []
    assert ner.tag([[], [""], ["we", "saw", " ", "New York", "."]]) == [[], ["O"], ["O", "O", "O", "B-LOC", "O"]]
    for words in ("a text", ["a", 1], [["a"], "b"]):
        with pytest.raises(rnnhub.RnnhubError, match="tag takes a list of words"):
            ner.tag(words)


@pytest.mark.parametrize(
    ("last", "message"),
    [((["a", "b"], ["O", "PER"]), r"train.conll line \d+: The tag 'PER' does not fit"), (None, "no entities to learn")],
)
def test_training_rejects_malformed_or_entity_free_tags(tmp_path, last, message):
    tagged = [*make_sentences(20), last] if last else [(words, ["O"] * len(words)) for words, _ in make_sentences(20)]
    with pytest.raises(rnnhub.RnnhubError, match=message):
        fit_tiny_module("tagging", write_conll(tmp_path / "train.conll", tagged))
