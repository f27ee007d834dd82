"""Lists, chats, signatures and tables are processed line by line, and hard-wrapped prose as a paragraph."""

import textwrap

import pytest

import rnnhub
from tests.text.test_lines import PROSE, SEPARATORS


@pytest.fixture(scope="module")
def ner():
    return rnnhub.pipeline("ner-en")


def get_entities(results):
    return [(" ".join(entity["word"].split()), entity["entity_group"]) for entity in results]


@pytest.mark.parametrize("separator", [*SEPARATORS, "\u2029", "\t", " \n\n "])
def test_ner_separates_names_in_list(ner, separator):
    text = separator.join(["Angela Merkel", "Barack Obama", "John Smith", "Microsoft"])
    expected = [("Angela Merkel", "PER"), ("Barack Obama", "PER"), ("John Smith", "PER"), ("Microsoft", "ORG")]
    assert [(text[e["start"] : e["end"]], e["entity_group"]) for e in ner(text)] == expected


@pytest.mark.parametrize("separator", ["\n", "\r\n", "\x85"])
def test_ner_ignores_hard_wrapping(ner, separator):
    texts = [separator.join(textwrap.wrap(PROSE, width)) for width in range(35, 100)]
    assert any(f"Angela{separator}Merkel" in text for text in texts)
    assert [*map(get_entities, ner(texts))] == [get_entities(ner(PROSE))] * len(texts)


def test_ner_zh_separates_names_in_list():
    names = ["江泽民", "李鹏", "北京大学", "清华大学"]
    assert [entity["word"] for entity in rnnhub.pipeline("ner-zh")("\n".join(names))] == names


def test_slots_end_at_hard_line_break_and_share_one_intent():
    slots = rnnhub.pipeline("slots-en")
    assert "Taylor Swift" in [slot["word"] for slot in slots("play Taylor Swift")]
    result = slots.parse("play Taylor\nSwift")
    assert result["intent"] == slots.parse("play Taylor Swift")["intent"]
    assert result["slots"]
    assert not any("\n" in slot["word"] for slot in result["slots"])


def test_translation_joins_wrapped_lines_but_not_list_items():
    pipeline = rnnhub.pipeline("translate-de-en")

    def translate(text):
        return pipeline(text)[0]["translation_text"]

    sentence = "Ein Mann mit einem roten Hut fährt mit dem Fahrrad durch die Stadt."
    wrapped = translate(textwrap.fill(sentence, 30))
    assert (wrapped.split(), wrapped.count("\n")) == (translate(sentence).split(), 2)
    items = ["Ein Mann mit einem roten Hut", "Zwei Kinder spielen am Strand", "Ein Hund läuft über die Wiese"]
    assert translate("\n".join(items)).split("\n") == [*map(translate, items)]


def test_tree_parser_ignores_hard_wrapping():
    pipeline = rnnhub.pipeline("sentiment-tree-en")
    assert pipeline.parse(textwrap.fill(PROSE, 50))["nodes"] == pipeline.parse(PROSE)["nodes"]
