import unicodedata

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from rnnhub.text.reversible import ReversibleTokenizer

TEXTS = ["the cat , the  dog", "the cat sat\n\n  on 上海 ,", ""] * 2 + ["once"]
TOKENIZER_TYPES = ["word", "character", "subword"]


def train_tokenizer(tokenizer_type, texts=TEXTS, lowercase=False):
    return ReversibleTokenizer.from_json(
        ReversibleTokenizer.train(tokenizer_type, iter(texts), 300, lowercase).to_json()
    )


def encode_and_decode(tokenizer, text):
    return "".join(tokenizer.decode_pieces(tokenizer.encode_batch([text])[0]))


@pytest.mark.parametrize("tokenizer_type", TOKENIZER_TYPES)
def test_decode_restores_text_and_newline_is_single_token(tokenizer_type):
    tokenizer, text = train_tokenizer(tokenizer_type), "the cat ,\n\n上海 dog\n"
    assert encode_and_decode(tokenizer, text) == text
    assert tokenizer.encode_batch([" \n\n \n"])[0].count(tokenizer.newline) == 3
    assert encode_and_decode(train_tokenizer(tokenizer_type, lowercase=True), "The CAT") == "the cat"
    assert tokenizer.to_json() == train_tokenizer(tokenizer_type).to_json()


@given(text=st.text())
@example(text="a \ufffd")
def test_subword_tokenizer_round_trips_any_text(text):
    assert encode_and_decode(train_tokenizer("subword"), text) == unicodedata.normalize("NFC", text)


@pytest.mark.parametrize("tokenizer_type", ["word", "subword"])
def test_literal_unk_encodes_as_unknown_token(tokenizer_type):
    tokenizer = train_tokenizer(tokenizer_type, [*TEXTS, *["the <unk> cat"] * 9])
    (the, cat), (marked,) = tokenizer.encode_batch(["the", " cat"]), tokenizer.encode_batch(["the <unk> cat"])
    assert marked == [*the, tokenizer.unknown_id, *cat]
    assert [token for token in tokenizer.tokens if "un" in token] == ["<unk>"]


def test_singleton_words_are_kept_only_if_corpus_contains_unk():
    assert encode_and_decode(train_tokenizer("word"), "the once") == "the <unk>"
    assert encode_and_decode(train_tokenizer("word", [*TEXTS, "<unk>"]), "the once") == "the once"


@pytest.mark.parametrize("tokenizer_type", TOKENIZER_TYPES)
def test_extend_vocabulary_keeps_existing_ids(tokenizer_type):
    tokenizer = train_tokenizer(tokenizer_type)
    extended = tokenizer.extend_vocabulary(["the жук", "жук"])
    assert extended.tokens[: tokenizer.size] == tokenizer.tokens
    assert encode_and_decode(extended, "the жук") == "the жук"
