import time

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rnnhub.text.languages import get_language_code
from rnnhub.text.layout import segment_line, split_lines
from rnnhub.text.sentences import join_sentences

PIECES = st.sampled_from([*'.!。"“„()（） \t\n\r-•#🙂@', "1. ", "www.a.de", "a@b.de", "Hund", "猫"])


def mark_sentences(text, language="en"):
    """Return `text` with braces around each span that is passed to the model."""
    return "".join(
        gap
        + join_sentences(
            before + (sentence and f"{{{sentence}}}") + after
            for before, sentence, after in segment_line(line, language)
        )
        for gap, line in split_lines(text)
    )


@pytest.mark.parametrize(
    "expected",
    [
        "# {Titel}\r\n\n- {Eins.} {Zwei.}\n  12) {Drei}\n\t> * {Vier}\t{Fünf}\n",
        "\u3000•{猫。}\n（1）{狗。}\n2、{鱼。}\n{2、3个人}",
        "{-5 Grad und 3.5 Meter}\n1999. {Es war kalt.}",
        "{Siehe} https://de.wikipedia.org/wiki/Straße?a=1. {Oder} (www.a.de), {oder} <jürgen.b@a.de>.",
        "{Awww.Gut, @anna.}",
        "{Ein Hund rennt.} 🙂👍🏽 {Er ist müde} ❤️!",
        "3,50 €\n2024-05-01\n* * *\n \t",
        '"{Eins.} {Zwei.}" ({Drei.}) {"Vier", sagt er (leise).}',
    ],
)
def test_segment_line_selects_only_sentences(expected):
    assert mark_sentences(expected.replace("{", "").replace("}", "")) == expected


def test_segment_line_ends_address_at_chinese_character():
    assert mark_sentences("请看https://a.cn/b或写信给a@b.cn吧") == "{请看} https://a.cn/b {或写信给} a@b.cn {吧}"


def test_segment_line_localizes_quotes():
    assert [mark_sentences("»Gut.«", language) for language in ("en", "de", "fr")] == [
        '"{Gut.}"',
        "„{Gut.}“",
        "»{Gut.}«",
    ]


def test_segment_line_removes_invisible_characters_within_words():
    assert mark_sentences("\ufeffEin Hu\xadnd ren\u200bnt.") == "{Ein Hund rennt.}"


def test_segment_line_keeps_numbers_without_language():
    assert mark_sentences("12+34", None) == "{12+34}"


@given(text=st.lists(PIECES | st.text("aZ9é", max_size=3), max_size=30).map("".join))
def test_segment_line_loses_only_whitespace(text):
    assert "".join(mark_sentences(text, "fr").split()).replace("{", "").replace("}", "") == "".join(text.split())


@pytest.mark.parametrize("unit", ["a", "a.", "a@", "- ", "(", " ", "www.", "a@a-"])
def test_segment_line_handles_long_line_within_time_limit(unit):
    started = time.process_time()
    mark_sentences(unit * 30_000)
    assert time.process_time() - started < 2


def test_get_language_code_normalizes_names():
    names = ["German", "de_AT", "deu", "中文", "zh-CN", "pt-BR", "src", "question", None]
    assert [*map(get_language_code, names)] == ["de", "de", "de", "zh", "zh", "pt", None, None, None]
