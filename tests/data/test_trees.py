import contextlib
import gzip

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rnnhub import RnnhubError
from rnnhub.data.formats.bracketed_trees import (
    MAX_DEPTH,
    MAX_WORDS,
    compute_parent_indices,
    detokenize_words,
    escape_word,
    parse_tree,
    try_parse_tree,
)
from rnnhub.data.readers.trees import TreebankSettings, open_sentiment_splits, read_trees
from rnnhub.data.sources import open_splits
from rnnhub.data.split_source import FileSource
from tests.helpers import write_csv, write_jsonl, write_lines

TREES = ["(3 (2 Big) (3 fun))", "(1 (2 (2 ca) (1 n't)) (2 work))"]


def read_tree_file(path, **settings):
    return list(read_trees(open_splits(path)["train"], TreebankSettings(**settings)))


def test_parse_tree_returns_nodes_in_postorder():
    tree = parse_tree("( (3 (2 2\xa01/2) (4 stars)))", "a.txt line 1")
    assert tree.words == ["2\xa01/2", "stars"]
    assert tree.nodes == [("2", 0, 1, ()), ("4", 1, 2, ()), ("3", 0, 2, (0, 1))]


def test_parse_tree_accepts_any_arity_and_missing_labels():
    tree = parse_tree("(S ((a) (_ b) (NN c)) (VP (VB _)))", "")
    assert tree.words == ["a", "b", "c", "_"]
    assert [node.label for node in tree.nodes] == ["", "", "NN", "", "VB", "VP", "S"]
    assert compute_parent_indices(tree.nodes) == [3, 3, 3, 6, 5, 6, -1]


def test_parse_tree_enforces_size_limits():
    assert len(parse_tree("(1 " * MAX_DEPTH + "a" + ")" * MAX_DEPTH, "").nodes) == MAX_DEPTH
    assert len(parse_tree(f"(1 {'(a)' * MAX_WORDS})", "").words) == MAX_WORDS
    for text, limit in {
        "(1 " * 20_000 + "a" + ")" * 20_000: "1,000 brackets",
        f"(1 {'(1 a)' * (MAX_WORDS + 1)})": "5,000 words",
        f"(1 {'(a)' * (MAX_WORDS + 1)})": "5,000 words",
        f"(1 (1 a) (1 {'a' * 250_000}))": "250,000 characters",
    }.items():
        for reader in (parse_tree, try_parse_tree):
            with pytest.raises(RnnhubError, match=f"It is past the limit of {limit}"):
                reader(text, "It")


@pytest.mark.parametrize("text", ["", "a", "()", "(1 a b)", "(1 a", "(1 a))", "(1 a)(1 b)", "(1 (2 a) b)", "(1 (2 ))"])
def test_parse_tree_reports_location_of_malformed_tree(text):
    with pytest.raises(RnnhubError, match=r"a.txt line 3 is not a bracketed tree"):
        parse_tree(text, "a.txt line 3")


@given(st.text("()1a "))
def test_parse_tree_parses_or_rejects_any_text(text):
    assert len(parse_tree("(1 (1 a) (1 a))", "").words) == 2
    with contextlib.suppress(RnnhubError):
        tree = parse_tree(text, "")
        assert tree.nodes[-1][1:3] == (0, len(tree.words))


@pytest.mark.parametrize(
    "text",
    [
        "(not good)",
        "(3 stars)",
        "(not (very good))",
        "(a) dull (b) long",
        "(Too bad) (So sad)",
        "((hugs)) (really) fine",
        "(Spoilers (mild ones) ahead) A great film.",
        "((((",
    ],
)
def test_try_parse_tree_returns_none_for_bracketed_prose(text):
    assert try_parse_tree(text, "") is None


def test_try_parse_tree_rejects_malformed_tree():
    assert try_parse_tree(f"\n {TREES[0]}", "").words == ["Big", "fun"]
    for text in (TREES[0][:-1], f"{TREES[0]})", TREES[1].replace("work", "work well"), " ".join(TREES)):
        with pytest.raises(RnnhubError, match="It is not a bracketed tree"):
            try_parse_tree(text, "It")


def test_detokenize_words_restores_penn_treebank_text():
    tokens = r"It 's `` fun '' -LRB- and\/or $ 9 -RRB- -LCB- \ -RCB- , but does n't last ."
    detokenized = detokenize_words(tokens.split())
    assert detokenized.text == "It's \"fun\" (and/or $9) {\\}, but doesn't last."
    assert " ".join(detokenized.words) == "It 's \" fun \" ( and/or $ 9 ) { \\ } , but does n't last ."


@pytest.mark.parametrize(
    ("tokens", "text"),
    [("fun :-RRB- -lrb- ish -rrb-", "fun :) (ish)"), ("这个 酒店 的 Wi-Fi 不好 。", "这个酒店的Wi-Fi不好。")],
)
def test_detokenize_words_restores_emoticons_and_chinese(tokens, text):
    detokenized = detokenize_words(tokens.split())
    assert (detokenized.text, len(detokenized.words)) == (text, len(tokens.split()))


@given(st.lists(st.text("(): a", min_size=1), min_size=1))
def test_escape_word_round_trips(words):
    tree = parse_tree(f"(1 {' '.join(f'(1 {escape_word(word)})' for word in words)})", "")
    assert detokenize_words(tree.words).words == words


def test_label_column_labels_roots_and_is_reported_if_unused(tmp_path, caplog):
    rows = [("Big fun", "(NP (JJ Big) (NN fun))", "so good")]
    table = write_csv(tmp_path / "parsed.csv", rows, ("text", "parse", "sentiment"))
    assert [node.label for node in read_tree_file(table, label_column="sentiment")[0].nodes] == ["", "", "so good"]
    assert not caplog.text
    assert [node.label for node in read_tree_file(table)[0].nodes] == ["JJ", "NN", "NP"]
    assert "For 'sentiment' instead, set data.label_column" in caplog.text


def test_read_trees_matches_across_formats(tmp_path):
    multiline_path = tmp_path / "spread.mrg"
    multiline_path.write_bytes(b"\xef\xbb\xbf( (3\r\n\t(2 Big)\r\n\r\n  (3 fun)) \r\n)\r\n\r\n  " + TREES[1].encode())
    (zipped := tmp_path / "trees.txt.gz").write_bytes(gzip.compress("\n".join(TREES).encode()))
    table = write_csv(tmp_path / "trees.csv", [("ignored", tree) for tree in TREES], ("text", "Tree"))
    expected = [sentence[1:] for sentence in read_tree_file(zipped)]
    assert [detokenized.text for detokenized, _ in expected] == ["Big fun", "can't work"]
    assert [sentence.location for sentence in read_tree_file(multiline_path)] == [
        "spread.mrg line 1",
        "spread.mrg line 7",
    ]
    objects = read_tree_file(
        write_jsonl(tmp_path / "trees.jsonl", [{"mine": tree} for tree in TREES]), tree_column="mine"
    )
    for sentences in (read_tree_file(multiline_path), read_tree_file(table), objects):
        assert [sentence[1:] for sentence in sentences] == expected


@pytest.mark.parametrize("invalid_line", [TREES[0][:-1], f"{TREES[0]})", "Big fun"])
def test_read_trees_reports_invalid_line(tmp_path, invalid_line):
    with pytest.raises(RnnhubError, match="a.txt line 2 is not a bracketed tree"):
        read_tree_file(write_lines(tmp_path / "a.txt", [TREES[0], invalid_line, *TREES]))


def test_training_split_omits_labels_of_held_out_sentences(tmp_path):
    lines = {"train": [*TREES, "(3 (2 Such) (3 (2 big) (3 FUN)))"], "test": ["(3 (2 big) (3 (3 fun) (2 !)))"]}
    files = {split: FileSource(split, (write_lines(tmp_path / split, trees),)) for split, trees in lines.items()}
    split_sources = open_sentiment_splits(files, {"1": "bad", "2": None, "3": "good"})
    labels = [[node.label for node in s.nodes] for s in read_trees(split_sources["train"], TreebankSettings())]
    assert labels == [["", "bad", "", "", "bad"], ["", "", "good", "", "good"]]
    with pytest.raises(RnnhubError, match="test line 1 has the label '2', where 3 are expected"):
        list(read_trees(open_sentiment_splits(files, {"3": "good"})["test"], TreebankSettings()))
