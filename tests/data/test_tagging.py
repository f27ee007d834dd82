import contextlib
import json

import datasets
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from rnnhub import RnnhubError, TaggingDataModule
from rnnhub.data.columns import warn_once
from rnnhub.data.readers.tagging import SpannedText, TaggedTextSettings, read_tagged_texts
from rnnhub.data.sources import open_splits

CLEAN = [(["Oslo", "won"], ["B-LOC", "O"]), (["#", "#ski"], ["O", "I-X"])]
CONLLU = """# sent_id = 1
# a free comment
1-2\tdel\t_\t_\t_\t_\t_\t_\t_\t_
1\tde\tde\tADP\tSP\t_\t2\tcase\t_\t_
2\t#\tel\tDET\tDA\t_\t0\troot\t_\t_
2.1\tes\t_\tAUX\t_\t_\t_\t_\t_\t_
"""


def read_tagged_rows(source, **settings):
    return [row[1:3] for row in read_tagged_texts(open_splits(source)["train"], TaggedTextSettings(**settings))]


@pytest.fixture(scope="module")
def read_file(tmp_path_factory):
    directory = tmp_path_factory.mktemp("tagged")

    def read_file(name, content, **settings):
        (directory / name).write_bytes(content.encode())
        return read_tagged_rows(directory / name, **settings)

    return read_file


@pytest.mark.parametrize(
    ("name", "content", "settings"),
    [
        ("a.conll", "Oslo B-LOC\nwon O\n\n# O\n#ski I-X", {}),
        ("a.txt", "\ufeffOslo\tB-LOC \r\nwon\t\tO\t\r\n\t\r\n \r\n#\tO\r\n#ski\t I-X\r\n", {}),
        ("a", "-DOCSTART- -X- O\nOslo  N  B-LOC\nwon V O\n-DOCSTART- -X- O\n# S O\n#ski N I-X\n", {}),
        ("a.conll", "# text = Oslo won\nOslo B-LOC\nwon O\n\n# newdoc\n# O\n#ski I-X", {}),
        ("a.conll", "B-LOC Oslo\nO won\n\nO #\nI-X #ski", {"tag_column": 0, "token_column": -1}),
        ("a.conll", "B-LOC Oslo\nO won\n\nO #\nI-X #ski", {}),
        ("a.conll", "Oslo B-LOC N\nwon O V\n\n# O S\n#ski I-X N", {"tag_column": 1}),
        ("a.tsv", "May's news\t\n\t\nword\ttag\nOslo\tB-LOC\nwon\tO\n\nword\ttag\n#\tO\n#ski\tI-X\n", {}),
        ("a.tsv", '"word"\t"tag"\n"Oslo"\t"B-LOC"\n"won"\t"O"\n""\t""\n"#"\t"O"\n"#ski"\t"I-X"\n', {}),
        ("a.tsv", "1\tOslo\tB-LOC\n2\twon\tO\n\n1\t#\tO\n2\t#ski\tI-X\n", {}),
        ("a.tsv", "Tag\tWord\nB-LOC\tOslo\nO\twon\n\nO\t#\nI-X\t#ski\n", {}),
        ("a.tsv", "text\ttags\nOslo won\tB-LOC O\n# #ski\tO I-X\n", {}),
        ("a.csv", "tokens;labels\n['Oslo' 'won'];['B-LOC', 'O']\n# #ski;O I-X\n", {}),
        ("a.json", json.dumps([{"tokens": w, "pos_tags": [1, 2], "ner_tags": t} for w, t in CLEAN]), {}),
        ("a.json", json.dumps([{"w": w, "t": t} for w, t in CLEAN]), {"token_column": "w", "tag_column": "t"}),
    ],
)
def test_read_tagged_texts_matches_across_formats(read_file, name, content, settings):
    assert read_file(name, content, **settings) == CLEAN


@pytest.mark.parametrize("delimiter", [" ", "\t"])
@pytest.mark.parametrize(
    "title", ["News\n\n", "May report\t\n\t\n", "May report\n", "The news of May\n", "# Exported: May\n# By: a tool\n"]
)
def test_conll_title_is_skipped_and_reported(read_file, caplog, title, delimiter):
    warn_once.cache_clear()
    words = "Oslo B-LOC\nwon O\n\n# O\n#ski I-X\n".replace(" ", delimiter)
    assert read_file("a.conll", f"{title}word{delimiter}tag\n{words}") == CLEAN
    assert not caplog.text
    assert read_file("a.conll", title + words) == CLEAN
    assert "a.conll line 1, a title. If it is data, set data.header=false" in caplog.text


def test_conll_title_is_distinguished_from_first_word(read_file):
    assert read_file("a.conll", "May report\n\nwe\tPRON\nwon\tVERB\n") == [(["we", "won"], ["PRON", "VERB"])]
    assert read_file("a.conll", "Yes INTJ\n\nwe PRON\nwon VERB\n")[0] == (["Yes"], ["INTJ"])
    assert read_file("a.conll", "Oslo\tLOC\nwon\tO\nit\tB-X\n")[0][1] == ["LOC", "O", "B-X"]
    assert read_file("a.conll", "May report\n\nwe B-X\nwon O\n", header=False)[0] == (["May"], ["report"])
    assert read_file("a.conll", "Oslo LOC\nwon O\nit O\n")[0][1] == ["LOC", "O", "O"]
    for first, message in ("Oslo", "line 1 needs a word and a tag"), ("New York B-LOC", "line 1 has 3"):
        with pytest.raises(RnnhubError, match=message):
            read_file("a.conll", f"{first}\nwon O\nit O\n")


def test_unusual_tokens_keep_their_tags(read_file):
    assert read_file("a.conll", 'New York\tB\n\tO\n \tO\n"\tO\n') == [
        (["New York", "", " ", '"'], ["B", "O", "O", "O"])
    ]
    assert read_file("a.bmes", "高 S\n\u3000 O\n  O\n2\xa01/2 O\n") == [
        (["高", "\u3000", " ", "2\xa01/2"], list("SOOO"))
    ]
    assert read_file("a.jsonl", '{"text": "高勇", "tags": [1, 2]}') == [(["高", "勇"], ["1", "2"])]


def test_conll_unquotes_spreadsheet_quoted_tokens(read_file):
    quoted_content = '","\tO\n""""\tO\n'
    assert read_file("a.txt", quoted_content)[0][0] == [",", '"']
    assert read_file("a.txt", quoted_content, quoted=False)[0][0] == ['","', '""""']
    assert read_file("a.txt", quoted_content + '\n6"\tO\n')[0][0] == ['","', '""""']


@pytest.mark.parametrize("name", ["a.conllu", "a.txt"])
def test_conllu_reads_selected_tag_column(read_file, name):
    assert read_file(name, CONLLU) == [(["de", "#"], ["ADP", "DET"])]
    assert read_file(name, CONLLU, tag_column="XPOS") == [(["de", "#"], ["SP", "DA"])]


def test_read_tagged_texts_reads_parallel_files(tmp_path):
    (tmp_path / "train.words.txt").write_text("Oslo  won \n# #ski\n")
    (tmp_path / "train.tags.txt").write_text("B-LOC O\nO I-X\n")
    assert read_tagged_rows(tmp_path) == CLEAN
    (tmp_path / "train.tags.txt").write_text("B-LOC O\n")
    with pytest.raises(RnnhubError, match=r"line 2 is missing from train.tags.txt"):
        read_tagged_rows(tmp_path)


def test_dataset_tag_indices_map_to_names():
    data = datasets.Dataset.from_dict({"tokens": [words for words, _ in CLEAN], "ner_tags": [[1, 0], [0, 2]]})
    names = datasets.List(datasets.ClassLabel(names=["O", "B-LOC", "I-X"]))
    assert read_tagged_rows(data.cast_column("ner_tags", names)) == CLEAN


@pytest.mark.parametrize(
    ("key", "spans"),
    [
        ("label", [[6, 9, "X"], [2, 6, " LOC"]]),
        ("spans", [{"start": 2, "end": 6, "label": "LOC"}, {"start": 6, "end": 9, "labels": ["X"]}]),
        ("entities", [{"start_offset": 2, "end_offset": 6, "type": "LOC"}, {"Start": "6", "End": 9.0, "Tag": "X"}]),
        ("spans", {"start": [2, 6], "end": [6, 9], "label": ["LOC", "X"]}),
        ("slots", {"X": "ski", "LOC": "Oslo"}),
    ],
)
def test_span_formats_give_same_spans(read_file, key, spans):
    content = json.dumps([{"text": "none", key: []}, {"text": "🎿 Osloski", key: spans}])
    assert read_file("a.json", content) == [("none", []), ("🎿 Osloski", [(2, 6, "LOC"), (6, 9, "X")])]


@pytest.mark.parametrize(
    ("text", "slots", "spans"),
    [
        ("at 12 pm for 2", {"n": 2}, [(13, 14, "n")]),
        ("at 2:30 or 1.2 for 2.", {"n": "2"}, [(19, 20, "n")]),
        ("someone wants one", {"n": " one ", "unused": None, "blank": " "}, [(14, 17, "n")]),
        ("12月去2天", {"n": "2"}, [(4, 5, "n")]),
        ("去北京玩，北京", {"city": "北京"}, [(1, 3, "city")]),
        ("Rome, Oslo, Rome", {"city": ["Rome", "Oslo", "Rome"]}, [(0, 4, "city"), (6, 10, "city"), (12, 16, "city")]),
        ("Rome to Oslo", {"start": "Rome", "end": ["Oslo"]}, [(0, 4, "start"), (8, 12, "end")]),
        ("Rome", [{"slot": "city", "start": 0, "end": 4}], [(0, 4, "city")]),
    ],
)
def test_slot_value_matches_at_word_boundaries(read_file, text, slots, spans):
    assert read_file("a.jsonl", json.dumps({"text": text, "slots": slots})) == [(text, spans)]


@pytest.mark.parametrize("serialize", [json.dumps, repr])
@pytest.mark.parametrize("empty_slots", [{}, [], None])
@pytest.mark.parametrize(("name", "separator"), [("a.csv", ","), ("a.tsv", "\t")])
def test_slots_and_intents_are_read_from_delimited_files(tmp_path, name, separator, empty_slots, serialize):
    rows = [("hi", "Greet", None if empty_slots is None else serialize(empty_slots))] * 25 + [
        ("to Oslo", "Go", serialize({"to": "Oslo"}))
    ]
    pd.DataFrame(rows, columns=["text", "intent", "slots"]).to_csv(tmp_path / name, sep=separator, index=False)
    result = [row[1:] for row in read_tagged_texts(open_splits(tmp_path / name)["train"], TaggedTextSettings())]
    assert result == [("hi", [], "Greet")] * 25 + [("to Oslo", [(3, 7, "to")], "Go")]


def test_slots_are_optional_in_row_with_intent(read_file):
    rows = [{"text": "hi", "intent": "Greet"}, {"text": "Oslo", "slots": {"to": "Oslo"}}]
    assert read_file("a.json", json.dumps(rows)) == [("hi", []), ("Oslo", [(0, 4, "to")])]


@pytest.mark.parametrize(
    ("annotation", "expected"),
    [
        ('[[1,3,"to"]]', ("去北京", [(1, 3, "to")])),
        ('{"to":"北京"}', ("去北京", [(1, 3, "to")])),
        ("O B-to I-to", (["去", "北", "京"], ["O", "B-to", "I-to"])),
    ],
)
def test_chinese_tsv_sentences_are_not_read_as_tokens(read_file, annotation, expected):
    assert read_file("a.tsv", f"text\tlabels\n去北京\t{annotation}\n") == [expected]


@pytest.mark.parametrize(
    "spans", [{"city": "Oslo", "stop": "Oslo S"}, [[3, 7, "city"], [3, 9, "stop"], [3, 9, "stop"]]]
)
def test_overlapping_spans_setting_chooses_the_span(read_file, spans):
    content = json.dumps({"text": "to Oslo S", "slots": spans})
    with pytest.raises(RnnhubError, match=r"line 1 .* overlap.*data.overlapping_spans"):
        read_file("nested.jsonl", content)
    assert read_file("nested.jsonl", content, overlapping_spans="longest") == [("to Oslo S", [(3, 9, "stop")])]
    assert read_file("nested.jsonl", content, overlapping_spans="shortest") == [("to Oslo S", [(3, 7, "city")])]


@pytest.mark.parametrize(
    ("name", "content", "settings", "message"),
    [
        ("a.conll", "a O\n\nb\n", {}, "a.conll line 3 has 1 column"),
        ("a.conll", "a O\nNew York B\n", {}, "a.conll line 2 has 3 columns, but line 1 has 2"),
        ("a.conll", "a\nb\n", {}, "a.conll line 1 needs a word and a tag"),
        ("a.conll", "a O\n", {"tag_column": 2}, "data.tag_column to a number from 0 to 1"),
        ("a.conll", "O a b\n", {"tag_column": 0}, "both column 0"),
        ("a.conll", "Oslo B-LOC N\nwon O V\n", {}, "line 1 has tags such as 'B-LOC' .* data.tag_column to 1 or to -1"),
        ("a.csv", "word,tag\na,O\nb,O\nc,O\n", {}, "one word per row"),
        ("a.jsonl", '{"tokens": ["a", "b"], "tags": ["O"]}', {}, "line 1 has 2 words but 1 tag"),
        ("a.jsonl", '{"tokens": ["a"], "tags": [null]}', {}, "line 1 has no tag for word 1"),
        ("a.jsonl", '{"text": "abc", "spans": [[1, 4, "X"]]}', {}, "line 1 has a span from 1 to 4"),
        ("a.jsonl", '{"text": "abc", "spans": [[0, 2, "X"], [1, 3, "Y"]]}', {}, "overlap"),
        ("a.csv", "text,slots\nunlabelled,\n", {}, "line 2 has nothing under 'slots'"),
        ("a.csv", "text,slots\nto Oslo,{'to': Oslo}\n", {}, "line 2 has the slots .* is expected"),
        ("a.jsonl", '{"text": "abc", "spans": [[0, 2]]}', {}, "a start, an end and a label"),
    ],
)
def test_read_tagged_texts_reports_location_of_invalid_row(read_file, name, content, settings, message):
    with pytest.raises(RnnhubError, match=message):
        read_file(name, content, **settings)


@given(st.text('aO1-.#" \t\n\xa0'), st.sampled_from(["a.conll", "a.conllu", "a.tsv"]))
def test_read_tagged_texts_reads_or_rejects_any_text(read_file, content, name):
    assert read_file(name, "a\tO\n" if name != "a.conllu" else "1\ta\ta\tO" + "\t_" * 6) == [(["a"], ["O"])]
    with contextlib.suppress(RnnhubError):
        assert all(len(words) == len(tags) for words, tags in read_file(name, content))


VALUES = st.recursive(
    st.none() | st.integers(-1, 3) | st.text("ab[]{}' ", max_size=5),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(["start", "end", "label"]), inner),
    max_leaves=8,
)


@given(VALUES, VALUES)
def test_read_tagged_texts_reads_or_rejects_any_json(read_file, text, labels):
    assert read_file("a.jsonl", json.dumps({"text": "a", "labels": ["O"]})) == [(["a"], ["O"])]
    for row in (
        {"text": text, "labels": labels},
        {"text": "a", "tags": "O", "intent": labels},
        {"text": text, "slots": labels},
    ):
        with contextlib.suppress(RnnhubError):
            read_file("a.jsonl", json.dumps(row))


def read_intents(path, *rows, **settings):
    if rows:
        path.write_text("".join(json.dumps({"text": "a b", "tags": "O B-X"} | row) + "\n" for row in rows))
    return [row.intent for row in read_tagged_texts(open_splits(path)["train"], TaggedTextSettings(**settings))]


def test_intent_is_optional_per_row(tmp_path):
    rows = [{}, {"intent": " Play "}, {"Intent": 3}, {"intent": None}, {"意图": ["查询"]}, {"intent": []}]
    assert read_intents(tmp_path / "a.jsonl", *rows) == [None, "Play", "3", None, "查询", None]
    assert read_intents(tmp_path / "a.jsonl", intent_column=False) == [None] * 6


def test_label_is_intent_only_in_parallel_files_or_by_setting(tmp_path):
    table, row = tmp_path / "a.jsonl", {"label": "Play", "domain": "music"}
    assert read_intents(table, row) == [None]
    assert read_intents(table, row | {"intent": "x"}, intent_column="Domain") == ["music"]
    for name, content in {"seq.in": "a\nb\n", "seq.out": "O\nO\n", "label": "Play\r\n\r\n"}.items():
        (tmp_path / name).write_bytes(content.encode())
    assert read_intents(tmp_path / "seq.in") == ["Play", None]


@pytest.mark.parametrize(
    ("row", "column", "message"),
    [
        ({"intent": ["a", "b"]}, None, "line 1 has 2 intents"),
        ({"intent": {"name": "a"}}, None, "line 1 has .* where text is expected"),
        ({"intent_name": "a", "intent_label": 1}, None, "Choose one with data.intent_column"),
        ({"intent": "a"}, "domain", "no column 'domain'.*data.intent_column"),
        ({}, True, "no column 'intent'"),
    ],
)
def test_read_tagged_texts_rejects_ambiguous_intents(tmp_path, row, column, message):
    with pytest.raises(RnnhubError, match=message):
        read_intents(tmp_path / "a.jsonl", row, intent_column=column)


def test_conll_rejects_intent_column(read_file):
    with pytest.raises(RnnhubError, match="CoNLL format, which has no intents"):
        read_file("a.conll", "a O\n", intent_column=0)


@pytest.mark.parametrize(
    ("directory", "sentences", "words"),
    [
        ("conll2003", [14041, 3250, 3453], [203621, 51362, 46435]),
        ("wnut17", [3394, 1009, 1287], [62730, 15733, 23394]),
        ("broad_twitter", [6338, 1001, 2001], [99933, 15027, 35428]),
        ("atis", [4478, 500, 893], [50497, 5703, 9164]),
        ("snips", [13084, 700, 700], [117700, 6384, 6354]),
        ("resume_ner", [3821, 463, 477], [124099, 13890, 15100]),
        ("weibo_ner", [1350, 270, 270], [73778, 14509, 14842]),
        ("msra_ner", [45658, 5000, 4631], [1955536, 214343, 172601]),
    ],
)
def test_tagging_corpora_have_expected_sizes(corpora, directory, sentences, words):
    split_sources = open_splits(corpora / directory).values()
    lengths = [
        [len(row.words) for row in read_tagged_texts(split_source, TaggedTextSettings())]
        for split_source in split_sources
    ]
    assert [len(split) for split in lengths] == sentences
    assert [sum(split) for split in lengths] == words


def test_smp2019_slot_values_become_spans(corpora):
    data = TaggingDataModule("smp2019")
    splits = [list(data.read_records(split_source)) for split_source in data.sources.values()]
    assert [len(split) for split in splits] == [2052, 269, 258]
    assert splits[0][0] == SpannedText("train.json.gz item 1", "请帮我打开uc", [(5, 7, "name")], "LAUNCH")
    assert len({label for split in splits for row in split for *_, label in row.spans}) == 59


@pytest.mark.parametrize(
    "content",
    [
        "Token;Tag\r\nOslo;B-LOC\r\nwon;O\r\n;\r\n#;O\r\n#ski;I-X\r\n;\r\n",
        "Sentence #,Word,POS,Tag\nSentence: 1,Oslo,N,B-LOC\n,won,V,O\nSentence: 2,#,X,O\n,#ski,X,I-X\n",
        "labels,words,sentence_id\nB-LOC,Oslo,0\n\nO,won,0\nO,#,1\nI-X,#ski,1\n",
    ],
)
def test_read_tagged_texts_reads_one_word_per_row(read_file, content):
    assert read_file("a.csv", content) == CLEAN


def test_word_per_row_dataset_requires_sentence_ids():
    rows = [(number, *pair) for number, sentence in enumerate(CLEAN) for pair in zip(*sentence, strict=True)]
    frame = pd.DataFrame(rows, columns=["sent_id", "word", "tag"])
    assert read_tagged_rows(datasets.Dataset.from_pandas(frame)) == CLEAN
    with pytest.raises(RnnhubError, match="no sentence boundaries"):
        read_tagged_rows(datasets.Dataset.from_pandas(frame[["word", "tag"]]))
