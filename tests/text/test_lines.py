import textwrap

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rnnhub.text.layout import join_wrapped_line, restore_line_wraps, split_lines
from rnnhub.text.lines import unwrap_lines

SEPARATORS = ["\n", "\r\n", "\r", "\v", "\f", "\x85", "\u2028"]
PROSE = (
    "On Tuesday the chancellor, Angela Merkel, flew to New York to meet George W. Bush and the board of General "
    "Electric. She said that the talks had gone well, and that she would return to Berlin before the weekend."
)


# "~" is a soft line break, and "/" a hard one.
@pytest.mark.parametrize(
    "marked",
    [
        "Angela Merkel/Barack Obama",
        "International Business Machines/Bank of America Corporation/General Electric Company Inc.",
        "Thanks for the update.//With best regards,/John Smith/Microsoft Corp.",
        "John Smith/Senior Vice President of Sales/john.smith@example.com/Microsoft",
        "Best regards/Jonathan Smithson/Microsoft Corp.",
        "Yours sincerely,/Jonathan Smithson/Software engineer/Google Inc.",
        "Jane Doe | Product manager | Google/Mountain View, California, U.S.A.",
        "People to invite:/Alexandria Ocasio-Cortez/Martin Luther King Jr.",
        "MICROSOFT CORPORATION/GENERAL MOTORS CO.",
        "The company was bought last year by General~Motors Corp.",
        "It was then bought by~General Motors Corp.",
        "Alice Johnson/I spoke with Angela Merkel/Christopher Miller/Great, thanks for that!",
        "12.01.24, 10:32 - Alice: I met Angela Merkel/12.01.24, 10:33 - Bob: Barack Obama too.",
        "alice> I spoke with Angela Merkel/bob> Barack Obama was there too.",
        "-talk to Angela Merkel/-Barack Obama is next.",
        "✅ talk to Angela Merkel/✅ Barack Obama is next!",
        "/".join(f"中国工商银行股份有限公司{city}分行" for city in ("北京", "上海", "广州", "深圳", "杭州")),
        "Microsoft Corporation/One Microsoft Way/Redmond, WA 98052",
        "Anna: I had a long talk with Angela Merkel/Bob Lind: Barack Obama was there too.",
        "[10:02] did you talk to Angela Merkel/[10:03] no, only to Barack Obama.",
        "i saw angela merkel in town/barack obama was there too",
        "Yesterday I saw Angela Merkel/Barack Obama was there too",
        "The first sentence ends here./The second one is just as long.",
        "Interview with Angela Merkel/Barack Obama said on Tuesday that the talks had gone very well.",
        "We talked about it with Angela Merkel\tBerlin/Barack Obama was there as well\tChicago.",
        "- a meeting was held with Angela~  Merkel in the old town hall/- a call with Barack Obama.",
        "## A meeting with Angela Merkel/Barack Obama was there too.",
        "* * * * * * * * * */The end of it all.",
        "England: Mike Atherton, Nick~Knight, Alec Stewart, Graham~Thorpe.",
        "We met Angela~Merkel in Paris.",
        "German Chancellor Angela~Merkel visited Paris.",
        "The delegation was led by George W.~Bush, who arrived late.//John Smith/Microsoft",
        "Ein Mann mit einem roten Hut~fährt mit dem Fahrrad",
        "张三/李四/北京大学",
        "昨天下午，国务院总理在北京会见了王~小明，双方就合作问题充分交换了意见~。",
        "张三：我昨天在北京见到了王小明/李四：他今天已经去上海出差了。",
        "昨天下午，国务院总理在北京会见了王~小明，双方就合作问题交换了意见。",
    ],
)
@pytest.mark.parametrize("separator", ["\n", "\r\n", "\u2028"])
def test_unwrap_lines_replaces_only_soft_breaks(marked, separator):
    text = marked.replace("/", separator)
    assert unwrap_lines(text.replace("~", separator)) == text.replace("~", " " * len(separator))


@pytest.mark.parametrize("separator", SEPARATORS)
def test_unwrap_lines_restores_prose_at_any_width(separator):
    for width in range(30, 116):
        assert unwrap_lines(separator.join(textwrap.wrap(PROSE, width))) == (" " * len(separator)).join(
            textwrap.wrap(PROSE, width)
        )


@given(
    text=st.lists(st.sampled_from([*SEPARATORS, *" \t.猫\u2029\x1c\x1f", "we saw them all there", "Bo", "- "])).map(
        "".join
    )
)
def test_unwrap_lines_changes_only_white_space(text):
    assert all(new == old or (new == " " and old.isspace()) for old, new in zip(text, unwrap_lines(text), strict=True))
    assert "".join(gap + line for gap, line in split_lines(text)) == text


def test_split_lines_keeps_wrapped_sentence_together():
    text = "Ein Mann mit einem roten Hut\r\n  fährt durch die alte Stadt.\r\nZwei Kinder spielen am Strand."
    (_, first), (gap, second) = split_lines(text)
    assert join_wrapped_line(first) == "Ein Mann mit einem roten Hut fährt durch die alte Stadt."
    assert (gap, second) == ("\r\n", "Zwei Kinder spielen am Strand.")
    assert join_wrapped_line("我明天想去\n图书馆。") == "我明天想去图书馆。"


@pytest.mark.parametrize(
    ("translation", "expected"),
    [("aa bb cc dd ee", "aa\n  bb cc\r\ndd ee"), ("我明天想去馆", "我\n  明天\r\n想去馆"), ("a", "a\n  \r\n")],
)
def test_restore_wraps_keeps_every_line_break(translation, expected):
    assert restore_line_wraps(translation, "1234\n  1234\r\n123456") == expected
