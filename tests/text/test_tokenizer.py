import copy
import itertools
import json
import os
import subprocess
import sys
import unicodedata

import pytest
import tokenizers
from hypothesis import given
from hypothesis import strategies as st

from rnnhub import RnnhubError
from rnnhub.hub.download import download_file
from rnnhub.text.tokenizer import UNKNOWN_TOKEN, Tokenizer, build_vocabulary, get_unique_words

TOKENIZER_TYPES = ["word", "subword", "character"]
TEXTS = ["The cat sat on the mat.", "The cats sat, and the dog's bone lay in Zürich.", "我在上海 [x] <s>"] * 2 + [
    "once"
]
TRAINED = {tokenizer_type: Tokenizer.train(tokenizer_type, TEXTS, 200, False) for tokenizer_type in TOKENIZER_TYPES}
EDGE_CASE_TEXT = "Zoé’s 👩‍👩‍👧 met\u200b me\r\nin 上海, at 3.5km… <s> [CLS] <mask> ﬁne"


def get_tokens(tokenizer, text):
    return [tokenizer.tokens[index] for index in tokenizer.encode_batch([text])[0]]


def get_words(tokenizer, text):
    return [text[start:end] for start, end in tokenizer.encode_with_offsets([text])[0].get_word_offsets()]


def test_tokenizer_splits_by_word_subword_or_character():
    assert get_tokens(TRAINED["word"], "cat once mats") == ["cat", UNKNOWN_TOKEN, UNKNOWN_TOKEN]
    assert get_tokens(TRAINED["subword"], "cat mats") == ["cat", "mat", "##s"]
    assert get_tokens(TRAINED["character"], "cat Ж") == ["c", "##a", "##t", UNKNOWN_TOKEN]


@pytest.mark.parametrize("tokenizer_type", TOKENIZER_TYPES)
def test_word_boundaries_are_equal_across_tokenizer_types(tokenizer_type):
    assert get_words(TRAINED[tokenizer_type], "U.S. dog's 我在2024年") == [
        "U",
        ".",
        "S",
        ".",
        "dog",
        "'",
        "s",
        "我",
        "在",
        "2024",
        "年",
    ]
    raw, spaced, curly = TRAINED[tokenizer_type].encode_batch(
        ["The dog's mat.", "The  dog 's\nmat .", "The dog’s mat."]
    )
    assert raw == spaced == curly


@pytest.mark.parametrize("text", ["José in Zürich", "서울 에서 Bogotá", "Việt ガ"])
def test_decomposed_letters_encode_as_composed_within_word(text):
    tokenizer, decomposed = Tokenizer.train("character", [text], 200, False), unicodedata.normalize("NFD", text)
    assert tokenizer.encode_batch([decomposed]) == tokenizer.encode_batch([text])
    assert get_words(tokenizer, decomposed) == decomposed.split()


@pytest.mark.parametrize("tokenizer_type", TOKENIZER_TYPES)
@given(text=st.text(st.characters(exclude_categories=())))
def test_word_offsets_are_ordered_and_cover_all_letters(tokenizer_type, text):
    (actual,) = TRAINED[tokenizer_type].encode_with_offsets([text])
    edges = list(itertools.chain.from_iterable(actual.get_word_offsets()))
    assert edges == sorted(edges)
    assert actual.ids == TRAINED[tokenizer_type].encode_batch([text])[0]
    assert [*filter(str.isalnum, "".join(get_words(TRAINED[tokenizer_type], text)))] == [*filter(str.isalnum, text)]


def test_training_applies_lowercase_and_size_limit():
    tokenizer = Tokenizer.train("word", TEXTS, 3, True)
    assert tokenizer.tokens == [UNKNOWN_TOKEN, "the", "sat"]
    assert get_tokens(tokenizer, "THE") == ["the"]
    assert get_unique_words(["The cat, the\tCAT"], True) == {"the", "cat", ","}


def test_pretrained_words_fill_remaining_vocabulary():
    tokenizer = Tokenizer.train("word", ["a a rare other"], 10, False, pretrained_words=["rare", "e-mail", "extra"])
    assert tokenizer.tokens == [UNKNOWN_TOKEN, "a", "rare", "extra"]


@pytest.mark.parametrize("tokenizer_type", TOKENIZER_TYPES)
def test_literal_special_tokens_encode_as_text(tokenizer_type):
    tokenizer = Tokenizer.train(tokenizer_type, ["[UNK] ##s"] * 2, 200, False)
    assert get_words(tokenizer, "[UNK] ##s") == ["[", "UNK", "]", "#", "#", "s"]
    assert UNKNOWN_TOKEN not in get_tokens(tokenizer, "[UNK] ##s")


def test_training_is_deterministic_across_processes():
    texts = [*TEXTS, *(" ".join(map("".join, itertools.permutations("abcde", 4))),) * 2]  # many tied counts
    code = (
        "import json, sys; from rnnhub.text.tokenizer import Tokenizer; kinds, texts = json.load(sys.stdin);"
        "print(json.dumps([Tokenizer.train(kind, texts, 120, False).to_json() for kind in kinds]))"
    )
    environment = os.environ | {"PYTHONHASHSEED": "7"}
    output = subprocess.check_output(
        [sys.executable, "-c", code], input=json.dumps([TOKENIZER_TYPES, texts]).encode(), env=environment
    )
    assert json.loads(output) == [
        Tokenizer.train(tokenizer_type, texts, 120, False).to_json() for tokenizer_type in TOKENIZER_TYPES
    ]


@pytest.mark.parametrize("tokenizer_type", TOKENIZER_TYPES)
def test_tokenizer_copies_encode_identically(tokenizer_type):
    for clone in (Tokenizer.from_json(TRAINED[tokenizer_type].to_json()), copy.deepcopy(TRAINED[tokenizer_type])):
        assert clone.encode_batch([EDGE_CASE_TEXT, *TEXTS]) == TRAINED[tokenizer_type].encode_batch(
            [EDGE_CASE_TEXT, *TEXTS]
        )


@pytest.mark.parametrize("tokenizer_type", TOKENIZER_TYPES)
def test_extend_vocabulary_only_appends(tokenizer_type):
    before = TRAINED[tokenizer_type]
    after = before.extend_vocabulary(["Жук 北 cat"] * 2)
    assert after.tokens[: before.size] == before.tokens
    assert after.encode_batch(TEXTS) == before.encode_batch(TEXTS)
    assert UNKNOWN_TOKEN in get_tokens(before, "Жук 北")
    assert UNKNOWN_TOKEN not in get_tokens(after, "Жук 北")


def test_from_pretrained_json_drops_special_tokens_and_truncation():
    reference = tokenizers.BertWordPieceTokenizer(
        {t: i for i, t in enumerate(["[UNK]", "[CLS]", "[SEP]", "cafe", "##s"])}
    )
    reference.enable_truncation(4)
    converted = Tokenizer.from_pretrained_json(reference.to_str())
    assert converted.encode_batch(["Cafés " * 10, "[CLS]"]) == [[3, 4] * 10, [0, 0, 0]]


def test_from_pretrained_json_excludes_normalizer_prefix_from_words():
    reference = tokenizers.Tokenizer(tokenizers.models.BPE(build_vocabulary("▁ab"), []))
    reference.normalizer = tokenizers.normalizers.Prepend("▁")  # as in Llama's tokenizer
    assert get_words(Tokenizer.from_pretrained_json(reference.to_str()), "ab ba") == ["ab", "ba"]


@pytest.mark.parametrize(
    "repo", ["google-bert/bert-base-cased", "FacebookAI/roberta-base", "FacebookAI/xlm-roberta-base"]
)
def test_from_pretrained_json_matches_hub_tokenizers(hugging_face, repo):
    text = download_file(repo, "tokenizer.json").read_text("utf-8")
    reference, converted = tokenizers.Tokenizer.from_str(text), Tokenizer.from_pretrained_json(text)
    sentence = "Angela Merkel visited unpronounceable Zürich"
    spaced = " " * ("/roberta" in repo) + sentence
    assert converted.encode_batch([sentence])[0] == reference.encode(spaced, add_special_tokens=False).ids
    assert get_words(converted, sentence) == sentence.split()
    assert len(converted.encode_batch(["a " * 2000])[0]) == 2000

    special = {
        index for index, token in reference.get_added_tokens_decoder().items() if "unk" not in token.content.lower()
    }
    assert special.isdisjoint(converted.encode_batch([EDGE_CASE_TEXT])[0])
    edges = list(itertools.chain.from_iterable(converted.encode_with_offsets([EDGE_CASE_TEXT])[0].get_word_offsets()))
    assert edges == sorted(edges)
    assert {"Zoé", "met", "上", "海", "mask", "ﬁne"} <= set(get_words(converted, EDGE_CASE_TEXT))


def test_from_json_reports_corrupt_file_in_one_line():
    with pytest.raises(RnnhubError, match=r"^tokenizer.json cannot be read: .*\.$"):
        Tokenizer.from_json("{")


def make_wordpiece_tokenizer(tokens):
    return Tokenizer.from_pretrained_json(
        tokenizers.Tokenizer(tokenizers.models.WordPiece(build_vocabulary(tokens))).to_str()
    )


def test_prune_vocabulary_prefers_alphabet_then_used_tokens_then_low_ids():
    tokens = ["[unused0]", "[UNK]", "the", "of", "rare", "cat", "##s", "c", "##a", "##t", "猫"]
    unpruned, texts = make_wordpiece_tokenizer(tokens), ["cats 猫 猫", "rare cat"]
    pruned = unpruned.prune_vocabulary(texts, 9)
    original_ids = [tokens.index(token) for token in pruned.tokens]
    assert pruned.tokens == [token for token in tokens if token not in ("[unused0]", "of")]
    assert [[original_ids[index] for index in ids] for ids in pruned.encode_batch(texts)] == unpruned.encode_batch(
        texts
    )
    assert unpruned.prune_vocabulary(texts, 7).tokens == ["[UNK]", "cat", "##s", "c", "##a", "##t", "猫"]
    with pytest.raises(RnnhubError, match="WordPiece"):
        Tokenizer.train("subword", texts, 50, False).prune_vocabulary(texts, 9)


def test_case_marks_distinguish_cases_and_keep_offsets():
    text = "JAPAN, Japan japan iPhone A B2B E\u0301COLE École 我爱NBA和Paris了"
    plain = Tokenizer.train("subword", [text] * 2, 200, lowercase=True)
    marked = Tokenizer.from_json(plain.with_case_marks().to_json())
    (words,), (unmarked,) = marked.encode_with_offsets([text]), plain.encode_with_offsets([text])
    assert words.get_word_offsets() == unmarked.get_word_offsets()
    assert [index for index in words.ids if index < plain.size] == unmarked.ids
    marks = {plain.size: "all", plain.size + 1: "some"}
    actual = [marks.get(words.ids[end - 1], "-") for end in words.bounds[1:]]
    assert " ".join(actual) == "all - some - some some all all some - - all - some -"
    with pytest.raises(RnnhubError, match="needs subwords in lower case"):
        Tokenizer.train("subword", [text], 200, lowercase=False).with_case_marks()


MARKED = Tokenizer.train("subword", [*TEXTS, "a1 e é"], 200, True).with_case_marks()


@pytest.mark.parametrize(
    ("word", "mark"), {"cat": None, "1": None, "Cat": -1, "caT": -1, "A": -1, "Zürich": -1, "CAT": -2, "A1": -2}.items()
)
def test_case_mark_follows_lowercase_word_tokens(word, mark):
    (plain,), (the,) = MARKED.encode_batch([word.lower()]), MARKED.encode_batch(["the"])
    marks = [MARKED.size + mark] if mark else []
    assert max(plain) < MARKED.size - 2
    assert Tokenizer.from_json(MARKED.to_json()).encode_batch([f"the {word} the"]) == [the + plain + marks + the]


@given(text=st.lists(st.sampled_from([*EDGE_CASE_TEXT.split(), " ", "THE", "U.S.", "ÉE", "İ", "E\u0301"])).map("".join))
def test_case_marks_keep_offsets_of_any_text(text):
    assert (
        MARKED.encode_with_offsets([text])[0].get_word_offsets()
        == TRAINED["subword"].encode_with_offsets([text])[0].get_word_offsets()
    )


@pytest.mark.parametrize(("tokenizer_type", "lowercase"), [("word", True), ("subword", False)])
def test_case_marks_require_lowercase_subwords(tokenizer_type, lowercase):
    with pytest.raises(RnnhubError, match="model.case_marks needs subwords in lower case"):
        Tokenizer.train(tokenizer_type, TEXTS, 200, lowercase).with_case_marks()
