import collections
import gc
import itertools
import math
import re
import tracemalloc

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from rnnhub.decoding.ctc import Alphabet, CtcConfig, CtcDecoder, Word, align_transcript, alignment, contexts
from rnnhub.tasks.language_modeling.model import LanguageModelingConfig, LanguageModelingModel
from rnnhub.tasks.language_modeling.ngram import NgramConfig, NgramModel
from rnnhub.text.reversible import ReversibleTokenizer
from rnnhub.utils.errors import RnnhubError

SMALL, UNSPACED = Alphabet("_ ab"), Alphabet("天地人_", blank=3)
ENGLISH = Alphabet("_ 'abcdefghijklmnopqrstuvwxyz")
EXACT = {"num_beams": 1024, "beam_margin": 1000}
TOKENIZER_TYPES = ["character", "subword", "word"]
SENTENCES = ["the cat sat on the mat", "the dog sat on the log", "a cat saw the dog"]


def make_decoder(alphabet=ENGLISH, model=None, **settings):
    return CtcDecoder(alphabet, CtcConfig.parse(settings), model)


def make_random_frames(frames, alphabet, seed, scale=2.0):
    logits = np.random.default_rng(seed).normal(0, scale, (frames, len(alphabet)))
    return torch.tensor(logits).float().log_softmax(1).numpy()


def make_path_frames(path, alphabet=ENGLISH):
    """Return one frame per character, where "_" is the blank. "[xy]" is one frame that favors x over y by 0.5 nats."""
    frames = re.findall(r"\[..\]|.", path)
    logits = torch.full((len(frames), len(alphabet)), -12.0)
    for row, frame in zip(logits, frames, strict=True):
        for rank, symbol in enumerate(frame.strip("[]")):
            row[alphabet.symbol_to_id.get(symbol, alphabet.blank)] = -rank / 2
    return logits.log_softmax(1).numpy()


def make_noisy_frames(text, seed=0):
    frames = make_path_frames("".join(f"{character}_" for character in text))
    return torch.tensor(frames * 0.8 + make_random_frames(len(frames), ENGLISH, seed, 1.5)).log_softmax(1).numpy()


def enumerate_paths(frames, alphabet):
    for path in itertools.product(range(len(alphabet)), repeat=len(frames)):
        transcript = "".join(alphabet.symbols[symbol] for symbol, _ in itertools.groupby(path))
        yield path, transcript, sum(float(frame[symbol]) for frame, symbol in zip(frames, path, strict=True))


def assert_is_best(result, frames, alphabet, compute_bonus=lambda text: 0):
    totals = collections.Counter()
    for _, transcript, score in enumerate_paths(frames, alphabet):
        totals[" ".join(transcript.split())] += math.exp(score)
    scores = {text: math.log(total) + compute_bonus(text) for text, total in totals.items()}
    assert result.text == max(scores, key=scores.get)
    assert result.score == pytest.approx(scores[result.text], abs=1e-4)


def make_language_model(tokenizer_type, lines, cell=None):
    tokenizer = ReversibleTokenizer.train(tokenizer_type, lines * 3, 300, lowercase=False)
    if cell:
        config = LanguageModelingConfig.parse(
            {"cell": cell, "hidden_size": 8, "num_layers": 2, "tokenizer": tokenizer_type}
        )
        return LanguageModelingModel(config, tokenizer).eval()
    tokens = np.array([token for ids in tokenizer.encode_batch(lines * 3) for token in [*ids, tokenizer.newline]])
    return NgramModel.from_tokens(NgramConfig(ngram=3, tokenizer=tokenizer_type), tokenizer, tokens)


@torch.no_grad()
def compute_line_log_prob(model, tokens):
    ids = torch.tensor([[model.tokenizer.newline, *tokens, model.tokenizer.newline]])
    return -model.compute_token_nll(ids[:, :-1], torch.tensor([ids.shape[1] - 1]), ids[:, 1:])[0].sum().item()


@pytest.mark.parametrize("beams", [1, 8])
def test_decoder_merges_repeats_and_returns_word_frames(beams):
    result = make_decoder(num_beams=beams)(make_path_frames(" _hh_i_ _  al_lll__ "))
    assert (result.text, result.words) == ("hi all", [Word("hi", 2, 6), Word("all", 11, 17)])
    result = make_decoder(UNSPACED, num_beams=beams)(make_path_frames("_天天_天地", UNSPACED))
    assert (result.text, result.words) == ("天天地", [Word("天", 1, 3), Word("天", 4, 5), Word("地", 5, 6)])


@pytest.mark.parametrize("path", ["", "____", "_ _ "])
def test_decoder_returns_empty_transcript_for_silence(path):
    for each in (
        make_decoder(),
        make_decoder(hot_words=["cat"]),
        make_decoder(model=make_language_model("word", SENTENCES)),
    ):
        assert each(make_path_frames(path))[:2] == ("", [])


@pytest.mark.parametrize("alphabet", [SMALL, UNSPACED])
@pytest.mark.parametrize("seed", range(10))
def test_beam_search_equals_exhaustive_search(alphabet, seed):
    frames = make_random_frames(1 + seed % 6, alphabet, seed)
    assert_is_best(make_decoder(alphabet, **EXACT)(frames), frames, alphabet)


def test_decoder_score_equals_torch_ctc_loss():
    frames = make_random_frames(6, UNSPACED, 0)
    result = make_decoder(UNSPACED, **EXACT)(frames)
    targets = torch.tensor(UNSPACED.encode(result.text, ""))
    loss = F.ctc_loss(torch.tensor(frames), targets, (6,), (len(targets),), blank=3, reduction="sum")
    assert result.score == pytest.approx(-loss.item(), abs=1e-5)


@pytest.mark.parametrize("alphabet", [SMALL, UNSPACED])
@pytest.mark.parametrize(
    ("tokenizer_type", "cell"),
    [*((tokenizer_type, None) for tokenizer_type in TOKENIZER_TYPES), ("character", "gru"), ("subword", "lstm")],
)
def test_fusion_equals_exhaustive_search(alphabet, tokenizer_type, cell):
    model = make_language_model(tokenizer_type, ["ab a ab", "b ab ba", "天 地", "地天"], cell)
    tokenizer = model.tokenizer

    def compute_bonus(text):
        words = text.split() if alphabet.separator else list(text)
        tokens = itertools.chain(*tokenizer.encode_batch([text] if alphabet.separator else words))
        unknown_words = [word for word in words if tokenizer_type == "word" and word not in tokenizer.tokens]
        spelling = sum(len(word) + 1 for word in unknown_words) * math.log(3)
        return 0.4 * (compute_line_log_prob(model, tokens) - spelling) + 1.5 * len(words)

    for seed in range(3):
        frames = make_random_frames(4, alphabet, seed, 3)
        result = make_decoder(alphabet, model, lm_weight=0.4, word_bonus=1.5, **EXACT)(frames)
        assert_is_best(result, frames, alphabet, compute_bonus)


@pytest.mark.parametrize(
    ("alphabet", "phrases"), [(SMALL, ["a", "a b", "ab", "bab", "b a b"]), (UNSPACED, ["天地人", "地", "地人", "人人"])]
)
@pytest.mark.parametrize("seed", range(6))
def test_hot_words_equal_exhaustive_search(alphabet, phrases, seed):
    def compute_bonus(text):
        separator = alphabet.separator
        match_counts = {
            each: len(re.findall(f"(?={separator}{each}{separator})", separator + text + separator)) for each in phrases
        }
        return 0.7 * sum(count * len(each.replace(" ", "")) for each, count in match_counts.items())

    frames = make_random_frames(6, alphabet, seed)
    assert_is_best(
        make_decoder(alphabet, hot_words=phrases, hot_word_boost=0.7, **EXACT)(frames), frames, alphabet, compute_bonus
    )


def test_hot_word_boosts_only_complete_match():
    decoder = make_decoder(hot_words=["Kat", "new  yorc"])
    assert decoder(make_path_frames("[ck]at in new yor[kc]")).text == "kat in new yorc"
    assert decoder(make_path_frames("[ck]ats s[ck]at [ck]ar yor[kc]")).text == "cats scat car york"


def test_hot_word_partial_match_does_not_evict_best_hypothesis():
    decoder = make_decoder(hot_words=["kubernetes"], hot_word_boost=5, num_beams=2)
    assert decoder(make_path_frames("[ae] [ck]ub[ae]n cigar")).text == "a cuban cigar"


@pytest.mark.parametrize("tokenizer_type", TOKENIZER_TYPES)
@pytest.mark.parametrize("case", [str.lower, str.title, str.upper])
def test_fusion_corrects_spelling_in_any_letter_case(tokenizer_type, case):
    model, frames = (
        make_language_model(tokenizer_type, [*map(case, SENTENCES)]),
        make_path_frames("the [kc]at s[ea]t on[_ ]the ma[dt]"),
    )
    assert make_decoder(num_beams=16)(frames).text == "the kat set onthe mad"
    assert make_decoder(model=model)(frames).text == SENTENCES[0]


@pytest.mark.parametrize("tokenizer_type", TOKENIZER_TYPES)
def test_fusion_keeps_confident_unknown_word(tokenizer_type):
    text = "the quizzical cat saw extraordinary zebras on the mat"
    frames = make_path_frames("".join(f"{character}_" for character in text))
    assert make_decoder(model=make_language_model(tokenizer_type, SENTENCES))(frames).text == text


@pytest.mark.parametrize("tokenizer_type", ["subword", "word"])
def test_fusion_emits_improbable_character_in_unspaced_text(tokenizer_type):
    text, model = "天人地人天地", make_language_model(tokenizer_type, ["天 地"] * 50)
    assert (
        make_decoder(UNSPACED, model, lm_weight=4)(make_path_frames("_".join(c * 20 for c in text), UNSPACED)).text
        == text
    )


@pytest.mark.parametrize("search", ["greedy", "beam", *TOKENIZER_TYPES])
def test_stream_equals_offline_decoding(search):
    model = make_language_model(search, SENTENCES) if search in TOKENIZER_TYPES else None
    decoder = make_decoder() if search == "greedy" else make_decoder(model=model, num_beams=6, hot_words=["the log"])
    frames, stream = make_noisy_frames(" ".join(SENTENCES)).repeat(2, 0), decoder.stream()
    partials = []
    for chunk in np.split(frames, np.sort(np.random.default_rng(0).integers(len(frames), size=80))):
        stream.feed(torch.tensor(chunk))
        partials.append(stream.partial().text)
    assert stream.finish() == decoder(frames)
    assert partials[-1].startswith("the cat sat")
    assert len(set(partials)) > 20


def test_beam_search_stays_diverse_in_long_recording():
    """Early near-ties must not fill the beam: the last word needs the sum of two paths, which greedy search misses."""
    ties, last = make_path_frames("[ab] " * 8), np.full((2, len(ENGLISH)), -np.inf)
    ties[::2, ENGLISH.symbol_to_id["b"]] = ties[::2, ENGLISH.symbol_to_id["a"]] - 1e-3
    last[:, [ENGLISH.blank, ENGLISH.symbol_to_id["i"]]] = np.log([0.6, 0.4])
    frames = np.concatenate([ties, make_path_frames("so it goes " * 5), last])
    assert make_decoder()(frames).text.endswith("goes")
    assert make_decoder(num_beams=4)(frames).text.endswith("goes i")


def test_stream_memory_is_proportional_to_word_count():
    chunk, stream = make_noisy_frames(" ".join(SENTENCES) + " "), make_decoder(num_beams=8).stream()
    stream.feed(chunk)
    tracemalloc.start()
    for _ in range(repeats := 90_000 // len(chunk)):
        stream.feed(chunk)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    words = stream.finish().words
    assert len(words) == 17 * (repeats + 1)
    assert words[-1] == Word("dog", (repeats + 1) * len(chunk) - 8, (repeats + 1) * len(chunk) - 3)
    assert peak < 250 * len(words)


@pytest.mark.parametrize("tokenizer_type", TOKENIZER_TYPES)
def test_context_cache_frees_old_contexts(tokenizer_type, monkeypatch):
    monkeypatch.setattr(contexts, "MAX_CACHED_CONTEXTS", 4)
    stream = make_decoder(model=make_language_model(tokenizer_type, SENTENCES), num_beams=2).stream()
    gc.collect()
    stream.feed(make_path_frames("a cat " * 40))
    assert 4 <= sum(type(each) is contexts.Context for each in gc.get_objects()) < 20


@pytest.mark.parametrize("interval", [1, 2, 1024])
@pytest.mark.parametrize("text", ["", "a", "aa", "ab b", "b a"])
def test_alignment_finds_best_path(text, interval, monkeypatch):
    monkeypatch.setattr(alignment, "CHECKPOINT_INTERVAL", interval)
    frames = make_random_frames(6, SMALL, len(text))
    score, path = max((score, path) for path, transcript, score in enumerate_paths(frames, SMALL) if transcript == text)
    result = align_transcript(frames, text, SMALL)
    path_text = "".join("_ ab"[symbol] for symbol in path)
    assert [word[1:] for word in result.words] == [each.span() for each in re.finditer("[ab]([ab_]*[ab])?", path_text)]
    assert (result.text, result.score) == (text, pytest.approx(score))


def test_alignment_spans_multiple_checkpoint_intervals():
    frames = make_path_frames("__hh_i_ al_l _" * 200)
    assert align_transcript(frames, " Hi\nALL " * 200, ENGLISH).words == make_decoder()(frames).words


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: make_decoder(hot_words=["r2d2"]), "hot word 'r2d2' has '2'"),
        (lambda: make_decoder(hot_words=[" "]), "is empty"),
        (lambda: make_decoder(hot_words="cat"), "hot_words"),
        (lambda: make_decoder(hot_words=["cat"], num_beams=1), "num_beams of 2 or more"),
        (lambda: make_decoder(model=torch.nn.Linear(1, 1)), "must be a language model; got a Linear"),
        (lambda: make_decoder()(np.zeros((3, 4))), r"shape \(frames, 29\)"),
        (lambda: make_decoder(SMALL, num_beams=2)(np.full((3, 4), np.nan)), "got nan"),
        (lambda: make_decoder(SMALL)(np.ones((3, 4))), "log_softmax"),
        (lambda: Alphabet(["_", "th"]), "'th' at index 1"),
        (lambda: Alphabet("_aa"), "'a' at index 2"),
        (lambda: Alphabet("_a", blank=2), "outside the alphabet"),
        (lambda: align_transcript(make_path_frames("all"), "all", ENGLISH), "3 characters need 4 frames, and it has 3"),
        (lambda: align_transcript(make_path_frames("hi_"), "hi!", ENGLISH), "transcript has '!'"),
        (lambda: align_transcript(np.zeros((250_000, 4)), "ab" * 50_000, SMALL), "exceeds the limit"),
    ],
)
def test_invalid_input_raises_descriptive_error(call, message):
    with pytest.raises(RnnhubError, match=message):
        call()
