"""The bundled models match their model cards."""

import gzip
import re

import jiwer
import numpy as np
import pytest
import torch
import torch.nn.functional as F
import yaml
from seqeval.metrics import f1_score
from seqeval.metrics.sequence_labeling import get_entities

import rnnhub
from rnnhub.audio.reading import read_audio
from rnnhub.data.formats.tables import TextSettings
from rnnhub.data.readers.classification import LabeledTextSettings, read_labeled_texts
from rnnhub.data.readers.text import read_texts
from rnnhub.data.sources import open_splits
from rnnhub.hub.manifest import Manifest
from rnnhub.hub.resolve import list_bundled_models
from rnnhub.tasks import TASKS
from rnnhub.workflows.plan import build_plan
from rnnhub.workflows.recipes import read_recipe
from tests.grids import sample_grid

ENTRIES = {entry.name: entry for entry in rnnhub.list_models()}


def test_bundled_models_are_small_and_complete():
    assert {"ner-en", "sentiment-en"} <= ENTRIES.keys()
    assert all(entry.size <= 6e6 and entry.about.terms and entry.about.limits for entry in ENTRIES.values())
    assert all(Manifest.read(directory).checksums for directory in list_bundled_models().values())
    assert sum(entry.size for entry in ENTRIES.values()) <= 55e6
    assert all(
        len(list(directory.iterdir())) == 3 + Manifest.read(directory).has_tokenizer
        for directory in list_bundled_models().values()
    )


@pytest.mark.parametrize("name", ENTRIES)
def test_model_card_recipe_matches_bundled_recipe(name):
    card = (list_bundled_models()[name] / "README.md").read_text("utf-8")
    card_plan = build_plan(yaml.safe_load(card.partition("```yaml")[2].partition("```")[0]))
    recipe = build_plan(name)
    assert (card_plan.module.config, card_plan.module.optim) == (recipe.module.config, recipe.module.optim)
    assert (card_plan.recipe.teacher, card_plan.recipe.base) == (recipe.recipe.teacher, recipe.recipe.base)
    assert (card_plan.data.settings, card_plan.recipe.trainer) == (recipe.data.settings, recipe.recipe.trainer)


@pytest.mark.parametrize("name", ENTRIES)
def test_model_card_scores_match_config(name):
    """The slow tests verify the scores in the config."""
    _, metadata, text = (list_bundled_models()[name] / "README.md").read_text("utf-8").split("---\n", 2)
    card_scores = {
        f"{result['dataset']['name']} {result['dataset']['split']} {metric['type']}": metric["value"]
        for result in yaml.safe_load(metadata)["model-index"][0]["results"]
        for metric in result["metrics"]
    }
    assert card_scores == ENTRIES[name].scores
    plain_metrics = TASKS[ENTRIES[name].task].plain_metrics
    assert all(f"| {score.format_value(plain_metrics)} |" in text for score in ENTRIES[name].about.scores)


def test_ner_en_tags_raw_text():
    predicted = rnnhub.pipeline("ner-en")("😀 Angela Merkel’s visit to New York\nwas paid for by Siemens.")
    expected = [("Angela Merkel", "PER"), ("New York", "LOC"), ("Siemens", "ORG")]
    assert [(entity["word"], entity["entity_group"]) for entity in predicted] == expected


def test_sentiment_en_classifies_raw_text():
    texts = ["I loved every minute!", "It isn’t good.", "A DULL, TEDIOUS MESS"]
    assert [r["label"] for r in rnnhub.pipeline("sentiment-en")(texts)] == ["positive", "negative", "negative"]


def test_base_en_ranks_paraphrase_first():
    texts = ["Where is my parcel?", "My package has not arrived.", "Where is the library?", "The soup was cold."]
    query, *others = rnnhub.pipeline("base-en").encode(texts)
    assert np.argmax(np.stack(others) @ query) == 0


def test_chinese_models_predict_on_raw_text():
    predicted = rnnhub.pipeline("ner-zh")("😀昨天，王小红从杭州赶到清华大学，参加了 AI 研讨会。")
    expected = [("王小红", "PER"), ("杭州", "LOC"), ("清华大学", "ORG")]
    assert [(entity["word"], entity["entity_group"]) for entity in predicted] == expected
    texts = ["味道很好，下次还来！", "等了两个小时，饭都凉了", "房间不干净，再也不住了。"]
    assert [r["label"] for r in rnnhub.pipeline("sentiment-zh")(texts)] == ["positive", "negative", "negative"]


def test_translation_models_translate_paragraph():
    (german,) = rnnhub.pipeline("translate-de-en")("Zwei Kinder spielen am Strand. Ein Hund rennt.")
    assert re.fullmatch(r"Two children .*play.* beach\. A dog .*run.*\.", german["translation_text"])
    (chinese,) = rnnhub.pipeline("translate-zh-en")("你叫什么名字？我不喜欢猫。")
    assert chinese["translation_text"] == "What's your name? I don't like cats."


def test_lm_en_prefers_grammatical_text_and_never_generates_unk():
    lm = rnnhub.pipeline("lm-en")
    assert lm.perplexity("The film was very good.") * 5 < lm.perplexity("Film the good very was.")
    (result,) = lm("The genus <unk> includes <unk>, <unk> and", max_new_tokens=500, return_full_text=False)
    assert "<unk>" not in result["generated_text"]


def test_lm_poems_zh_keeps_line_length():
    poems = rnnhub.pipeline("lm-poems-zh")("白日依山尽，", max_new_tokens=6, num_return_sequences=20)
    assert sum(poem["generated_text"][-1] in "。？" for poem in poems) >= 18


@pytest.mark.exhaustive
@pytest.mark.parametrize(("name", "corpus"), [("lm-en", "english_prose"), ("lm-poems-zh", "tang_poems")])
def test_language_model_outperforms_kneser_ney(corpora, tmp_path, name, corpus):
    model = build_plan(name).module.config.model_dump(include={"tokenizer", "vocab_size"}) | {"ngram": 5}
    recipe = {"task": "language_modeling", "model": model, "data": {"source": corpus}, "card": {"splits": ["test"]}}
    score = f"{corpus} test word_perplexity"
    assert ENTRIES[name].scores[score] <= 0.7 * rnnhub.train(recipe, tmp_path / "baseline").scores[score]


@pytest.mark.exhaustive
def test_base_en_teacher_similarity_matches_card(corpora, hugging_face):
    import transformers

    card_data, data = ENTRIES["base-en"].about, open_splits("english_sentences")["test"]
    texts = sorted((text for _, text in read_texts(data, TextSettings())), key=len)
    tokenize = transformers.AutoTokenizer.from_pretrained(card_data.teacher.name)
    teacher, vectors = transformers.AutoModel.from_pretrained(card_data.teacher.name), []
    for start in range(0, len(texts), 100):
        batch = tokenize(texts[start : start + 100], padding=True, return_tensors="pt")
        with torch.inference_mode():
            vectors += F.normalize((teacher(**batch).last_hidden_state * batch["attention_mask"][..., None]).sum(1))
    cosines = (rnnhub.pipeline("base-en").encode(texts) * np.stack(vectors)).sum(1)
    assert cosines.mean() == pytest.approx(card_data.scores[0].value, abs=0.0015)


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", sample_grid(sorted(ENTRIES.keys() - {"base-en"}), "ner-en", "slots-zh", "forecast-sunspots")
)
def test_model_card_scores_match_evaluation(corpora, name):
    scores = ENTRIES[name].about.scores
    # A corpus in data.mix may have settings that filter its rows.
    mixed = {entry["source"]: entry for entry in read_recipe(name)["data"].get("mix", ())}
    reports = {}
    for corpus, split in {(score.dataset, score.split) for score in scores}:
        settings = {f"data.{key}": value for key, value in mixed.get(corpus, {}).items() if key != "source"}
        reports[corpus, split] = rnnhub.evaluate(name, corpus, settings, split=split)
    assert scores[0].split == "test"
    for score in scores:
        report = reports[score.dataset, score.split]
        assert (report[score.metric], report["rows"]) == (pytest.approx(score.value, rel=1e-3, abs=0.0015), score.rows)


@pytest.mark.slow
def test_ner_en_f1_holds_on_raw_text(corpora):
    blocks = gzip.decompress((corpora / "conll2003" / "test.conll.gz").read_bytes()).decode().split("\n\n")
    rows = [[line.split() for line in block.strip().split("\n")] for block in blocks if block.strip()]
    sentences = [([row[0] for row in s], [row[-1] for row in s]) for s in rows if s[0][0] != "-DOCSTART-"]
    ner, expected_spans, predicted = rnnhub.pipeline("ner-en"), set(), set()
    for index, ((words, tags), entities) in enumerate(
        zip(sentences, ner([" ".join(w) for w, _ in sentences]), strict=True)
    ):
        for label, first, last in get_entities(tags):
            start = len(" ".join([*words[:first], ""]))
            expected_spans.add((index, start, start + len(" ".join(words[first : last + 1])), label))
        predicted |= {(index, entity["start"], entity["end"], entity["entity_group"]) for entity in entities}
    assert len(expected_spans) == 5648
    assert 2 * len(expected_spans & predicted) / (len(expected_spans) + len(predicted)) >= 0.89
    pretokenized_f1 = f1_score([tags for _, tags in sentences], ner.tag([words for words, _ in sentences]))
    assert pretokenized_f1 == pytest.approx(ENTRIES["ner-en"].scores["conll2003 test f1"], abs=0.0015)


@pytest.mark.slow
def test_sentiment_en_accuracy_holds_on_raw_text(corpora):
    rows = list(read_labeled_texts(open_splits("sst2")["test"], LabeledTextSettings()))
    results = rnnhub.pipeline("sentiment-en")([row.text for row in rows])
    assert len(rows) == 1821
    assert sum(row.label == result["label"] for row, result in zip(rows, results, strict=True)) / len(rows) >= 0.91


@pytest.mark.exhaustive
def test_lm_shakespeare_loss_on_last_tenth_of_corpus(corpora, tmp_path):
    parts = [corpora / "tiny_shakespeare" / f"{split}.txt.gz" for split in ("validation", "test")]
    (joined := tmp_path / "tenth.txt").write_bytes(b"".join(gzip.decompress(part.read_bytes()) for part in parts))
    assert rnnhub.evaluate("lm-shakespeare", joined)["loss"] == pytest.approx(1.39, abs=0.005)


@pytest.mark.slow
def test_asr_commands_en_streams_consecutive_words(corpora):
    records = list(rnnhub.SpeechDataModule("speech_commands").iter_records("validation"))[::4]
    asr, pause, references, transcripts = rnnhub.pipeline("asr-commands-en"), np.zeros(3000, np.float32), [], []
    for row in (records[start::20] for start in range(20)):
        samples = np.concatenate([part for record in row for part in (read_audio(record.audio), pause)])
        stream = asr.stream()
        for chunk in np.array_split(samples, 37):
            stream.feed(chunk)
        final = stream.finish()
        assert final == asr({"raw": samples, "sampling_rate": 16_000})
        references.append(" ".join(record.transcript for record in row))
        transcripts.append(final["text"])
    assert jiwer.wer(references, transcripts) < 0.12
    assert asr({"raw": np.zeros(48_000, np.float32), "sampling_rate": 16_000}) == {"text": ""}
