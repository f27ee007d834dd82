import itertools
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rnnhub.text.reversible import SentenceTokenizer
from rnnhub.text.sentences import is_chinese, join_sentences, sentence_spans, split_long_sentence, split_sentences

PIECES = st.sampled_from([*'.!?。？…"“”»), \t', "Dr", " am 3", "Mai", " Es ", "你好", "z. B. "])
TEXTS = st.lists(PIECES | st.text(max_size=4), max_size=30).map("".join)


@pytest.mark.parametrize(
    "marked",
    [
        "It rains. |Does it? |Yes! |So do I. |Good",
        "Dr. Lind met Mrs. J. R. Smith at 3.30 p.m. on St. Mark's. |They left.",
        "See Fig. 3 or No. 5. |I said no. |Then we left, e.g. Ada and Bo.",
        '"Really?" he asked. |"Yes." |(It was true.) |We had tea, cake etc. |Then it was 1999. |It ended.',
        "Well... maybe. |Visit example.com/a?b=1 now. |3 men came.",
        "it rains. |we had tea, cake etc. and left. |did we? |yes",
        "Am 3. Oktober kam z. B. Prof. Dr. Meier bzw. Frau Ek. |Ende.",
        "Sie feiert ihren 80. Geburtstag. |Er ist 12. |Sie nicht.",
        "Berlin, 9. November. |Es kostet ca. 5 Euro, d.h. Geld. |„Komm her!“ |Er kam. |»Gut.« |Ende.",
        "1. Ein Hund rennt. |2. Eine Katze schläft.",
        "你好。|你是谁？|他说：“我不知道！”|真的吗?|价格是3.5元……很便宜。",
        "你好.|我是汤姆.",
        '他说"好。"|然后走了。|"你呢？"',
    ],
)
def test_split_sentences_finds_boundaries(marked):
    assert split_sentences(marked.replace("|", "")) == [sentence.strip() for sentence in marked.split("|")]


@given(text=TEXTS, limit=st.integers(1, 20))
def test_sentence_splitting_loses_only_whitespace(text, limit):
    pieces = [piece for each in split_sentences(text) for piece in split_long_sentence(each, lambda p: len(p) <= limit)]
    assert all(0 < len(piece) <= limit for piece in pieces)
    assert "".join(join_sentences(pieces).split()) == "".join(text.split())


@pytest.mark.parametrize(
    "marked",
    [
        " [Dr. Lind  came.]\t[Did he?]<br /><br />[Yes]<BR>[- no]\r\n\n[👩‍👩‍👧 Zu\u0308rich!] ",
        '[It was fun.][I said "no."][Then he left!]["Why" not, Mr.Bean of the U.S.Army]',
        "[plot : two teens go out .] \n[they drink .] [then they drive]",
        "\u3000[你好。][他说：“我不知道！”][It's 3.5元。]\n[好]",
        " <br/>\n",
    ],
)
def test_sentence_spans_locate_sentences_in_document(marked):
    text = re.sub(r"[][]", "", marked)
    assert [text[start:end] for start, end in sentence_spans(text)] == re.findall(r"\[(.*?)]", marked)


@given(text=st.lists(TEXTS | st.sampled_from(["<br />", "\n", "\x85", "fun.It", 'no."The'])).map("".join))
def test_sentence_spans_skip_only_whitespace_and_break_tags(text):
    bounds = [0, *itertools.chain.from_iterable(sentence_spans(text)), len(text)]
    pieces = [text[start:end] for start, end in itertools.pairwise(bounds)]
    assert "".join(pieces) == text
    assert all(sentence and sentence == sentence.strip() for sentence in pieces[1::2])
    assert not "".join(pieces[::2]).replace("<br />", "").strip()


def test_split_long_sentence_prefers_clause_boundaries():
    pieces = split_long_sentence("one two three, four five six seven eight nine", lambda piece: len(piece) < 20)
    assert list(pieces) == ["one two three,", "four five six", "seven eight nine"]


def test_join_sentences_adds_space_only_for_spaced_scripts():
    assert join_sentences(["Hi.", "", "你好。", "“好！”", "Bye."]) == "Hi. 你好。“好！”Bye."
    assert [is_chinese(text) for text in ("Tom在家。", "Tom is in 上海 today.", "")] == [True, False, False]


def test_sentence_tokenizer_normalizes_spacing_and_splits_chinese_characters():
    tokenizer = SentenceTokenizer.train("subword", ["cats like cats", "我们喜欢猫"] * 3, 400, False)
    english, chinese = (
        [*filter(None, tokenizer.decode_pieces(i))] for i in tokenizer.encode_sentences(["cats\n like\tcats ", "我们"])
    )
    assert (english, chinese) == ([" cats", " like", " cats", "\n"], [" ", "我", "们", "\n"])
