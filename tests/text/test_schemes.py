import itertools
import pickle

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from seqeval.metrics.sequence_labeling import get_entities

from rnnhub.text.schemes import (
    InvalidTagError,
    Span,
    build_tag_set,
    detect_scheme,
    get_allowed_transitions,
    to_spans,
    to_tags,
)
from rnnhub.utils.errors import RnnhubError

SCHEMES = ["BIO", "BIOES", "BILOU", "BMES"]
AS_BIOES = {"M": "I", "L": "E", "U": "S"}


def make_tag_strategy(scheme, labels=("PER", "x-ray")):
    return st.lists(st.sampled_from(build_tag_set(labels, scheme)), max_size=12)


def is_allowed(sequence, names):
    start, transitions, end = get_allowed_transitions(names)
    path = [names.index(tag) for tag in sequence]
    return start[path[0]] and end[path[-1]] and all(transitions[a][b] for a, b in itertools.pairwise(path))


@pytest.mark.parametrize(
    ("tags", "scheme"),
    [
        ("O B-PER I-PER B-LOC", "BIO"),
        ("O I-PER I-LOC", "BIO"),
        ("B I O", "BIO"),
        ("O", "BIO"),
        ("o b-per i-per", "BIO"),
        ("O B_PER I_PER", "BIO"),
        ("O B-PER I-PER E-PER S-PER", "BIOES"),
        ("O B-PER E-PER", "BIOES"),
        ("O S-PER", "BIOES"),
        ("B I E S", "BIOES"),
        ("O B-PER L-PER U-LOC", "BILOU"),
        ("O B-NAME M-NAME E-NAME S-RACE", "BMES"),
        ("B M E S", "BMES"),
        ("b e s", "BMES"),
        ("NN -LRB- PRP$ O ,", "plain"),
        ("N V O S M L U E A R D P & ^", "plain"),  # parts of speech in tweets
        ("n v a d p b m e s i l u o r q c", "plain"),  # and in Chinese
        ("S-TPC NP-SBJ VP PP", "plain"),
        ("S M L", "plain"),
        ("A B", "plain"),
        ("PER LOC O", "plain"),
        ("0 1 2", "plain"),
    ],
)
def test_detect_scheme_identifies_scheme(tags, scheme):
    assert detect_scheme(iter(tags.split())) == scheme


@pytest.mark.parametrize(
    ("tags", "invalid_tag"),
    [
        ("O B-PER I-PER PER", "PER"),
        ("0 B-PER", "0"),
        ("B I O 0", "0"),
        ("O B-PER I-PER B", "B"),
        ("O B-PER I-PER B-", "B-"),
        ("O B-PER I-PER LOC MISC ORG", "LOC"),
        ("O B-A I-A E-A S-A U-A", "U-A"),
        ("B M E S X", "X"),
    ],
)
def test_detect_scheme_reports_invalid_tag(tags, invalid_tag):
    with pytest.raises(InvalidTagError, match=repr(invalid_tag)) as caught:
        detect_scheme(tags.split())
    assert caught.value.tag == pickle.loads(pickle.dumps(caught.value)).tag == invalid_tag


def test_invalid_tag_and_unknown_scheme_are_rejected():
    with pytest.raises(InvalidTagError, match="'PER'"):
        to_spans(["B-PER", "PER"], "BIO")
    with pytest.raises(RnnhubError, match="Did you mean 'BIOES'"):
        build_tag_set(["PER"], "IOES")


@pytest.mark.parametrize("labels", [("PER", "x-ray"), ("",)])
@pytest.mark.parametrize("scheme", SCHEMES)
@settings(max_examples=100)
@given(data=st.data())
def test_to_spans_equals_seqeval(scheme, labels, data):
    tags = data.draw(make_tag_strategy(scheme, labels))
    expected = get_entities([AS_BIOES.get(tag[0], tag[0]) + tag[1:] for tag in tags])
    assert to_spans(tags, scheme) == [(start, last + 1, label.strip("_")) for label, start, last in expected]


@pytest.mark.parametrize("scheme", SCHEMES)
@given(data=st.data())
def test_tag_repair_keeps_spans(scheme, data):
    tags = data.draw(make_tag_strategy(scheme))
    spans = to_spans(tags, scheme)
    assert to_spans(to_tags(spans, len(tags), scheme), scheme) == spans


@pytest.mark.parametrize("labels", [("A", "B"), ("",)])
@pytest.mark.parametrize("scheme", SCHEMES)
def test_allowed_transitions_match_well_formed_sequences(scheme, labels):
    names = build_tag_set(labels, scheme)
    assert detect_scheme(names) == scheme
    for tags in itertools.product(names, repeat=3):
        assert is_allowed(tags, names) == (to_tags(to_spans(tags, scheme), 3, scheme) == list(tags))


def test_to_spans_accepts_lowercase_and_underscore_prefixes():
    assert to_spans(["b_per", "i_per", "o", "B-a_b"], "BIO") == [(0, 2, "per"), (3, 4, "a_b")]


def test_to_tags_resolves_overlapping_and_out_of_range_spans():
    spans = [Span(4, 9, "C"), Span(0, 1, "B"), Span(0, 3, "A"), Span(2, 4, "B"), Span(3, 3, "B")]
    assert to_tags(spans, 5, "BIOES") == ["B-A", "I-A", "E-A", "O", "S-C"]


def test_plain_tags_are_single_spans_and_unconstrained():
    tags = ["NN", "NN", "O", "-LRB-"]
    assert to_spans(tags, "plain") == [(i, i + 1, tag) for i, tag in enumerate(tags)]
    assert to_tags(to_spans(tags, "plain"), 4, "plain") == tags
    assert tuple(each.tolist() for each in get_allowed_transitions(["NN", "O"])) == (
        [True] * 2,
        [[True] * 2] * 2,
        [True] * 2,
    )


def test_build_tag_set_has_fixed_order():
    assert build_tag_set(["PER", "LOC", "PER"], "BIO") == ["O", "B-LOC", "I-LOC", "B-PER", "I-PER"]
    assert build_tag_set([""], "BMES") == ["O", "B", "M", "E", "S"]
    assert build_tag_set(["VB", "O", "NN"], "plain") == ["O", "NN", "VB"]
    assert build_tag_set(["VB", "NN"], "plain") == ["NN", "VB"]


def test_allowed_transitions_handle_incomplete_tag_sets():
    transitions = [[True, True, True], [True, True, False], [True, True, True]]
    assert tuple(each.tolist() for each in get_allowed_transitions(["B-NOUN", "B-VERB", "I-NOUN"])) == (
        [True, True, False],
        transitions,
        [True] * 3,
    )
    assert is_allowed(["I-PER", "O", "I-LOC", "I-PER"], ["O", "I-LOC", "I-PER"])
