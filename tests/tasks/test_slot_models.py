"""The bundled slot filling models, and the generated corpus of slots-zh."""

import json
import random
import re

import pytest
from seqeval.metrics import f1_score

import rnnhub
from rnnhub.data.corpora import fetching, slot_catalog
from rnnhub.data.corpora.splitting import SPLITS, normalize_for_matching, read_corpus_lines
from rnnhub.data.synthetic import travel, travel_values
from tests.tasks.travel_phrasings import DATES, LOCATIONS, TEMPLATES, TIMES

EXAMPLE = "我想在6月1日从台北抵达上海"


def get_entities(entities):
    return [(entity["word"], entity["entity_group"]) for entity in entities]


def get_span_values(row):
    return [(row["text"][start:end], label) for start, end, label in row["spans"]]


def test_slot_models_are_within_size_limits():
    sizes = {entry.name: entry.size for entry in rnnhub.list_models(task="tagging")}
    assert sizes["slots-en"] <= 1.9e6
    assert sizes["slots-zh"] <= 1e6


def test_slots_en_parses_raw_text():
    weather, table = rnnhub.pipeline("slots-en").parse(["What's the weather in Paris tomorrow?", "Book a table for 4."])
    assert (weather["intent"], get_entities(weather["slots"])) == (
        "GetWeather",
        [("Paris", "city"), ("tomorrow", "timeRange")],
    )
    assert (table["intent"], get_entities(table["slots"])) == ("BookRestaurant", [("4", "party_size_number")])


def test_slots_zh_tags_documented_example():
    zh = rnnhub.pipeline("slots-zh")
    assert get_entities(zh(EXAMPLE)) == [("6月1日", "date"), ("台北", "departure"), ("上海", "destination")]
    assert get_entities(zh("我想在6月1日从上海抵达台北"))[1:] == [("上海", "departure"), ("台北", "destination")]


def test_slots_zh_generalizes_to_unseen_locations_and_templates():
    rng = random.Random(0)
    choices = dict.fromkeys("ABX", LOCATIONS) | {"D": DATES, "T": TIMES}
    rows = [
        travel.fill_template(template, [rng.choice(choices[role]) for role in re.findall(r"\{(\w)\}", template)])
        for template in TEMPLATES * 20
    ]
    results = rnnhub.pipeline("slots-zh")([row["text"] for row in rows])
    expected_spans = {(index, *span) for index, row in enumerate(rows) for span in row["spans"]}
    predicted = {(i, e["start"], e["end"], e["entity_group"]) for i, entities in enumerate(results) for e in entities}
    assert not [location for location in LOCATIONS if location in travel_values.CITIES]
    assert 2 * len(expected_spans & predicted) / (len(expected_spans) + len(predicted)) == pytest.approx(
        0.9432, abs=0.003
    )  # as in the manual


@pytest.mark.slow
def test_slots_en_card_scores_match_seqeval(corpora):
    rows, nlu = list(rnnhub.TaggingDataModule("snips").iter_records("test")), rnnhub.pipeline("slots-en")
    scores = next(entry.scores for entry in rnnhub.list_models() if entry.name == "slots-en")
    f1 = f1_score([row.tags for row in rows], nlu.tag([row.words for row in rows]))
    intents = [result["intent"] for result in nlu.parse([" ".join(row.words) for row in rows])]
    accuracy = sum(row.intent == intent for row, intent in zip(rows, intents, strict=True)) / len(rows)
    assert [f1, accuracy] == pytest.approx([scores["snips test f1"], scores["snips test intent_accuracy"]], abs=0.0015)


@pytest.mark.parametrize(
    ("text", "slots", "expected"),
    [
        ("南京到衡水", {"Dest": "衡水", "Src": "南京"}, [("南京", "departure"), ("衡水", "destination")]),
        ("去珠海三灶机场", {"endLoc_city": "珠海", "endLoc_poi": "三灶机场"}, [("珠海三灶机场", "destination")]),
        ("到佛山汽车站", {"endLoc_city": "佛山", "endLoc_poi": "佛山汽车站"}, [("佛山汽车站", "destination")]),
        ("南京到南京南", {"Src": "南京", "endLoc_city": "南京"}, [("南京", "departure"), ("南京", "destination")]),
        ("明天下午", {"startDate_date": "明天", "startDate_time": "下午"}, [("明天", "date"), ("下午", "time")]),
        ("常州在哪", {"location_city": "常州"}, []),
    ],
)
def test_convert_slots_to_spans_maps_smp2019_slots_to_roles(text, slots, expected):
    row = travel.convert_slots_to_spans({"text": text, "slots": slots})
    assert get_span_values(row) == expected
    assert travel.fill_template(travel.extract_template(row), [value for value, _ in expected]) == row


def test_generated_rows_are_deterministic_well_formed_and_not_held_out(tmp_path, monkeypatch):
    monkeypatch.setattr(travel, "GRAMMAR_ROW_COUNT", 3000)
    items = {"train": ("去南京", "train"), "validation": ("放一首歌。", "map"), "test": ("打开微信", "app")}
    for split, (text, domain) in items.items():
        slots = {"Dest": "南京"} if split == "train" else {}
        (tmp_path / f"{split}.json").write_text(json.dumps([{"text": text, "domain": domain, "slots": slots}]))
    files = travel.prepare_travel_zh(tmp_path)
    rows = [json.loads(line) for line in files["train.jsonl"].splitlines()]
    assert files == travel.prepare_travel_zh(tmp_path)
    assert (files["validation.jsonl"], files["test.jsonl"]) == ('{"text": "放一首歌。", "spans": []}\n', "")
    assert not [row for row in rows if re.search(r"[(){}<|]|(?<!-)>", row["text"])]
    assert {label for row in rows for _, label in get_span_values(row)} == {"departure", "destination", "date", "time"}
    assert len(set(map(travel.extract_template, rows))) > 2700

    item = {"text": rows[-1]["text"], "domain": "bus", "slots": {}}
    (tmp_path / "test.json").write_text(json.dumps([item]))
    assert item["text"] not in travel.prepare_travel_zh(tmp_path)["train.jsonl"]


def test_generate_templates_skips_reserved_template(monkeypatch):
    monkeypatch.setitem(travel.RULES, "sentence", "我想在{D}从{A}(抵达|飞){B}(。|{W}|)")
    templates = travel.generate_templates(random.Random(0))
    assert {"飞" in next(templates) for _ in range(50)} == {True}


def test_travel_zh_train_excludes_example_and_test_templates(corpora):
    directory = fetching.locate("travel_zh")
    train, validation, test = (
        [json.loads(line) for line in read_corpus_lines(directory, f"{s}.jsonl")] for s in SPLITS
    )
    assert (len(validation), len(test)) == (42, 32)
    assert not [row for row in train if EXAMPLE in row["text"]]
    assert travel.RESERVED_TEMPLATE in TEMPLATES
    assert not set(map(normalize_for_matching, TEMPLATES)) & {
        normalize_for_matching(travel.extract_template(row)) for row in train
    }


def test_prepare_smp2019_reproduces_splits(corpora, tmp_path):
    files = {f"{s}.json": "\n".join([*read_corpus_lines(corpora / "smp2019", f"{s}.json"), ""]) for s in SPLITS}
    (tmp_path / "train.json").write_text(json.dumps([item for text in files.values() for item in json.loads(text)]))
    assert slot_catalog.prepare_smp2019(tmp_path) == files
